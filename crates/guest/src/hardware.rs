//! Evidence from SEV-SNP or TDX, through the kernel's configfs-tsm.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use async_trait::async_trait;
use rustix::mount::{MountFlags, mount};
use tcx_evidence::{Evidence, Format, snp};
use tcx_pki::{Result, refusal};

use crate::Processor;

const CONFIGFS: &str = "/sys/kernel/config";
const TDX_REGISTERS: &str = "/sys/devices/virtual/misc/tdx_guest/measurements";

/// What RTMR3 is extended with. Any value would do: it can never be zero again.
const SPENT: &[u8; 48] = b"tcx v1: this VM has been given over to an owner.";

#[derive(Clone)]
pub struct Hardware {
    format: Format,
    /// One request's files. The lock keeps two requests from mixing.
    entry: Arc<Mutex<PathBuf>>,
    registers: PathBuf,
}

impl Hardware {
    pub fn open() -> Result<Self> {
        let entry = Path::new(CONFIGFS).join("tsm/report/tcx");
        let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("configfs", CONFIGFS, "configfs", inert, None)
            .map_err(io::Error::from)
            .and_then(|()| fs::create_dir(&entry))
            .map_err(failed)?;
        Self::at(entry, TDX_REGISTERS.into())
    }

    fn at(entry: PathBuf, registers: PathBuf) -> Result<Self> {
        let format = match fs::read_to_string(entry.join("provider")).map_err(failed)?.trim() {
            "sev_guest" => Format::Snp,
            "tdx_guest" => Format::Tdx,
            other => {
                return Err(refusal!(
                    Unsupported,
                    "the guest's security processor is {other:?}, neither SEV-SNP nor TDX"
                ));
            }
        };
        Ok(Self { format, entry: Arc::new(Mutex::new(entry)), registers })
    }

    /// It can take a minute, when the host throttles requests.
    fn request(&self, report_data: &[u8; 64]) -> Result<Evidence> {
        let entry = self.entry.lock().unwrap_or_else(PoisonError::into_inner);
        let report = fs::write(entry.join("inblob"), report_data)
            .and_then(|()| fs::read(entry.join("outblob")))
            .map_err(failed)?;
        if report.is_empty() {
            return Err(failed(io::ErrorKind::UnexpectedEof.into()));
        }
        let mut evidence =
            Evidence { format: self.format, report, certificates: Vec::new(), collateral: Vec::new() };
        if self.format == Format::Snp {
            // Most hosts attach nothing. What is missing or damaged is then asked of the Host Service.
            let table = fs::read(entry.join("auxblob")).unwrap_or_default();
            for item in snp::certificate_table(&table).unwrap_or_default() {
                evidence.add_certificates(item);
            }
        }
        Ok(evidence)
    }
}

#[async_trait]
impl Processor for Hardware {
    async fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence> {
        let (hardware, report_data) = (self.clone(), *report_data);
        tokio::task::spawn_blocking(move || hardware.request(&report_data))
            .await
            .map_err(|e| failed(e.into()))?
    }

    async fn launch_data(&self) -> Result<Vec<u8>> {
        match self.format {
            Format::Snp => Ok(snp::Report::parse(&self.evidence(&[0; 64]).await?.report)?.host_data().into()),
            // A quote would take a second, and the host's help.
            Format::Tdx => fs::read(self.registers.join("mrconfigid")).map_err(failed),
        }
    }

    fn spend(&self) -> Result<()> {
        match self.format {
            Format::Snp => Ok(()),
            Format::Tdx => {
                let register = fs::File::options().write(true).open(self.registers.join("rtmr3:sha384"));
                register.and_then(|mut register| io::Write::write_all(&mut register, SPENT)).map_err(failed)
            }
        }
    }
}

fn failed(error: io::Error) -> tcx_pki::Refusal {
    refusal!(
        Unavailable,
        "the guest got no evidence from its security processor: {error}; run `tcx doctor` on the host, and under TDX check its quote service"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plain files in place of the kernel's.
    fn hardware(files: &[(&str, &[u8])]) -> (tempfile::TempDir, Result<Hardware>) {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, contents)| fs::write(dir.path().join(name), contents).unwrap());
        let hardware = Hardware::at(dir.path().into(), dir.path().into());
        (dir, hardware)
    }

    #[tokio::test]
    async fn snp_gives_its_report_and_the_hosts_certificates() {
        let sample = tcx_sim::Chip::from_seed(&tcx_pki::Secret::random())
            .launch(tcx_evidence::Measurement([0; 48]), [5; 32])
            .evidence(&[0; 64])
            .unwrap();
        let vcek = &sample.certificates[0];
        let table =
            [&[1; 16][..], &48u32.to_le_bytes(), &(vcek.len() as u32).to_le_bytes(), &[0; 24], vcek].concat();
        for (table, certificates) in [(&table[..], vec![vcek.clone()]), (&table[..60], vec![]), (&[], vec![])]
        {
            let (dir, hardware) =
                hardware(&[("provider", b"sev_guest\n"), ("outblob", &sample.report), ("auxblob", table)]);
            let hardware = hardware.unwrap();
            let evidence = hardware.evidence(&[7; 64]).await.unwrap();
            assert_eq!(fs::read(dir.path().join("inblob")).unwrap(), [7; 64]);
            assert_eq!(
                (evidence.format, &evidence.report, evidence.certificates),
                (Format::Snp, &sample.report, certificates)
            );
            assert_eq!(hardware.launch_data().await.unwrap(), [5; 32]);
        }
    }

    #[tokio::test]
    async fn tdx_extends_rtmr3_or_fails() {
        let (dir, hardware) =
            hardware(&[("provider", b"tdx_guest\n"), ("outblob", b""), ("mrconfigid", &[5; 48])]);
        let (hardware, register) = (hardware.unwrap(), dir.path().join("rtmr3:sha384"));
        assert!(hardware.evidence(&[0; 64]).await.unwrap_err().message.contains("quote service"));
        assert_eq!(hardware.launch_data().await.unwrap(), [5; 48]);
        assert!(hardware.spend().is_err());
        fs::write(&register, "").unwrap();
        hardware.spend().unwrap();
        assert_eq!(fs::read(register).unwrap(), SPENT);
    }

    #[test]
    fn another_provider_is_refused() {
        assert!(hardware(&[("provider", b"arm_cca_guest\n")]).1.is_err());
    }
}

//! The simulated security processor: the chip's seed, and the process that signs one VM's reports.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{FromRawFd, OwnedFd, RawFd},
        unix::{fs::OpenOptionsExt, process::CommandExt},
    },
    path::{Path, PathBuf},
    sync::Arc,
};

use prost::Message;
use tcx_evidence::measure::{CpuModel, GUEST_FEATURES, SnpFirmware};
use tcx_pki::{Digest, Result, Secret};
use tcx_proto::{common::Evidence, ports::HostPort};
use tcx_sim::{Chip, Guest};
use tcx_transport::CALL_TIMEOUT;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Semaphore,
};

use crate::{
    error::During,
    host::private_directory,
    process::Launcher,
    vsock::{Connection, Listener, Vsock},
};

pub const SUBCOMMAND: &str = "security-processor";

const SEED_FILE: &str = "sim-chip.seed";
const MAX_CONNECTIONS: usize = 16;

pub struct Simulator {
    seed: Secret,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long)]
    listener: RawFd,
    #[arg(long)]
    seed: RawFd,
    #[arg(long)]
    firmware: PathBuf,
    #[arg(long)]
    vcpus: u32,
    #[arg(long)]
    host_data: Digest,
    #[arg(long)]
    cid: Option<u32>,
}

impl Simulator {
    /// The chip of this state directory, which is made on first use.
    pub fn open(state_dir: &Path) -> Result<Self> {
        let path = state_dir.join(SEED_FILE);
        if !path.exists() {
            private_directory(state_dir)?;
            write_seed(&path).during(format_args!("write {}", path.display()))?;
        }
        let bytes = fs::read(&path).during(format_args!("read {}", path.display()))?;
        Ok(Self { seed: Secret::from_slice(&bytes).map_err(|e| e.context(path.display()))? })
    }

    /// The process for one VM. `firmware` is the open file that its QEMU is given.
    pub fn launcher(
        &self,
        vsock: &Vsock,
        firmware: &File,
        vcpus: u32,
        host_data: [u8; 32],
    ) -> Result<Launcher> {
        let mut launcher = Launcher::new(Path::new("/proc/self/exe"));
        let (seed, mut writer) = io::pipe().during("make a pipe")?;
        writer.write_all(self.seed.expose()).during("pass on the chip's seed")?;
        let arguments = [
            format!("--listener={}", launcher.pass(vsock.bind(HostPort::Simulator)?)),
            format!("--seed={}", launcher.pass(seed)),
            format!(
                "--firmware=/proc/self/fd/{}",
                launcher.pass(firmware.try_clone().during("pass on the firmware")?)
            ),
            format!("--vcpus={vcpus}"),
            format!("--host-data={}", Digest(host_data)),
        ];
        launcher
            .command
            .arg0("tcx-host")
            .arg(SUBCOMMAND)
            .args(arguments)
            .args(vsock.kernel_cid().map(|cid| format!("--cid={cid}")));
        Ok(launcher)
    }
}

/// The process itself. It runs until it is killed.
pub async fn run(arguments: Arguments) -> Result<()> {
    // Its name would otherwise be "exe", and that is only cosmetic.
    let _ = rustix::thread::set_name(c"tcx-sim");
    // SAFETY: `Simulator::launcher` left these two open for this process, and nothing else in it owns them.
    let (listener, mut seed) =
        unsafe { (OwnedFd::from_raw_fd(arguments.listener), File::from_raw_fd(arguments.seed)) };
    let mut bytes = [0; 32];
    io::Read::read_exact(&mut seed, &mut bytes).during("read the chip's seed")?;
    let firmware = SnpFirmware::parse(&fs::read(&arguments.firmware).during("read the firmware")?)?;
    let measurement = firmware.digest(arguments.vcpus, &CpuModel::default(), GUEST_FEATURES, None)?;
    let guest = Chip::from_seed(&Secret::from_slice(&bytes)?).launch(measurement, arguments.host_data.0);

    let listener = Listener::new(listener, arguments.cid)?;
    let slots = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let connection = listener.accept().await;
        let Ok(slot) = slots.clone().try_acquire_owned() else { continue };
        let guest = guest.clone();
        tokio::spawn(async move {
            // The guest sees any failure as a closed connection.
            let _ = tokio::time::timeout(CALL_TIMEOUT, answer(&guest, connection)).await;
            drop(slot);
        });
    }
}

async fn answer(guest: &Guest, mut connection: Connection) -> io::Result<()> {
    let mut report_data = [0; 64];
    while connection.read_exact(&mut report_data).await.is_ok() {
        let evidence =
            Evidence::from(guest.evidence(&report_data).map_err(io::Error::other)?).encode_to_vec();
        connection.write_all(&[&(evidence.len() as u32).to_be_bytes(), &evidence[..]].concat()).await?;
    }
    Ok(())
}

fn write_seed(path: &Path) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
    file.write_all(Secret::<32>::random().expose())?;
    file.sync_all()?;
    fs::rename(draft, path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_directory_keeps_its_own_chip() {
        let (one, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let chip = |dir: &tempfile::TempDir| Simulator::open(dir.path()).unwrap().seed.expose().to_vec();
        assert_eq!(chip(&one), chip(&one));
        assert_ne!(chip(&one), chip(&other));
    }
}

//! What Linux says of this machine. Nothing here opens a device.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use tcx_evidence::{Platform, snp::Product};
use tcx_pki::{Result, refusal};

use crate::State;

#[derive(Clone, Debug)]
pub struct Machine {
    root: PathBuf,
}

#[derive(Clone, Debug, Default)]
pub struct Cpu {
    pub vendor: String,
    pub name: String,
    pub family: u32,
    pub model: u32,
    flags: String,
}

impl Machine {
    /// This one, or the tree that `TCX_SYSROOT` names in its place.
    pub fn this() -> Self {
        Self::at(env::var_os("TCX_SYSROOT").unwrap_or_else(|| "/".into()))
    }

    pub fn at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Where an absolute path of the machine is.
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        self.root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
    }

    pub fn cpu(&self) -> Cpu {
        let text = self.read("/proc/cpuinfo").unwrap_or_default();
        let field = |name| {
            text.lines()
                .filter_map(|line| line.split_once(':'))
                .find(|(key, _)| key.trim() == name)
                .map_or("", |(_, value)| value.trim())
        };
        Cpu {
            vendor: field("vendor_id").into(),
            name: field("model name").into(),
            family: field("cpu family").parse().unwrap_or(0),
            model: field("model").parse().unwrap_or(0),
            flags: field("flags").into(),
        }
    }

    /// The confidential platform that is ready here. Otherwise, the first thing that is missing.
    pub fn platform(&self) -> Result<Platform> {
        let (platform, findings) = self.hardware();
        match findings.into_iter().find(|finding| finding.state == State::Missing) {
            None => Ok(platform),
            Some(lack) => Err(refusal!(
                Unsupported,
                "this host cannot run confidential VMs: {}; {}. `tcx doctor` says more",
                lack.detail,
                lack.cure
            )),
        }
    }

    /// How many encrypted guests the processor has keys for, if the kernel's `misc` controller says.
    pub fn guest_capacity(&self, platform: Platform) -> Option<u64> {
        let resource = match platform {
            Platform::Snp => "sev_es ",
            Platform::Tdx => "tdx ",
            Platform::Sim => return None,
        };
        self.read("/sys/fs/cgroup/misc.capacity")?
            .lines()
            .find_map(|line| line.strip_prefix(resource)?.parse().ok())
    }

    /// The chip's id, from the security processor: for a host that masks it in reports.
    pub fn snp_chip_id(&self) -> Result<Vec<u8>> {
        let failed =
            |e: &dyn std::fmt::Display| refusal!(Unavailable, "cannot ask /dev/sev for the chip's id: {e}");
        let mut firmware = sev::firmware::host::Firmware::open().map_err(|e| failed(&e))?;
        Ok(firmware.get_identifier().map_err(|e| failed(&e))?.0)
    }

    pub(crate) fn read(&self, path: &str) -> Option<String> {
        fs::read_to_string(self.path(path)).ok().map(|text| text.trim().into())
    }
}

impl Cpu {
    pub fn has(&self, flag: &str) -> bool {
        self.flags.split_whitespace().any(|present| present == flag)
    }

    pub fn can_virtualise(&self) -> bool {
        self.has("svm") || self.has("vmx")
    }

    pub fn product(&self) -> Option<Product> {
        Product::of(self.family, self.model).filter(|_| self.vendor == "AuthenticAMD")
    }
}

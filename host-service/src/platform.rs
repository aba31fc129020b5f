//! What differs between kinds of confidential hardware.

use std::{
    fmt,
    fs::{self, File},
    os::fd::OwnedFd,
    path::Path,
};

use serde::{Deserialize, Serialize};
use tcx_pki::{Result, refusal};

use crate::sim::Simulator;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Snp,
    Tdx,
    Sim,
}

/// The security processor of a platform that can launch VMs.
pub enum Processor {
    Simulated(Simulator),
}

/// A platform's part of QEMU's command line.
#[derive(Debug)]
pub struct Machine {
    /// Added to `-machine`.
    pub properties: Vec<String>,
    pub cpu: &'static str,
    /// One `-object` each.
    pub objects: Vec<String>,
}

impl Processor {
    pub fn open(platform: Platform, state_dir: &Path) -> Result<Self> {
        match platform {
            Platform::Sim => Simulator::open(state_dir).map(Self::Simulated),
            Platform::Snp | Platform::Tdx => Err(refusal!(
                Unsupported,
                "this release cannot launch VMs on platform \"{platform}\"; only \"sim\" can, and it is simulated: not confidential"
            )),
        }
    }

    pub fn chip_id(&self) -> Vec<u8> {
        match self {
            Self::Simulated(simulator) => simulator.chip_id().into(),
        }
    }

    pub fn machine(&self) -> Machine {
        match self {
            Self::Simulated(_) => Machine { properties: Vec::new(), cpu: "max", objects: Vec::new() },
        }
    }
}

/// `/dev/kvm`, if the CPU can run VMs and the device opens.
pub fn kvm() -> Option<OwnedFd> {
    if !can_virtualise(&fs::read_to_string("/proc/cpuinfo").ok()?) {
        return None;
    }
    File::options().read(true).write(true).open("/dev/kvm").ok().map(Into::into)
}

fn can_virtualise(cpuinfo: &str) -> bool {
    let flags = cpuinfo.lines().find(|line| line.starts_with("flags")).unwrap_or_default();
    flags.split_whitespace().any(|flag| matches!(flag, "svm" | "vmx"))
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_flag_counts() {
        assert!(can_virtualise("model : 1\nflags\t: fpu svm sse\n"));
        assert!(!can_virtualise("model name : vmx\nflags\t: fpu svm_lock\n"));
    }

    #[test]
    fn hardware_platforms_say_that_they_cannot_launch() {
        for platform in [Platform::Snp, Platform::Tdx] {
            let refusal = Processor::open(platform, Path::new("/nonexistent")).err().unwrap();
            assert!(refusal.message.contains(&format!("cannot launch VMs on platform \"{platform}\"")));
        }
    }
}

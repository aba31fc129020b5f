//! The configuration file.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use tcx_daemon::{Log, config::duration};
use tcx_evidence::{Platform, measure::CpuModel};
use tcx_hardware::QuoteService;
use tcx_pki::{Name, Result, require};

use crate::{
    collateral::Sources,
    pool::{Class, Kubelet},
    quota::Quota,
    tenants::Terms,
    vm::Guest,
};

pub const DEFAULT_PATH: &str = "/etc/tcx/host.toml";

/// `sun_path` has 108 bytes, and the last is a NUL.
const MAX_SOCKET_PATH: usize = 107;

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The hardware that is found, if unset.
    pub platform: Option<Platform>,
    #[serde(default)]
    pub vcpu_type: CpuModel,
    #[serde(default)]
    pub quote_service: QuoteService,
    #[serde(default)]
    pub collateral: Sources,
    #[serde(default = "default::state_dir")]
    pub state_dir: PathBuf,
    #[serde(default = "default::run_dir")]
    pub run_dir: PathBuf,
    #[serde(default = "default::guests")]
    pub guests: PathBuf,
    #[serde(default = "default::qemu")]
    pub qemu: PathBuf,
    #[serde(default = "default::vsock_backend")]
    pub vsock_backend: PathBuf,
    #[serde(default = "default::qemu_user")]
    pub qemu_user: String,
    pub listen: Option<String>,
    pub address: Option<String>,
    /// Without it, only root on the host starts VMs.
    pub remote: Option<Terms>,
    #[serde(default)]
    pub quotas: BTreeMap<Name, Quota>,
    pub max_vms: Option<u64>,
    #[serde(default)]
    pub pool: Vec<Class>,
    pub kubelet: Option<Kubelet>,
    #[serde(default = "default::memory_mib")]
    pub default_memory_mib: u32,
    #[serde(default = "default::boot_timeout", deserialize_with = "duration")]
    pub boot_timeout: Duration,
    #[serde(default)]
    pub debug: bool,
    pub monitor: Option<String>,
    #[serde(default)]
    pub log: Log,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self> {
        Self::checked(tcx_daemon::config::load(path)?).map_err(|e| e.context(path.display()))
    }

    pub fn socket(&self) -> PathBuf {
        self.run_dir.join("host.sock")
    }

    pub fn vms_dir(&self) -> PathBuf {
        self.state_dir.join("vms")
    }

    pub fn files_of(&self, platform: Platform, guest: Guest) -> PathBuf {
        self.guests.join(platform.to_string()).join(guest.name())
    }

    fn checked(config: Self) -> Result<Self> {
        for (key, path) in
            [("state_dir", &config.state_dir), ("run_dir", &config.run_dir), ("guests", &config.guests)]
        {
            require!(path.is_absolute(), Malformed, "{key} must be an absolute path");
        }
        for (key, path) in [("qemu", &config.qemu), ("vsock_backend", &config.vsock_backend)] {
            require!(
                path.is_absolute() || path.components().count() == 1,
                Malformed,
                "{key} must be an absolute path, or a name on PATH"
            );
        }
        require!(
            config.socket().as_os_str().len() <= MAX_SOCKET_PATH,
            Malformed,
            "run_dir is too long: the path of host.sock may have {MAX_SOCKET_PATH} bytes"
        );
        require!(
            config.address.is_none() || config.listen.is_some(),
            Malformed,
            "address is set and listen is not: owners would find nobody there"
        );
        if let Some(remote) = &config.remote {
            require!(
                config.listen.is_some(),
                Malformed,
                "remote is set and listen is not: owners could not connect"
            );
            require!(remote.lease.as_secs() >= 4, Malformed, "remote.lease must be at least 4 seconds");
        }
        let models = CpuModel::released();
        require!(
            models.contains(&config.vcpu_type),
            Malformed,
            "vcpu_type must be one of {}",
            models.map(|model| model.to_string()).join(", ")
        );
        require!(config.default_memory_mib > 0, Malformed, "default_memory_mib must not be zero");
        require!(!config.boot_timeout.is_zero(), Malformed, "boot_timeout must not be zero");
        config.check_pool().map(|()| config)
    }
}

mod default {
    use super::{Duration, PathBuf};

    pub fn state_dir() -> PathBuf {
        "/var/lib/tcx".into()
    }

    pub fn run_dir() -> PathBuf {
        "/run/tcx".into()
    }

    pub fn guests() -> PathBuf {
        tcx_installed::guests()
    }

    pub fn qemu() -> PathBuf {
        tcx_installed::helper("qemu-system-x86_64")
    }

    pub fn vsock_backend() -> PathBuf {
        tcx_installed::helper("vhost-device-vsock")
    }

    pub fn qemu_user() -> String {
        "nobody".into()
    }

    pub fn memory_mib() -> u32 {
        512
    }

    pub fn boot_timeout() -> Duration {
        Duration::from_secs(120)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sim(rest: &str) -> Result<Config> {
        Config::checked(tcx_daemon::config::parse(format!("platform = \"sim\"\n{rest}").as_bytes())?)
    }

    #[test]
    fn the_simulator_is_never_the_default() {
        assert_eq!(tcx_daemon::config::parse::<Config>(b"").unwrap().platform, None);
        let config = sim("").unwrap();
        assert_eq!(config.socket(), Path::new("/run/tcx/host.sock"));
        assert_eq!(
            (config.default_memory_mib, config.qemu_user.as_str(), config.debug),
            (512, "nobody", false)
        );
    }

    #[test]
    fn a_timeout_is_seconds_or_text() {
        assert_eq!(sim("boot_timeout = 90").unwrap().boot_timeout, Duration::from_secs(90));
        assert_eq!(sim("boot_timeout = \"2m\"").unwrap().boot_timeout, Duration::from_secs(120));
    }

    #[test]
    fn a_mistake_is_fatal_and_names_its_key() {
        let long = format!("run_dir = \"/{}\"", "x".repeat(97));
        for line in [
            "qemu_usr = \"x\"",
            "state_dir = \"tcx\"",
            "qemu = \"./qemu\"",
            "address = \"a:1\"",
            "boot_timeout = \"soon\"",
            "boot_timeout = 0",
            "remote = {}",
            "remote.lease = 1\nlisten = \"a:1\"",
            "vcpu_type = \"EPYC-Rome\"",
            "quote_service = \"4050\"",
            "pool = [{vms = 1, vcpus = 0}]",
            "pool = [{vms = 1, memory_mib = 16}]",
            "pool = [{vms = 1, memory_mib = 4000000000}]",
            "pool = [{vms = 100000}]",
            "pool = [{vms = 1}, {vms = 1, memory_mib = 512}]",
            "max_vms = 1\npool = [{vms = 2}]",
            "kubelet = {static_pods = \"here\", pause_image = \"pause\"}",
            &long,
        ] {
            let key = line.split(' ').next().unwrap();
            assert!(sim(line).unwrap_err().message.contains(key), "{line}");
        }
        assert!(sim(&long.replacen('x', "", 1)).is_ok());
    }
}

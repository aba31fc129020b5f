//! The annotations that tcx reads. None can name a path, or an argument of QEMU.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use tcx_layer::WRITABLE_SIZES_MIB;
use tcx_pki::Name;
use tcx_policy::{
    network::{self, Network},
    volumes::{Mount, Mounts},
};

const GRANT: &str = "io.tcx.grant";
const DOMAIN: &str = "io.tcx.domain";
const HOST: &str = "io.tcx.host";
pub const HOST_ADDRESS: &str = "io.tcx.host-address";
pub const VOLUME: &str = "io.tcx.volume";
const DISK: &str = "io.tcx.disk-mib";
pub const DISPOSABLE: &str = "io.tcx.disposable";
pub const MEMORY: &str = "io.katacontainers.config.hypervisor.default_memory";
pub const VCPUS: &str = "io.katacontainers.config.hypervisor.default_vcpus";

const DEFAULT_DISK_MIB: u32 = 4096;

/// Zero stands for the host's default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub memory_mib: u32,
    pub vcpus: u32,
    pub disk_mib: u32,
    /// The guest's memory for its layers and volumes.
    pub devices_mib: u32,
}

pub struct Annotations {
    pub sizes: Sizes,
    pub grant: Option<String>,
    /// Empty unless it is named.
    pub domain: String,
    pub host: Option<Name>,
    pub has_host_address: bool,
    pub is_disposable: bool,
    pub network: Network,
    pub persistent: Mounts,
}

pub fn read(annotations: &BTreeMap<String, String>) -> Result<Annotations> {
    let mut sizes = Sizes { memory_mib: 0, vcpus: 0, disk_mib: DEFAULT_DISK_MIB, devices_mib: 0 };
    let (mut grant, mut host, mut is_disposable) = (None, None, false);
    let (mut has_host_address, mut network, mut persistent) = (false, Network::default(), Mounts::new());
    let mut domain = String::new();
    for (name, value) in annotations {
        let number = || {
            value
                .parse()
                .ok()
                .filter(|&number| number > 0)
                .with_context(|| format!("{name} must be a whole number above zero, not {value:?}"))
        };
        let flag =
            || value.parse().ok().with_context(|| format!("{name} must be true or false, not {value:?}"));
        if let Some(key) = Network::key_of(name) {
            network.add(key, value).context(name.clone())?;
            continue;
        }
        match name.as_str() {
            GRANT => {
                let is_id =
                    (12..=64).contains(&value.len()) && value.bytes().all(|byte| byte.is_ascii_hexdigit());
                ensure!(
                    is_id,
                    "{GRANT} must be a grant's id, or at least its first 12 hex digits, not {value:?}"
                );
                grant = Some(value.to_ascii_lowercase());
            }
            DOMAIN => domain = value.to_ascii_lowercase(),
            HOST => host = Some(value.parse::<Name>().context(HOST)?),
            DISK => {
                sizes.disk_mib = number()?;
                ensure!(
                    WRITABLE_SIZES_MIB.contains(&sizes.disk_mib),
                    "{DISK} must be one of {WRITABLE_SIZES_MIB:?}, not {value}"
                );
            }
            VOLUME => value
                .split(';')
                .try_for_each(|rule| Mount::add(&mut persistent, rule.trim()))
                .context(VOLUME)?,
            DISPOSABLE => is_disposable = flag()?,
            HOST_ADDRESS => has_host_address = flag()?,
            MEMORY => sizes.memory_mib = number()?,
            VCPUS => sizes.vcpus = number()?,
            _ if name.starts_with("io.tcx.") => {
                let more = [&network::KEYS[..], &network::CLIENT_KEYS].concat().join(", io.tcx.");
                bail!(
                    "the annotation {name} is unknown; tcx has {GRANT}, {DOMAIN}, {HOST}, {HOST_ADDRESS}, {DISK}, {DISPOSABLE}, {VOLUME}, io.tcx.{more}"
                )
            }
            _ if name.starts_with("io.katacontainers.") => {
                bail!("the annotation {name} is not supported; of Kata's, tcx reads {MEMORY} and {VCPUS}")
            }
            _ => {}
        }
    }
    Ok(Annotations { sizes, grant, domain, host, has_host_address, is_disposable, network, persistent })
}

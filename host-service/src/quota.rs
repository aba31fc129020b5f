//! How much of this host each owner may have, and how many VMs it takes in all.

use serde::Deserialize;
use tcx_pki::{Name, Result, require};
use tcx_proto::host::quota::Amounts;

use crate::{
    config::Config,
    vm::{Record, Size},
};

/// `[quotas.OWNER]` in the configuration.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quota {
    vms: Option<u64>,
    vcpus: Option<u64>,
    memory_mib: Option<u64>,
    disk_mib: Option<u64>,
}

/// For the VMs that the host starts itself.
pub const UNLIMITED: Amounts =
    Amounts { vms: u64::MAX, vcpus: u64::MAX, memory_mib: u64::MAX, disk_mib: u64::MAX };

impl Config {
    pub fn limit_of(&self, owner: &Name, otherwise: Amounts) -> Amounts {
        let own = self.quotas.get(owner).copied().unwrap_or_default();
        Amounts {
            vms: own.vms.unwrap_or(otherwise.vms),
            vcpus: own.vcpus.unwrap_or(otherwise.vcpus),
            memory_mib: own.memory_mib.unwrap_or(otherwise.memory_mib),
            disk_mib: own.disk_mib.unwrap_or(otherwise.disk_mib),
        }
    }
}

/// `all` are the host's VMs, with the one that is asked for.
pub fn require_room(owner: &Name, limit: Amounts, all: &[Record]) -> Result<()> {
    let wanted = running(owner, all);
    for (wanted, most, what) in [
        (wanted.vms, limit.vms, "VMs"),
        (wanted.vcpus, limit.vcpus, "vCPUs"),
        (wanted.memory_mib, limit.memory_mib, "MiB of memory"),
    ] {
        require!(
            wanted <= most,
            OverQuota,
            "this would make {wanted} {what} for owner {owner}, whose quota on this host is {most}; stop a container, or ask the host's operator for more"
        );
    }
    Ok(())
}

pub fn require_disk(owner: &Name, most_mib: u64, bytes: u64) -> Result<()> {
    let wanted = bytes.div_ceil(1 << 20);
    require!(
        wanted <= most_mib,
        OverQuota,
        "this would make {wanted} MiB of volumes for owner {owner}, whose quota on this host is {most_mib}; remove one, or ask the host's operator for more"
    );
    Ok(())
}

/// The Root VM takes one of the processor's `keys`.
pub fn require_capacity(config: &Config, keys: Option<u64>, wanted: usize) -> Result<()> {
    for (most, cause) in [
        (keys.map(|keys| keys.saturating_sub(1)), "as many as its processor can encrypt"),
        (config.max_vms, "its max_vms"),
    ] {
        require!(
            most.is_none_or(|most| wanted as u64 <= most),
            OverQuota,
            "this host runs {} container VMs already, which is {cause}; stop one, or use another host",
            wanted - 1
        );
    }
    Ok(())
}

pub fn running(owner: &Name, all: &[Record]) -> Amounts {
    let own = || all.iter().filter(|record| record.is_owned_by(owner));
    let sum = |amount: fn(&Size) -> u32| own().map(|record| u64::from(amount(&record.size))).sum();
    Amounts {
        vms: own().count() as u64,
        vcpus: sum(|size| size.vcpus),
        memory_mib: sum(|size| size.memory_mib),
        disk_mib: 0,
    }
}

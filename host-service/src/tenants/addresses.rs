//! Addresses on the host's own network, for remote owners' VMs.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use tcx_pki::{Name, Result, refusal, require};

use super::Terms;
use crate::vm::Record;

impl Terms {
    /// For a VM of `owner`, given all the host's VMs. They are routed, so every one of the range will do.
    pub(super) fn free_address(&self, owner: &Name, all: &[Record]) -> Result<Ipv4Addr> {
        let range: Ipv4Net = self.address_range.ok_or_else(|| {
            refusal!(Unsupported, "this host gives out no address; leave out io.tcx.host-address, or ask its operator to set remote.address_range")
        })?;
        let held = all.iter().filter(|record| record.address.is_some() && record.is_leased_to(owner)).count();
        require!(
            (held as u64) < self.addresses,
            OverQuota,
            "you have all {held} of your addresses on this host; stop a container, or ask the host's operator for more"
        );
        let mut free =
            range.hosts().filter(|address| all.iter().all(|record| record.address != Some(*address)));
        free.next()
            .ok_or_else(|| refusal!(OverQuota, "every address of this host is in use; try again later"))
    }
}

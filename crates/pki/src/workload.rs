//! One container VM as another sees it.

use std::{fmt, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{
    Document, Domain, Envelope, Name, Peer, Result, Role, Time, require,
    statements::{Receipt, RootVmList},
};

/// A VM's word that it takes channels under one of its names. With no address, it has stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Registration {
    pub version: u32,
    pub name: Name,
    pub addresses: Vec<SocketAddr>,
    /// A later one replaces an earlier one.
    pub unix_millis: u64,
}

impl Registration {
    pub const MAX_ADDRESSES: usize = 8;
}

impl Document for Registration {
    const KIND: &'static str = "registration";
    const SIGNER: Role = Role::Vm;
}

/// A certified VM, and what the Deploy Service bound it to. Only [`Domain`] makes one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Workload {
    pub vm: Peer,
    /// In DER.
    pub certificate: Vec<u8>,
    pub receipt: Receipt,
}

impl Domain {
    /// Checks that `receipt` is that of `vm`, which was verified from `certificate`. A list of valid Root
    /// VMs must still vouch for it.
    pub fn workload(&self, vm: Peer, certificate: Vec<u8>, receipt: &[u8]) -> Result<Workload> {
        require!(
            vm.subject.role == Role::Vm,
            WrongRole,
            "the peer is {}, and no container VM",
            vm.subject.role
        );
        let receipt = self.open_undated::<Receipt>(receipt)?.document;
        require!(receipt.vm.signing == vm.key, BadEvidence, "the peer shows another VM's receipt");
        // An owner who has taken a VM over can have any key certified there, even a revoked host's VM's.
        require!(
            vm.issuer.as_ref().is_some_and(|root_vm| root_vm.subject.name == receipt.host),
            WrongHost,
            "the peer was bound on host {}, and another host's Root VM certified it",
            receipt.host
        );
        Ok(Workload { vm, certificate, receipt })
    }

    /// Verifies a registration, and that its VM has that name.
    pub fn registered(
        &self,
        registration: &[u8],
        receipt: &[u8],
        now: Time,
    ) -> Result<(Workload, Registration)> {
        let signed = self.open::<Registration>(registration, now)?;
        let workload =
            self.workload(signed.signer, Envelope::parse(registration)?.into_certificate(), receipt)?;
        let Registration { name, addresses, .. } = &signed.document;
        require!(
            workload.receipt.names.contains(name),
            NotGranted,
            "grant {} does not give the name {name} (names)",
            workload.receipt.grant.short()
        );
        require!(addresses.len() <= Registration::MAX_ADDRESSES, Malformed, "a name has too many addresses");
        Ok((workload, signed.document))
    }
}

impl Workload {
    pub fn require_standing(&self, list: &RootVmList, now: Time) -> Result<()> {
        list.vouch_for_vm(&self.vm, now).map(drop)
    }
}

/// As a rule would name it, and where it is.
impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Receipt { owner, names, grant, host, .. } = &self.receipt;
        match names.first() {
            Some(name) => write!(f, "{owner}/{name} on {host}"),
            None => write!(f, "{owner}/grant:{} on {host}", grant.short()),
        }
    }
}

//! What a certificate may be used for.

use std::fmt;

use crate::{Digest, Name, Result, refusal};

/// Each role has exactly one issuer, so a chain has exactly one shape:
///
/// ```text
/// root ─┬─ service
///       ├─ owner-ca ─── owner
///       ├─ host-ca ──── host
///       └─ root-vm-ca ─ root-vm ─ vm
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Root,
    Service,
    OwnerCa,
    Owner,
    HostCa,
    Host,
    RootVmCa,
    RootVm,
    Vm,
}

impl Role {
    pub const ALL: [Self; 9] = [
        Self::Root,
        Self::Service,
        Self::OwnerCa,
        Self::Owner,
        Self::HostCa,
        Self::Host,
        Self::RootVmCa,
        Self::RootVm,
        Self::Vm,
    ];

    pub fn issuer(self) -> Option<Self> {
        match self {
            Self::Root => None,
            Self::Service | Self::OwnerCa | Self::HostCa | Self::RootVmCa => Some(Self::Root),
            Self::Owner => Some(Self::OwnerCa),
            Self::Host => Some(Self::HostCa),
            Self::RootVm => Some(Self::RootVmCa),
            Self::Vm => Some(Self::RootVm),
        }
    }

    /// How many CAs may stand below this one, or `None` if it is not a CA.
    pub(crate) fn path_length(self) -> Option<u8> {
        match self {
            Self::Root => Some(2),
            Self::RootVmCa => Some(1),
            Self::OwnerCa | Self::HostCa | Self::RootVm => Some(0),
            Self::Service | Self::Owner | Self::Host | Self::Vm => None,
        }
    }

    /// The role's name in a certificate.
    pub fn label(self) -> &'static str {
        match self {
            Self::Root => "root",
            Self::Service => "service",
            Self::OwnerCa => "owner-ca",
            Self::Owner => "owner",
            Self::HostCa => "host-ca",
            Self::Host => "host",
            Self::RootVmCa => "root-vm-ca",
            Self::RootVm => "root-vm",
            Self::Vm => "vm",
        }
    }
}

/// With its article, for messages.
impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Root => "the domain's root",
            Self::Service => "the Deploy Service",
            Self::OwnerCa => "the owners' CA",
            Self::Owner => "an owner",
            Self::HostCa => "the hosts' CA",
            Self::Host => "a host",
            Self::RootVmCa => "the Root VMs' CA",
            Self::RootVm => "a Root VM",
            Self::Vm => "a container VM",
        })
    }
}

/// Whom a certificate names: `spiffe://DOMAIN/ROLE/NAME`, then `/owner/OWNER` for a bound VM.
/// A Root VM has its host's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub role: Role,
    pub name: Name,
    pub owner: Option<Name>,
}

impl Subject {
    pub fn new(role: Role, name: Name) -> Self {
        Self { role, name, owner: None }
    }

    pub fn uri(&self, domain: Digest) -> String {
        let owner = self.owner.as_ref().map(|owner| format!("/owner/{owner}")).unwrap_or_default();
        format!("spiffe://{domain}/{}/{}{owner}", self.role.label(), self.name)
    }

    pub(crate) fn parse(uri: &str) -> Result<(Digest, Self)> {
        let bad = || refusal!(BadCertificate, "the certificate does not name a tcx identity");
        let parts: Vec<&str> = uri.strip_prefix("spiffe://").ok_or_else(bad)?.split('/').collect();
        let (domain, label, name, owner) = match parts[..] {
            [domain, label, name] => (domain, label, name, None),
            [domain, label @ "vm", name, "owner", owner] => (domain, label, name, Some(owner.parse()?)),
            _ => return Err(bad()),
        };
        let role = Role::ALL.into_iter().find(|role| role.label() == label).ok_or_else(bad)?;
        Ok((domain.parse()?, Self { role, name: name.parse()?, owner }))
    }
}

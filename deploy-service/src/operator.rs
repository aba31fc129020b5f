//! What the domain's operator does, on the service's own machine.

use std::path::Path;

use tcx_evidence::{GuestRole, MAX_VCPUS, Platform, Reference, launch_digests};
use tcx_pki::{Digest, Name, Result, refusal, require};

use crate::{
    Service,
    store::{Event, HostRow, ReferenceRow},
};

impl Service {
    /// Accepts the two guests in `directory`, and gives the name of their release.
    pub fn add_guests(&self, directory: &Path, platform: Platform) -> Result<String> {
        require!(
            platform == Platform::Sim,
            Unsupported,
            "this release measures guests only for the platform sim"
        );
        let mut references = Vec::new();
        for (role, most_vcpus) in [(GuestRole::Agent, MAX_VCPUS), (GuestRole::RootVm, 1)] {
            let digests =
                launch_digests(&directory.join(role.to_string()).join("firmware.fd"), 1..=most_vcpus)?;
            references.extend(digests.into_iter().map(|measurement| Reference {
                platform,
                role,
                measurement,
            }));
        }
        self.add_references(&references)
    }

    pub fn add_references(&self, references: &[Reference]) -> Result<String> {
        let release =
            Digest::of(&references.iter().flat_map(|reference| reference.measurement.0).collect::<Vec<_>>())
                .short();
        self.transact(|tables| {
            require!(
                crate::settings(tables)?.simulator_root.is_some() || references.iter().all(|reference| reference.platform != Platform::Sim),
                UntrustedPlatform,
                "this domain does not accept simulated guests; for development, create one with `tcx-deploy init --allow-sim`"
            );
            for reference in references {
                tables.put_reference(&ReferenceRow { release: release.clone(), reference: reference.clone() })?;
            }
            self.audit(tables, "reference-add", "operator", format!("release={release} values={}", references.len()))
        })?;
        Ok(release)
    }

    pub fn references(&self) -> Result<Vec<ReferenceRow>> {
        self.transact(|tables| tables.references())
    }

    pub fn remove_references(&self, release: &str) -> Result<()> {
        self.transact(|tables| {
            require!(
                tables.remove_references(release)? > 0,
                NotFound,
                "there is no release {release:?}; `tcx-deploy reference ls` shows them"
            );
            self.audit(tables, "reference-remove", "operator", format!("release={release}"))
        })
    }

    pub fn hosts(&self) -> Result<Vec<HostRow>> {
        self.transact(|tables| tables.hosts())
    }

    /// Ends the host's Root VMs, present and future. It cannot be undone.
    pub fn revoke_host(&self, name: &Name) -> Result<()> {
        self.transact(|tables| {
            let host = tables.host(name)?.ok_or_else(|| {
                refusal!(NotFound, "there is no host {name}; `tcx-deploy host ls` shows them")
            })?;
            tables.put_host(&HostRow { revoked: true, ..host })?;
            self.audit(tables, "host-revoke", "operator", format!("host={name}"))
        })
    }

    /// The next page of the audit log. An empty one is the last.
    pub fn events(&self, after: u64) -> Result<Vec<(u64, Event)>> {
        self.transact(|tables| tables.events(after, 1000))
    }
}

pub(crate) fn check_address(address: &str) -> Result<()> {
    let is_host = |host: &str| {
        (1..=255).contains(&host.len())
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte))
    };
    require!(
        address
            .rsplit_once(':')
            .is_some_and(|(host, port)| is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0)),
        Malformed,
        "{address:?} is not an address; write HOST:PORT, such as deploy.example:7443"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_host_and_a_port() {
        for good in ["a.example:1", "127.0.0.1:7443", "[::1]:65535"] {
            assert!(check_address(good).is_ok(), "{good}");
        }
        for bad in ["", "host", ":1", "a:0", "a:65536", "https://a:1", "a\x1b:1", "a :1"] {
            assert!(check_address(bad).is_err(), "{bad}");
        }
    }
}

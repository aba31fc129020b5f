//! What the domain's operator does, on the service's own machine.

use std::collections::BTreeSet;

use tcx_evidence::{Acceptance, Platform, Reference};
use tcx_pki::{Digest, Name, Result, encoding::to_json, refusal, require};

use crate::{
    Rules, Service,
    store::{Event, HostRow, ReferenceRow},
};

impl Service {
    /// Gives the name of their release.
    pub fn add_references(&self, references: &[Reference]) -> Result<String> {
        let rows = self.release_of(references)?;
        let release = rows.first().map(|row| row.release.clone()).unwrap_or_default();
        self.transact(|tables| {
            rows.iter().try_for_each(|row| tables.put_reference(row))?;
            self.audit(
                tables,
                "reference-add",
                "operator",
                format!("release={release} values={}", rows.len()),
            )
        })?;
        Ok(release)
    }

    /// The rows that they would add. A domain that does not accept the simulator leaves out its values.
    pub fn release_of(&self, references: &[Reference]) -> Result<Vec<ReferenceRow>> {
        let accepts_sim = self.settings()?.acceptance.simulator_root.is_some();
        let references: Vec<_> = references
            .iter()
            .filter(|reference| accepts_sim || reference.platform != Platform::Sim)
            .collect();
        require!(
            !references.is_empty(),
            UntrustedPlatform,
            "there are no values for hardware here, and this domain does not accept simulated guests; for development, create one with `tcx-deploy init --allow-sim`"
        );
        let release =
            Digest::of(&references.iter().flat_map(|reference| reference.measurement.0).collect::<Vec<_>>())
                .short();
        Ok(references
            .into_iter()
            .map(|reference| ReferenceRow { release: release.clone(), reference: reference.clone() })
            .collect())
    }

    /// Changes which platforms are good enough, from the next attestation on.
    pub fn accept(&self, change: impl FnOnce(&mut Acceptance)) -> Result<Acceptance> {
        self.transact(|tables| {
            let mut settings = crate::settings(tables)?;
            let before = settings.acceptance.clone();
            change(&mut settings.acceptance);
            if settings.acceptance != before {
                tables.put_settings(&settings)?;
                self.audit(
                    tables,
                    "accept",
                    "operator",
                    String::from_utf8_lossy(&to_json(&settings.acceptance)?).into(),
                )?;
            }
            Ok(settings.acceptance)
        })
    }

    pub fn references(&self) -> Result<Vec<ReferenceRow>> {
        self.transact(|tables| tables.references())
    }

    /// Gives the releases under which some of its values are still accepted.
    pub fn remove_references(&self, release: &str) -> Result<BTreeSet<String>> {
        self.transact(|tables| {
            let mut rules = Rules::stored(tables)?;
            let sharing = rules.remove(release)?;
            tables.remove_references(release)?;
            self.audit(tables, "reference-remove", "operator", format!("release={release}")).map(|()| sharing)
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

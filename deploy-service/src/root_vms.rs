//! Attesting Root VMs, and what the service signs for anyone who asks.

use std::time::SystemTime;

use tcx_evidence::{Attestation, Attested, Expected, GuestRole, Purpose, References};
use tcx_pki::{
    Chain, Document, Result, Role, Subject,
    encoding::fixed,
    statements::{RootVmList, SignedTime},
};
use tcx_proto::common::Signed;
use tcx_transport::Session;

use crate::{Service, authority::lasting, enrol::standing, store::Tables};

impl Service {
    pub(crate) fn attest_root_vm(&self, session: &Session, attestation: &Attestation) -> Result<Chain> {
        let attested =
            self.verify(attestation, GuestRole::RootVm, Purpose::Certify { session: &session.binding })?;
        let certified = self.transact(|tables| {
            let host = standing(tables.host_with_chip(&attested.chip)?)?.name;
            let (key, now) = (attested.key.signing, self.now());
            let validity = lasting(now, self.lifetimes.root_vm);
            tables.put_root_vm(key.id(), &host, validity.until, now)?;
            self.audit(
                tables,
                "root-vm",
                &host,
                format!(
                    "key={} platform={} measurement={}",
                    key.id(),
                    attested.platform,
                    attested.measurement
                ),
            )?;
            self.authority.root_vms.issue(&Subject::new(Role::RootVm, host), key, validity)
        });
        // A stranger could fill the audit log with these.
        certified.inspect_err(|refusal| {
            tracing::warn!("refused the Root VM of chip {}: {refusal}", hex::encode(&attested.chip[..8]))
        })
    }

    pub(crate) fn verify(
        &self,
        attestation: &Attestation,
        role: GuestRole,
        purpose: Purpose<'_>,
    ) -> Result<Attested> {
        let expected = Expected { domain: self.domain().id(), role, purpose, now: self.now() };
        self.transact(references)?
            .verify(attestation, expected)
            .map_err(|e| e.context("the Deploy Service refused the evidence"))
    }

    pub(crate) fn signed_time(&self, nonce: &[u8]) -> Result<Signed> {
        let millis = (self.clock)().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
        self.sign(&SignedTime {
            version: SignedTime::VERSION,
            nonce: fixed(nonce, "the nonce")?,
            unix_millis: millis.try_into().unwrap_or(u64::MAX),
        })
    }

    pub(crate) fn signed_references(&self) -> Result<Signed> {
        self.sign(&self.transact(references)?)
    }

    pub(crate) fn signed_root_vms(&self) -> Result<Signed> {
        let now = self.now();
        // Whatever adds a Root VM or revokes one is an event.
        let (number, keys) = self.transact(|tables| Ok((tables.last_event()?, tables.root_vms(now)?)))?;
        self.sign(&RootVmList {
            version: RootVmList::VERSION,
            number,
            expires: now.plus(self.lifetimes.list),
            keys,
        })
    }

    fn sign(&self, document: &impl Document) -> Result<Signed> {
        Ok(Signed { envelope: self.authority.service.sign(document)? })
    }
}

fn references(tables: &dyn Tables) -> Result<References> {
    let values = tables.references()?.into_iter().map(|row| row.reference).collect();
    Ok(References {
        version: References::VERSION,
        simulator_root: crate::settings(tables)?.simulator_root,
        values,
    })
}

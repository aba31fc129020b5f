//! Attesting Root VMs, and what the service signs for anyone who asks.

use std::time::SystemTime;

use tcx_evidence::{Attestation, Attested, Chip, Expected, GuestRole, Purpose, References};
use tcx_pki::{
    Chain, Document, Name, Result, Role, Subject, Time,
    encoding::fixed,
    refusal, require,
    statements::{RootVmList, SignedTime, Voucher},
};
use tcx_proto::{common::Signed, deploy::RootVmRequest, required};
use tcx_transport::Session;

use crate::{
    Service,
    authority::lasting,
    enrol::standing,
    store::{HostRow, Tables},
};

impl Service {
    pub(crate) fn attest_root_vm(&self, session: &Session, request: RootVmRequest) -> Result<Chain> {
        let attestation = &required(request.attestation, "evidence")?.try_into()?;
        let attested =
            self.verify(attestation, GuestRole::RootVm, Purpose::Certify { session: &session.binding })?;
        let certified = self.transact(|tables| {
            let host = self.vouching_host(tables, &attested, &request.voucher)?;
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
        certified
            .inspect_err(|refusal| tracing::warn!("refused the Root VM of chip {}: {refusal}", attested.chip))
    }

    /// The enrolled host that says that this is its Root VM. Its first one fixes its chip, and a chip
    /// has one name for ever, so a revoked host cannot come back under another.
    fn vouching_host(&self, tables: &dyn Tables, root_vm: &Attested, voucher: &[u8]) -> Result<Name> {
        let voucher = self
            .domain()
            .open::<Voucher>(voucher, self.now())
            .ok()
            .filter(|voucher| voucher.root_vm == root_vm.key.signing.id());
        let host = standing(
            voucher.map(|voucher| tables.host(&voucher.signer.subject.name)).transpose()?.flatten(),
        )?;
        let (name, chip) = (host.name.clone(), root_vm.chip.to_string());
        if let Some(known) = &host.chip {
            require!(
                *known == chip,
                UnenrolledHost,
                "this chip belongs to no enrolled host: host {name} has another; enrol this one under a name of its own"
            );
            return Ok(name);
        }
        if let (Chip::One(_), Some(other)) = (&root_vm.chip, tables.host_with_chip(&chip)?) {
            return Err(refusal!(
                NameTaken,
                "this chip is enrolled as host {}; enrol it under that name",
                standing(Some(other))?.name
            ));
        }
        self.audit(tables, "chip", &name, format!("chip={chip}"))?;
        tables.put_host(&HostRow { chip: Some(chip), ..host }).map(|()| name)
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
        self.sign(&self.transact(|tables| self.root_vm_list(tables, self.now()))?)
    }

    pub(crate) fn root_vm_list(&self, tables: &dyn Tables, now: Time) -> Result<RootVmList> {
        Ok(RootVmList {
            version: RootVmList::VERSION,
            // Whatever adds a Root VM or revokes one is an event.
            number: tables.last_event()?,
            expires: now.plus(self.lifetimes.list),
            keys: tables.root_vms(now)?,
        })
    }

    fn sign(&self, document: &impl Document) -> Result<Signed> {
        Ok(Signed { envelope: self.authority.service.sign(document)? })
    }
}

fn references(tables: &dyn Tables) -> Result<References> {
    let values = tables.references()?.into_iter().map(|row| row.reference).collect();
    Ok(References { version: References::VERSION, acceptance: crate::settings(tables)?.acceptance, values })
}

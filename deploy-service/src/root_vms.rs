//! Attesting Root VMs, and what the service signs for anyone who asks.

use std::time::SystemTime;

use tcx_evidence::{Attestation, Attested, Chip, Expected, GuestRole, Purpose, References};
use tcx_pki::{
    Chain, Code, Document, Name, Peer, Result, Role, Subject, Time,
    encoding::fixed,
    refusal, require,
    statements::{RootVmList, SignedTime, Voucher},
};
use tcx_proto::{Message, common::Signed, deploy::RootVmRequest, required};
use tcx_transport::Session;

use crate::{
    Service,
    authority::lasting,
    backup::require_confirmed,
    enrol::standing,
    oversight::note_host,
    rotation::NOT_RENEWED,
    store::{HostRow, SeenRefusal, SeenRootVm, Tables},
};

const MAX_REASON: usize = 500;

impl Service {
    pub(crate) fn attest_root_vm(&self, session: &Session, request: RootVmRequest) -> Result<Chain> {
        let shown = required(request.attestation, "evidence")?;
        let evidence = shown.evidence.as_ref().map(Message::encode_to_vec).unwrap_or_default();
        let attestation: Attestation = shown.try_into()?;
        let voucher = self.domain().open::<Voucher>(&request.voucher, self.now()).ok();
        let voucher = voucher.filter(|voucher| voucher.root_vm == attestation.key.signing.id());
        let signer = voucher.as_ref().map(|voucher| &voucher.signer);
        let host = signer.map(|host| &host.subject.name);
        let admitted = signer.map(|host| self.admit(host)).transpose();
        admitted.and_then(|_| self.certify_root_vm(session, &attestation, signer, &evidence)).inspect_err(|refusal| {
            let (code, name) = (refusal.code, host.map_or("-", Name::as_str));
            // With neither a host's word nor good evidence, a stranger could fill the log.
            if host.is_none() && code != Code::UnenrolledHost {
                return;
            }
            tracing::warn!(event = "root-vm-refused", host = name, %code, "refused the Root VM of host {name}: {refusal}");
            let noted = self.transact(|tables| {
                let Some(host) = host.map(|name| tables.host(name)).transpose()?.flatten() else { return Ok(()) };
                tables.put_host_evidence(&host.name, self.now(), &evidence)?;
                let message = refusal.message.chars().take(MAX_REASON).collect();
                note_host(tables, &host.name, |status| status.refusal = Some(SeenRefusal { time: self.now(), code, message }))
            });
            noted.unwrap_or_else(|failure| tracing::error!("cannot record a refusal: {failure}"));
        })
    }

    /// `host` is the one that says that this is its Root VM.
    fn certify_root_vm(
        &self,
        session: &Session,
        attestation: &Attestation,
        host: Option<&Peer>,
        evidence: &[u8],
    ) -> Result<Chain> {
        let attested =
            self.verify(attestation, GuestRole::RootVm, Purpose::Certify { session: &session.binding })?;
        self.transact(|tables| {
            require_confirmed(tables)?;
            let authority = self.stored_authority(tables)?;
            let mark = if host.is_some_and(|host| authority.has_issued(host)) { "" } else { NOT_RENEWED };
            let host = self.host_of_chip(tables, &attested, host.map(|host| &host.subject.name))?;
            let (key, now) = (attested.key.signing, self.now());
            let validity = lasting(now, self.lifetimes.root_vm);
            tables.put_root_vm(key.id(), &host, validity.until, now)?;
            tables.put_host_evidence(&host, now, evidence)?;
            let Attested { platform, measurement, firmware, .. } = attested.clone();
            let seen = SeenRootVm { time: now, expires: validity.until, platform, measurement, firmware };
            note_host(tables, &host, |status| status.root_vm = Some(seen))?;
            self.audit(
                tables,
                "root-vm",
                &host,
                format!(
                    "key={} platform={} measurement={}{mark}",
                    key.id(),
                    attested.platform,
                    attested.measurement
                ),
            )?;
            authority.root_vms.issue(&Subject::new(Role::RootVm, host), key, validity)
        })
    }

    /// The host must be enrolled. Its first Root VM fixes its chip, and a chip has one name for ever,
    /// so a revoked host cannot come back under another.
    fn host_of_chip(&self, tables: &dyn Tables, root_vm: &Attested, host: Option<&Name>) -> Result<Name> {
        let host = standing(host.map(|name| tables.host(name)).transpose()?.flatten())?;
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
        require_confirmed(tables)?;
        // Guests never go back to a lower number, and a restore has lost events: fewer than one a millisecond.
        let lost = tables.restore()?.map_or(0, |restore| restore.restored.0.saturating_mul(1000));
        Ok(RootVmList {
            version: RootVmList::VERSION,
            // Whatever adds a Root VM or revokes one is an event.
            number: tables.last_event()?.saturating_add(lost),
            expires: now.plus(self.lifetimes.list),
            keys: tables.root_vms(now)?,
        })
    }

    fn sign(&self, document: &impl Document) -> Result<Signed> {
        Ok(Signed { envelope: self.authority().service.sign(document)? })
    }
}

fn references(tables: &dyn Tables) -> Result<References> {
    let values = tables.references()?.into_iter().map(|row| row.reference).collect();
    Ok(References { version: References::VERSION, acceptance: crate::settings(tables)?.acceptance, values })
}

//! Checking a VM on nobody's word: from afar with fresh evidence, or offline by an application's bundle.

use serde::Serialize;
use tcx_evidence::{
    Attestation, Attested, Check, Expected, GuestRole, Outcome, Platform, Purpose, References, Stated,
    Statement,
};
use tcx_pki::{
    Code, Digest, Domain, Name, Peer, Power, Refusal, Result, Role, Time, random, refusal, require,
    statements::{Mode, Receipt, RootVmList},
};
use tcx_proto::{
    agent::{Request, request::Call, response::Answer},
    common::Nonce,
    required,
};
use tcx_transport::{Io, ask};

use crate::{Deploy, Identity, agent::connect_as_owner};

/// The checks, in the order in which each stands on the last.
pub const CHECKS: [&str; 7] = ["platform", "measurement", "root_vm", "owner", "mode", "image", "grant"];

/// What the VM must be bound to.
pub struct Expectation {
    pub owner: Name,
    /// An id, or its first digits. If unset, any grant of the owner's will do.
    pub grant: Option<String>,
    pub image: Option<Digest>,
}

/// The verdict. A field is set only once the evidence for it has been verified.
#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub ok: bool,
    /// Whether the VM is hidden from its host: never in local mode, or in a domain that accepts `sim` or is on one machine.
    pub confidential: bool,
    /// Whether the domain's Deploy Service runs on its host.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub on_one_machine: bool,
    /// Both, as a sentence.
    pub verdict: &'static str,
    pub platform: Option<Platform>,
    pub measurement: Option<tcx_evidence::Measurement>,
    /// The id of the VM's key. The verdict is about the holder of this key, not about an address.
    pub key: Option<Digest>,
    pub host: Option<Name>,
    pub owner: Option<Name>,
    pub mode: Option<Mode>,
    pub images: Vec<Digest>,
    pub grant: Option<Digest>,
    pub checks: Vec<Check>,
}

/// What the VM answered, with its evidence verified.
struct Proven {
    vm: Peer,
    attested: Attested,
    receipt: Vec<u8>,
    images: Vec<Digest>,
}

/// Challenges the agent at the far end of `io`. An error means that no verdict was reached.
pub async fn attest(
    io: impl Io,
    identity: &Identity,
    deploy: &Deploy,
    expected: &Expectation,
) -> Result<Report> {
    let now = deploy.now().await?;
    let references = deploy.references(now).await?;
    let mut report = Report { on_one_machine: deploy.domain.is_on_one_machine(), ..Report::default() };
    match challenge(io, identity, &references, now).await {
        Ok(proven) => {
            report.judge_vm(&proven.attested, "fresh evidence", deploy.root_vms(now).await?, &proven.vm, now);
            match receipt(&proven, &deploy.domain) {
                Ok(receipt) => {
                    let grant =
                        async { note_if_own(grant(&receipt, expected)?, &receipt, identity, deploy).await };
                    report.record("grant", grant.await);
                    report.judge_binding(&receipt, &proven.images, expected);
                }
                Err(refusal) => report.record("owner", Err(refusal)),
            }
        }
        Err(refusal) if refusal.code == Code::Unavailable => return Err(refusal),
        Err(refusal) => report.reject(refusal),
    }
    Ok(report.concluded(references.acceptance.simulator_root.is_some()))
}

/// Whether the VM is confidential, and the verdict as a sentence.
fn verdict(report: &Report, domain_accepts_sim: bool) -> (bool, &'static str) {
    match (report.ok, report.platform == Some(Platform::Sim), report.mode) {
        (false, true, _) if report.on_one_machine => (
            false,
            "NOT verified (and simulated: not confidential). This domain runs on one machine: nothing is hidden from this host.",
        ),
        (false, false, _) if report.on_one_machine => {
            (false, "NOT verified. This domain runs on one machine: nothing is hidden from this host.")
        }
        (false, true, _) => (false, "NOT verified (and simulated: not confidential)."),
        (false, false, _) => (false, "NOT verified."),
        (true, true, _) if report.on_one_machine => (
            false,
            "Verified, but simulated: not confidential. This domain runs on one machine: nothing is hidden from this host.",
        ),
        (true, false, _) if report.on_one_machine => {
            (false, "Verified, but this domain runs on one machine: nothing is hidden from this host.")
        }
        (true, true, _) => (false, "Verified, but simulated: not confidential."),
        (true, false, Some(Mode::Local)) => {
            (false, "Verified, but in local mode: nothing is hidden from the host.")
        }
        (true, false, _) if domain_accepts_sim => (
            false,
            "Verified, but not confidential: the domain accepts simulated evidence, so any of its hosts can take the image's key.",
        ),
        (true, false, _) => (true, "Verified: confidential."),
    }
}

async fn challenge(io: impl Io, identity: &Identity, references: &References, now: Time) -> Result<Proven> {
    let (mut agent, session) = connect_as_owner(io, &identity.credential, now).await?;
    let nonce = random::<32>();
    let request = Request { call: Some(Call::Attest(Nonce { nonce: nonce.into() })) };
    let Some(Answer::Proof(proof)) = ask("the VM's evidence", agent.call(request)).await?.answer else {
        return Err(refusal!(BadEvidence, "the VM answered with no evidence"));
    };
    let attestation: Attestation = required(proof.attestation, "evidence")?.try_into()?;
    let images = proof.images.iter().map(|id| Digest::from_slice(id)).collect::<Result<Vec<_>>>()?;
    let purpose =
        Purpose::Prove { nonce: &nonce, session: &session.binding, receipt: &proof.receipt, images: &images };
    let attested = references.verify(
        &attestation,
        Expected { domain: identity.credential.domain.id(), role: GuestRole::Agent, purpose, now },
    )?;
    let vm = session.require(Role::Vm)?.clone();
    require!(
        vm.key == attested.key.signing,
        BadEvidence,
        "the evidence vouches for another key than this connection's"
    );
    Ok(Proven { vm, attested, receipt: proof.receipt, images })
}

impl Report {
    /// For a VM that should be there, and gave no evidence.
    pub fn unreached(why: Refusal) -> Self {
        let mut report = Self::default();
        report.record("platform", Err(why));
        report.concluded(false)
    }

    /// For the bundle of an application in `domain`. Its data are the caller's to compare.
    pub fn of_statement(statement: &Statement, domain: Digest, expected: &Expectation, now: Time) -> Self {
        let mut report = Self::default();
        match statement.verify(domain, now) {
            Ok(Stated { attested, workload, references, root_vms, .. }) => {
                report.on_one_machine =
                    Domain::from_der(&statement.root).is_ok_and(|own| own.is_on_one_machine());
                report.judge_vm(&attested, "an application's evidence", root_vms, &workload.vm, now);
                report.judge_binding(&workload.receipt, &statement.images, expected);
                report.record("grant", grant(&workload.receipt, expected));
                report.concluded(references.acceptance.simulator_root.is_some())
            }
            Err(refusal) => {
                report.reject(refusal);
                report.concluded(false)
            }
        }
    }

    /// A check of the caller's own.
    pub fn add(&mut self, check: Check) {
        if check.result == Outcome::Fail {
            self.ok = false;
            (self.confidential, self.verdict) = verdict(self, false);
        }
        self.checks.push(check);
    }

    fn reject(&mut self, refusal: Refusal) {
        self.record(
            if refusal.code == Code::UnknownMeasurement { "measurement" } else { "platform" },
            Err(refusal),
        );
    }

    fn concluded(mut self, domain_accepts_sim: bool) -> Self {
        self.checks = CHECKS
            .map(|name| {
                self.checks
                    .iter()
                    .position(|check| check.name == name)
                    .map_or_else(|| Check::skipped(name), |at| self.checks.swap_remove(at))
            })
            .into();
        self.ok = self.checks.iter().all(|check| check.result == Outcome::Pass);
        (self.confidential, self.verdict) = verdict(&self, domain_accepts_sim);
        self
    }

    fn judge_vm(&mut self, attested: &Attested, what: &str, list: RootVmList, vm: &Peer, now: Time) {
        (self.platform, self.measurement, self.key) =
            (Some(attested.platform), Some(attested.measurement), Some(vm.key.id()));
        self.record(
            "platform",
            Ok(format!("{}; {what} for key {}", attested.platform.describe(), vm.key.id().short())),
        );
        self.record("measurement", Ok(attested.measurement.to_string()));
        let root_vm = list.vouch_for_vm(vm, now);
        self.record(
            "root_vm",
            root_vm.map(|root_vm| {
                format!(
                    "{} on host {}, on the list of valid ones",
                    root_vm.key.id().short(),
                    root_vm.subject.name
                )
            }),
        );
    }

    fn judge_binding(&mut self, receipt: &Receipt, images: &[Digest], expected: &Expectation) {
        (self.host, self.owner, self.mode) =
            (Some(receipt.host.clone()), Some(receipt.owner.clone()), Some(receipt.mode));
        (self.images, self.grant) = (images.into(), Some(receipt.grant));
        self.record("owner", owner(receipt, expected));
        self.record("mode", Ok(describe(receipt.mode).into()));
        self.record("image", image(images, receipt, expected));
    }

    fn record(&mut self, name: &'static str, result: Result<String>) {
        self.checks.push(Check::new(name, result));
    }
}

fn receipt(proven: &Proven, domain: &Domain) -> Result<Receipt> {
    require!(!proven.receipt.is_empty(), NoGrant, "the VM is not bound to any owner");
    let receipt = domain.open_undated::<Receipt>(&proven.receipt)?.document;
    require!(receipt.vm == proven.attested.key, BadEvidence, "the VM shows another VM's receipt");
    Ok(receipt)
}

fn owner(receipt: &Receipt, expected: &Expectation) -> Result<String> {
    require!(
        receipt.owner == expected.owner,
        WrongOwner,
        "the VM is bound to owner {}, not to {}; name another with --owner",
        receipt.owner,
        expected.owner
    );
    Ok(format!("{}, since {}", receipt.owner, receipt.time))
}

fn describe(mode: Mode) -> &'static str {
    match mode {
        Mode::Granted => "granted: the host may do only what the grant allows",
        Mode::Remote => "remote: only the owner drives the VM",
        Mode::Local => "local: isolated and identified, but nothing is hidden from the host",
    }
}

fn image(running: &[Digest], receipt: &Receipt, expected: &Expectation) -> Result<String> {
    require!(!running.is_empty(), WrongImage, "the VM has no container");
    // An open grant names none, and only its owner drives the VM.
    let is_open = receipt.images.is_empty() && receipt.mode != Mode::Granted;
    require!(
        is_open || running.iter().all(|image| receipt.images.contains(image)),
        WrongImage,
        "the VM runs an image that its grant does not name"
    );
    let list = running.iter().map(Digest::to_string).collect::<Vec<_>>().join(", ");
    if let Some(wanted) = expected.image {
        require!(running.contains(&wanted), WrongImage, "the VM runs {list}, not {wanted}");
    }
    Ok(list)
}

fn grant(receipt: &Receipt, expected: &Expectation) -> Result<String> {
    let id = receipt.grant.to_string();
    if let Some(wanted) = &expected.grant {
        tcx_policy::check_id_prefix(wanted)?;
        require!(id.starts_with(wanted), NotGranted, "the VM is bound to grant {id}, not to {wanted}");
    }
    if receipt.mode != Mode::Granted {
        return Ok(format!("{id}, made for this VM alone"));
    }
    Ok(format!("{id}, signed by {}", receipt.owner))
}

/// Only its owner can learn whether a grant has been revoked.
async fn note_if_own(
    detail: String,
    receipt: &Receipt,
    identity: &Identity,
    deploy: &Deploy,
) -> Result<String> {
    if receipt.mode != Mode::Granted
        || receipt.owner != identity.name
        || identity.certified()?.require(Power::Grant).is_err()
    {
        return Ok(detail);
    }
    let id = receipt.grant.to_string();
    let record = deploy.grant(&id).await?;
    Ok(format!("{id}, signed by you{}", if record.revoked { "; revoked since this VM started" } else { "" }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_on_one_machine_says_so_in_every_verdict() {
        for (ok, platform) in
            [true, false].into_iter().flat_map(|ok| Platform::ALL.map(|platform| (ok, platform)))
        {
            let (platform, mode) = (Some(platform), Some(Mode::Granted));
            let report = Report { ok, platform, mode, on_one_machine: true, ..Report::default() };
            let (is_confidential, words) = verdict(&report, false);
            assert!(!is_confidential && words.ends_with("nothing is hidden from this host."), "{words}");
            assert_eq!(words.contains("simulated: not confidential"), platform == Some(Platform::Sim));
            assert_eq!(words.starts_with("Verified"), ok);
        }
    }

    #[test]
    fn only_hardware_in_a_production_domain_is_confidential() {
        let is_confidential = |ok, platform, mode, accepts_sim| {
            verdict(
                &Report { ok, platform: Some(platform), mode: Some(mode), ..Report::default() },
                accepts_sim,
            )
            .0
        };
        assert!(is_confidential(true, Platform::Snp, Mode::Granted, false));
        assert!(!is_confidential(false, Platform::Snp, Mode::Granted, false));
        assert!(!is_confidential(true, Platform::Sim, Mode::Granted, false));
        assert!(!is_confidential(true, Platform::Tdx, Mode::Local, false));
        assert!(!is_confidential(true, Platform::Tdx, Mode::Granted, true));
    }
}

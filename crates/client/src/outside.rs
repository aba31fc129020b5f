//! Checking a service from outside its domain, on the hardware's word alone.

use std::collections::BTreeSet;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Serialize;
use tcx_evidence::{
    Acceptance, Attested, Challenge, Check, Measurement, Outcome, Platform, Reference, References, Served,
    snp::Floor, tdx::TcbStatus,
};
use tcx_pki::{Code, Digest, Result, Time, random, refusal, require};
use tcx_policy::{Terms, capabilities, network::Door};
use tcx_transport::{
    CALL_TIMEOUT, Io, deadline,
    tls::public::{self, Unverified},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::export::{Export, ExportedGrant};

pub const CHECKS: [&str; 7] = ["platform", "release", "domain", "nonce", "connection", "grant", "owner"];

/// What the client asks for, whatever the owner's files say.
#[derive(Default)]
pub struct Demands {
    pub allow_sim: bool,
    /// The owner may have these. Its logs it may always have.
    pub allow_owner: BTreeSet<Door>,
    /// In place of the files' own.
    pub release: Option<Vec<Reference>>,
    /// The same. With any, a product that has none is refused.
    pub floors: Vec<Floor>,
    pub require_crl: bool,
    /// Besides UpToDate, whatever the files accept.
    pub tcb_statuses: Vec<TcbStatus>,
}

/// A field is set only once the evidence for it has been verified.
#[derive(Debug, Default, Serialize)]
pub struct Finding {
    pub ok: bool,
    pub confidential: bool,
    pub verdict: String,
    pub platform: Option<Platform>,
    pub measurement: Option<Measurement>,
    pub grant: Option<ExportedGrant>,
    /// Of this VM's key, as `curl --pinnedpubkey` takes it.
    pub pin: Option<String>,
    pub checks: Vec<Check>,
}

/// With the connection, if it passed. An error means that no verdict was reached.
pub async fn verify<T: Io>(
    (io, name): (T, &str),
    exports: &[Export],
    demands: &Demands,
    now: Time,
) -> Result<(Finding, Option<impl Io + use<T>>)> {
    let mut finding = Finding::default();
    let mut export = exports.first().ok_or_else(|| refusal!(Malformed, "nothing is expected"))?;
    let io = match deadline(CALL_TIMEOUT, "the service's evidence", challenge(io, name)).await {
        Ok((io, own, served)) => {
            let names_it =
                |export: &&Export| export.grants.iter().any(|grant| Some(grant.id) == served.claimed_grant());
            export = exports.iter().find(names_it).unwrap_or(export);
            finding.judge(export, demands, (&own, &served), now);
            Some(io)
        }
        Err(refusal) if refusal.code == Code::Unavailable => return Err(refusal),
        Err(refusal) => {
            finding.record("platform", Err(refusal));
            None
        }
    };
    finding.conclude(export)?;
    let io = io.filter(|_| finding.ok);
    Ok((finding, io))
}

async fn challenge<T: Io>(io: T, name: &str) -> Result<(impl Io + use<T>, Challenge, Served)> {
    let Unverified { mut io, session, served } = public::connect(io, name).await?;
    let own = Challenge { nonce: random(), session, served };
    let broken = |e| refusal!(Unavailable, "the connection failed before the evidence came: {e}");
    io.write_all(&own.nonce).await.map_err(broken)?;
    io.flush().await.map_err(broken)?;
    let length = io.read_u32().await.map_err(broken)?;
    require!(length <= Served::MAX_BYTES, BadEvidence, "the service answered with no evidence");
    let mut json = vec![0; length as usize];
    io.read_exact(&mut json).await.map_err(broken)?;
    Ok((io, own, Served::parse(&json)?))
}

impl Finding {
    fn judge(&mut self, export: &Export, demands: &Demands, (own, served): (&Challenge, &Served), now: Time) {
        let attested = match references(export, demands)
            .and_then(|own| served.verify(&own, export.domain, now))
        {
            Ok(attested) => attested,
            Err(refusal) => {
                let (name, refusal) = match refusal.code {
                    Code::UnknownMeasurement => (
                        "release",
                        refusal!(
                            UnknownMeasurement,
                            "the VM runs another release of tcx's guest than is expected"
                        ),
                    ),
                    Code::WrongDomain => (
                        "domain",
                        refusal!(WrongDomain, "the VM was not launched for domain {}", export.domain.short()),
                    ),
                    _ => ("platform", refusal),
                };
                return self.record(name, Err(refusal));
            }
        };
        let Attested { platform, measurement, firmware, pinned_grant, .. } = attested;
        (self.platform, self.measurement) = (Some(platform), Some(measurement));
        self.record("platform", Ok(format!("{}; {firmware}", platform.describe())));
        let word = if demands.release.is_some() {
            "as you gave it"
        } else {
            "as the file has it; --release checks that"
        };
        self.record(
            "release",
            Ok(format!("{measurement:.16}, {word}", measurement = measurement.to_string())),
        );
        self.record("domain", Ok(export.domain.to_string()));
        self.record("nonce", nonce(own, &served.challenge));
        self.record("connection", connection(own, &served.challenge));
        match grant(export, pinned_grant) {
            Ok(grant) => {
                self.record("grant", Ok(format!("{}, in the VM's launch data", grant.id)));
                self.record("owner", owner(grant, demands));
                self.grant = Some(grant.clone());
            }
            Err(refusal) => self.record("grant", Err(refusal)),
        }
        self.pin = (*own == served.challenge).then(|| format!("sha256//{}", STANDARD.encode(own.served.0)));
    }

    fn record(&mut self, name: &'static str, result: Result<String>) {
        self.checks.push(Check::new(name, result));
    }

    fn conclude(&mut self, export: &Export) -> Result<()> {
        let mut made = std::mem::take(&mut self.checks);
        let mut take = |name| made.iter().position(|check| check.name == name).map(|at| made.swap_remove(at));
        self.checks = CHECKS.map(|name| take(name).unwrap_or_else(|| Check::skipped(name))).into();
        self.ok = self.checks.iter().all(|check| check.result == Outcome::Pass);
        let (is_simulated, is_on_one_machine) = (accepts_sim(export), export.domain()?.is_on_one_machine());
        self.confidential = self.ok && !is_simulated && !is_on_one_machine;
        self.pin.take_if(|_| !self.ok);
        self.verdict = match (self.ok, is_simulated) {
            (false, false) => "NOT verified.",
            (false, true) => "NOT verified (and simulated: not confidential).",
            (true, true) => "Verified, but simulated: not confidential.",
            (true, false) if is_on_one_machine => "Verified, but not confidential.",
            (true, false) => "Verified: confidential.",
        }
        .into();
        if is_on_one_machine {
            self.verdict += &format!(" {}", tcx_pki::Domain::NOT_HIDDEN);
        }
        Ok(())
    }
}

fn accepts_sim(export: &Export) -> bool {
    export.references.acceptance.simulator_root.is_some()
}

/// The owner's file may choose the release and SEV-SNP's floors, and can loosen nothing else.
fn references(export: &Export, demands: &Demands) -> Result<References> {
    require!(
        demands.allow_sim || !accepts_sim(export),
        UntrustedPlatform,
        "the domain accepts simulated evidence, which anyone can make; for development, give --allow-sim"
    );
    let References { version, acceptance, values } = export.references.clone();
    let Acceptance { simulator_root, mut floors, require_floor, require_crl, allow_unnamed_chip, .. } =
        acceptance;
    floors.retain(|_, _| demands.floors.is_empty());
    demands.floors.iter().for_each(|floor| floor.set_in(&mut floors));
    let acceptance = Acceptance {
        simulator_root,
        floors,
        require_floor: require_floor || !demands.floors.is_empty(),
        require_crl: require_crl || demands.require_crl,
        allow_unnamed_chip,
        tcb_statuses: demands.tcb_statuses.clone(),
        ..Acceptance::default()
    };
    Ok(References { version, acceptance, values: demands.release.clone().unwrap_or(values) })
}

fn nonce(own: &Challenge, answered: &Challenge) -> Result<String> {
    require!(
        own.nonce == answered.nonce,
        ReplayedEvidence,
        "the evidence answers another challenge: it was replayed"
    );
    Ok("the evidence was made just now".into())
}

fn connection(own: &Challenge, answered: &Challenge) -> Result<String> {
    require!(
        (own.session, own.served) == (answered.session, answered.served),
        BadEvidence,
        "the evidence is for another connection: whatever ends this one's TLS is not that VM"
    );
    Ok(format!("it ends in that VM, which made its key {}", own.served.short()))
}

fn grant(export: &Export, pinned: Option<Digest>) -> Result<&ExportedGrant> {
    let pinned = pinned.ok_or_else(|| {
        refusal!(NotGranted, "the VM's launch data name no grant; its owner must mark the grant `verifiable`")
    })?;
    export.grants.iter().find(|grant| grant.id == pinned && grant.terms.network.verifiable).ok_or_else(|| {
        refusal!(
            NotGranted,
            "the VM runs under grant {}, which is not expected: it has another image, or other terms",
            pinned.short()
        )
    })
}

fn owner(ExportedGrant { terms, .. }: &ExportedGrant, demands: &Demands) -> Result<String> {
    let listed = |doors: Vec<&Door>| doors.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    let (open, denied): (Vec<_>, Vec<_>) =
        Door::ALL.iter().partition(|door| !terms.network.deny_owner.contains(door));
    let excess: Vec<_> = open
        .into_iter()
        .filter(|door: &&Door| **door != Door::Logs && !demands.allow_owner.contains(door))
        .collect();
    require!(
        excess.is_empty(),
        NotGranted,
        "the grant allows its owner {0}, and so to read what you send; accept that with `--allow-owner {0}`",
        listed(excess)
    );
    if let Some(way) = way_to_exec(terms).filter(|_| !demands.allow_owner.contains(&Door::Exec)) {
        return Err(refusal!(
            NotGranted,
            "the grant {way}, which is as good as exec; accept that with `--allow-owner exec`"
        ));
    }
    Ok(format!(
        "{}, who is denied {}",
        terms.owner,
        if denied.is_empty() { "nothing".into() } else { listed(denied) }
    ))
}

fn way_to_exec(terms: &Terms) -> Option<String> {
    terms.containers.iter().find_map(|container| {
        let way = match capabilities::escaping(&container.capabilities).first() {
            Some(capability) => capability.clone(),
            None if container.stdin => "a standard input".into(),
            None if container.member.iter().any(|member| member.host_prefixes.contains("")) => {
                "any variable".into()
            }
            None => return None,
        };
        Some(format!("lets container {} have {way}", container.name))
    })
}

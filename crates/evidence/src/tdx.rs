//! Intel TDX quotes.
//!
//! `dcap-qvl` checks the signatures, the chains to Intel's root, which it has built in, the CRLs,
//! the dates, and the identities of the quoting enclave and of the TDX module. It accepts an
//! out-of-date platform, so the status is judged here.

use dcap_qvl::{
    QeIdentity, QuotePolicy, TcbInfo, TcbStatusWithAdvisory, intel,
    quote::{Quote, TDAttributes, TDReport10},
    verify::QuoteVerifier,
};
pub use dcap_qvl::{QuoteCollateralV3 as Collateral, TcbStatus};
use serde_json::json;
use tcx_pki::{Code, Refusal, Result, Time, encoding::from_json, refusal, require};

use crate::{Acceptance, Appraisal, Chip, Claims, Evidence, Measurement, Platform};

const CHECKS: [&str; 7] = ["format", "collateral", "signature", "debug", "attributes", "tcb_status", "chip"];

/// Our name for a platform, module or quoting enclave that is below every level that Intel lists.
const NO_LEVEL: &str = "NoMatchingTcbLevel";

/// The offset of ISVSVN in an enclave's report.
const ENCLAVE_SVN: usize = 258;

/// DEBUG, and the three profiling bits.
const DEBUG_ATTRIBUTES: u8 = 0x71;

/// Which of Intel's collateral a quote needs: its platform's FMSPC, and the kind of its PCK's CA.
pub fn collateral_for(quote: &[u8]) -> Result<([u8; 6], &'static str)> {
    let (quote, _) = parse(quote)?;
    let unreadable = |e| {
        refusal!(
            BadEvidence,
            "the quote has no readable PCK certificate ({e:#}); register the host with its PCCS"
        )
    };
    Ok((
        intel::quote_fmspc(&quote).map_err(unreadable)?,
        intel::quote_ca(&quote).map_err(unreadable)?.as_id_str(),
    ))
}

/// Reads a status as Intel writes it. A revoked platform cannot be accepted.
pub fn parse_status(name: &str) -> Result<TcbStatus> {
    serde_json::from_value(name.into()).ok().filter(|status| *status != TcbStatus::Revoked).ok_or_else(|| {
        refusal!(
            Malformed,
            "{name:?} is not a TCB status that can be accepted; write UpToDate, SWHardeningNeeded, ConfigurationNeeded, \
             ConfigurationAndSWHardeningNeeded, OutOfDate, OutOfDateConfigurationNeeded, TDRelaunchAdvised or TDRelaunchAdvisedConfigurationNeeded"
        )
    })
}

pub(crate) fn appraise(evidence: &Evidence, acceptance: &Acceptance, now: Time) -> Appraisal {
    let mut appraisal = Appraisal::new(Platform::Tdx, &CHECKS);
    check(&mut appraisal, evidence, acceptance, now);
    appraisal
}

fn check(out: &mut Appraisal, evidence: &Evidence, acceptance: &Acceptance, now: Time) -> Option<()> {
    let (quote, report) = out.step("format", parse(&evidence.report), |(quote, _)| {
        format!("TDX quote, version {}", quote.header.version)
    })?;
    out.claims = Some(Claims {
        measurement: Measurement(report.mr_td),
        report_data: report.report_data,
        host_data: report.mr_config_id.into(),
        launch: None,
        is_spent: report.rt_mr3 != [0; 48],
    });
    let rtmrs = [report.rt_mr0, report.rt_mr1, report.rt_mr2, report.rt_mr3].map(hex::encode);
    out.details.extend([
        ("quote_version", json!(quote.header.version)),
        ("td_attributes", json!(hex::encode(report.td_attributes))),
        ("rtmrs", json!(rtmrs)),
    ]);
    match report.td_attributes[0] & DEBUG_ATTRIBUTES {
        0 => out.record("debug", Ok("off".into())),
        _ => out.lapse(
            "debug",
            acceptance.allow_debug,
            "the VM was launched with debugging or profiling on, so its host can read it",
            Code::DebugGuest,
            "turn that off in the TD's attributes",
        ),
    }
    out.record(
        "attributes",
        attributes(&quote, &report).map(|()| "SEPT_VE_DISABLE is on; no migration or service TD".into()),
    );

    let collateral = out.step("collateral", collateral(&evidence.collateral), |_| "it is whole".into())?;
    // Both of these are judged above.
    let verifier = QuoteVerifier::new_prod().allow_debug(true).allow_service_td(true);
    let verified = match verifier.verify_with_policy(
        &evidence.report,
        &collateral,
        now.0,
        &QuotePolicy::claims_only(now.0),
    ) {
        Ok(verified) => verified,
        Err(error) => {
            explain(out, &format!("{error:#}"), &collateral, now, || {
                unjudged_status(&quote, &report, &collateral)
            });
            return None;
        }
    };
    out.record(
        "signature",
        current(Time(verified.latest_issue_date), Time(verified.earliest_expiration_date), now),
    );
    let status = verified.tcb.status.to_string();
    out.details.insert("advisory_ids", json!(verified.tcb.advisory_ids));
    out.record("tcb_status", judge_status(&status, &verified.tcb.advisory_ids, acceptance));
    out.tcb_status = Some(status);
    out.record("chip", Ok(hex::encode(&verified.platform.pck.ppid)));
    out.chip = Some(Chip::One(verified.platform.pck.ppid));
    Some(())
}

/// `dcap-qvl` does not look at when a CRL begins.
fn current(from: Time, until: Time, now: Time) -> Result<String> {
    require!(
        (from..=until).contains(&now),
        ExpiredCertificate,
        "the collateral is valid from {from} to {until}, and the time is {now}"
    );
    Ok(format!(
        "the quote, its quoting enclave and the TDX module lead to Intel's root, by collateral that lasts until {until}"
    ))
}

fn parse(bytes: &[u8]) -> Result<(Quote, TDReport10)> {
    let quote = Quote::parse(bytes)
        .map_err(|e| refusal!(BadEvidence, "the TDX quote is damaged or cut short: {e:#}"))?;
    let report = *quote
        .report
        .as_td10()
        .ok_or_else(|| refusal!(BadEvidence, "the quote is an SGX enclave's, not a TDX guest's"))?;
    Ok((quote, report))
}

fn collateral(json: &[u8]) -> Result<Collateral> {
    require!(!json.is_empty(), MissingCollateral, "the quote comes without Intel's collateral");
    // The quote's own chain is the one that names its machine.
    Ok(Collateral { pck_certificate_chain: None, ..from_json(json, "Intel's collateral")? })
}

fn attributes(quote: &Quote, report: &TDReport10) -> Result<()> {
    let attributes = TDAttributes::parse(report.td_attributes)
        .map_err(|e| refusal!(BadEvidence, "the TD's attributes are malformed: {e}"))?;
    let has_service_td = attributes.sec.servtd_ext
        || quote.report.as_td15().is_some_and(|report| report.mr_service_td != [0; 48]);
    require!(
        attributes.sec.sept_ve_disable,
        UntrustedPlatform,
        "the VM was launched without SEPT_VE_DISABLE, so its host can inject exceptions; turn that attribute on"
    );
    require!(
        !attributes.sec.migratable && !has_service_td,
        DebugGuest,
        "the VM is migratable or has a service TD, which can read it; turn both off"
    );
    require!(
        attributes.reserved == 0,
        UntrustedPlatform,
        "the VM has attributes that this release does not know; upgrade tcx"
    );
    Ok(())
}

fn judge_status(status: &str, advisories: &[String], acceptance: &Acceptance) -> Result<String> {
    let is_accepted = parse_status(status)
        .is_ok_and(|status| status == TcbStatus::UpToDate || acceptance.tcb_statuses.contains(&status));
    let fact =
        if advisories.is_empty() { status.into() } else { format!("{status} ({})", advisories.join(", ")) };
    require!(
        is_accepted,
        OutdatedPlatform,
        "Intel rates the platform {fact}; update its BIOS, microcode and TDX module, or accept this status"
    );
    Ok(fact)
}

/// Files `dcap-qvl`'s error, which is only text, under the check that it belongs to. Whichever that
/// is, the chip's check stays skipped, so the evidence is refused.
fn explain(
    out: &mut Appraisal,
    error: &str,
    collateral: &Collateral,
    now: Time,
    status: impl FnOnce() -> Option<TcbStatusWithAdvisory>,
) {
    let dates = || {
        serde_json::from_str::<TcbInfo>(&collateral.tcb_info)
            .map(|info| format!(": the TCB info is for {} to {}", info.issue_date, info.next_update))
    };
    let says = |words: &[&str]| words.iter().any(|words| error.contains(words));
    let outdated = |status: &str| {
        Err::<String, Refusal>(refusal!(
            OutdatedPlatform,
            "Intel rates the platform {status} ({error}); update its BIOS, microcode and TDX module"
        ))
    };
    if says(&["No matching TCB level", "below minimum required"]) {
        out.record("tcb_status", outdated("below every level"));
        out.tcb_status = Some(NO_LEVEL.into());
    } else if says(&["TCB status is invalid: Revoked"]) {
        out.record("tcb_status", outdated("revoked"));
        out.tcb_status = Some(TcbStatus::Revoked.to_string());
    } else if says(&["SEPT_VE_DISABLE", "TD migration", "Reserved bits in TD attributes"]) {
        // It looks at these last, when all the rest has been verified.
        out.record("signature", Ok("it leads to Intel's root".into()));
        if let Some(TcbStatusWithAdvisory { status, advisory_ids }) = status() {
            out.tcb_status = Some(status.to_string());
            out.details.insert("advisory_ids", json!(advisory_ids));
        }
    } else if says(&["Expired", "expired", "NotValidYet", "in the future"]) {
        out.record(
            "signature",
            Err(refusal!(
                ExpiredCertificate,
                "the collateral or a certificate is not valid at {now}{}",
                dates().unwrap_or_default()
            )),
        );
    } else {
        out.record(
            "signature",
            Err(refusal!(
                BadEvidence,
                "the quote or its collateral is not genuine, or not for this platform: {error}"
            )),
        );
    }
}

/// The status, only to be shown, of a quote that `dcap-qvl` refuses for its attributes.
fn unjudged_status(
    quote: &Quote,
    report: &TDReport10,
    collateral: &Collateral,
) -> Option<TcbStatusWithAdvisory> {
    let info: TcbInfo = serde_json::from_str(&collateral.tcb_info).ok()?;
    let identity: QeIdentity = serde_json::from_str(&collateral.qe_identity).ok()?;
    let (pck, svn) = (
        intel::parse_pck_extension(intel::extract_cert_chain(quote).ok()?.first()?).ok()?,
        &report.tee_tcb_svn,
    );
    let platform = info.tcb_levels.iter().find(|level| {
        level.shortfalls(&pck.cpu_svn, pck.pce_svn, Some(svn)).is_ok_and(|short| short.is_empty())
    })?;
    let mut status = TcbStatusWithAdvisory::new(platform.tcb_status, platform.advisory_ids.clone());
    if let Some(module) = info.tdx_module_identity(svn).ok()? {
        let level = module.tcb_levels.iter().find(|level| level.shortfall(svn).is_none())?;
        status = status.merge(&TcbStatusWithAdvisory::new(level.tcb_status, level.advisory_ids.clone()));
    }
    let enclave_svn = u16::from_le_bytes(*quote.qe_report().get(ENCLAVE_SVN..)?.first_chunk()?);
    let enclave = identity.tcb_levels.iter().find(|level| level.tcb.isvsvn <= enclave_svn)?;
    Some(status.merge(&TcbStatusWithAdvisory::new(enclave.tcb_status, enclave.advisory_ids.clone())))
}

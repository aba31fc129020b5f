//! AMD SEV-SNP attestation reports.
//!
//! `sev` verifies a re-encoding of the report, under any root, with no dates. So here fields are
//! read from, and the signature is checked on, the bytes as they arrived.

mod chain;
mod product;
mod report;

pub use chain::{HARDWARE_ID_OID, PROVIDER_OID, certificate_table, crl_expiry, is_leaf, leaf_expiry};
pub use product::{Floor, Product, Tcb};
pub use report::*;
use serde_json::json;
use tcx_pki::{Code, Result, Time, refusal, require};

use self::chain::Chain;
use crate::{Acceptance, Appraisal, Chip, Evidence, Platform};

const CHECKS: [&str; 10] = [
    "format",
    "signature",
    "chain",
    "endorsement",
    "revocation",
    "debug",
    "migration",
    "vmpl",
    "firmware",
    "chip",
];

pub(crate) fn appraise(evidence: &Evidence, acceptance: &Acceptance, now: Time) -> Appraisal {
    let mut appraisal = Appraisal::new(Platform::Snp, &CHECKS);
    check(&mut appraisal, evidence, acceptance, now);
    appraisal
}

fn check(out: &mut Appraisal, evidence: &Evidence, acceptance: &Acceptance, now: Time) -> Option<()> {
    let report = out.step("format", Report::parse(&evidence.report), |report| {
        format!("SEV-SNP report, version {}", report.version())
    })?;
    out.claims = Some(report.claims());
    out.details.extend([
        ("report_version", json!(report.version())),
        ("policy", json!(report.policy())),
        ("vmpl", json!(report.vmpl())),
    ]);

    let signer = report.signer().map_or("key", Signer::name);
    let leaf = out.step("signature", chain::signer_of(&report, &evidence.certificates), |_| {
        format!("signed by the {signer}")
    })?;
    let chain = Chain::build(leaf, &evidence.certificates, acceptance.simulator_root, now);
    let chain = out.step("chain", chain, |chain| match chain.is_simulated {
        true => Platform::Sim.describe().into(),
        false => format!("it leads to AMD's root for {}", chain.product),
    })?;
    out.platform = if chain.is_simulated { Platform::Sim } else { Platform::Snp };
    let tcb = report.tcb(chain.product);
    out.details.extend([
        ("product", json!(chain.product)),
        ("signing_key", json!(signer.to_lowercase())),
        ("tcb", json!(tcb)),
    ]);
    let chip = out.step("endorsement", endorsed_chip(&report, &chain), |_| {
        format!("the {signer} is for this product, chip and firmware")
    })?;

    match &evidence.collateral[..] {
        [] => out.lapse(
            "revocation",
            !acceptance.require_crl,
            "there is no CRL from AMD",
            Code::MissingCollateral,
            "it comes from AMD's key service, or from a bundle",
        ),
        crl => out.record(
            "revocation",
            chain
                .check_crl(crl, now)
                .map(|until| format!("nothing is revoked, by a CRL that lasts until {until}")),
        ),
    }
    check_guest(out, &report, acceptance);
    check_firmware(out, &report, &chain, acceptance);
    match &chip {
        Chip::One(_) => out.record("chip", Ok(chip.to_string())),
        Chip::Fleet(provider) => out.lapse(
            "chip",
            acceptance.allow_unnamed_chip,
            &format!("the report names no chip, only the provider {provider:?}"),
            Code::UntrustedPlatform,
            "unmask the chip id (for a domain, see `tcx-deploy accept --unnamed-chip`)",
        ),
    }
    out.chip = Some(chip);
    Some(())
}

/// Compares what AMD certified with what the report says.
fn endorsed_chip(report: &Report<'_>, chain: &Chain) -> Result<Chip> {
    let product = chain.product;
    require!(
        report.cpu().is_none_or(|(family, model)| Product::of(family, model) == Some(product)),
        BadEvidence,
        "the report's CPU is not a {product}, and its certificate is a {product}'s"
    );
    let (reported, certified) = (report.tcb(product), chain.certified_tcb()?);
    require!(
        reported == certified,
        BadEvidence,
        "the report has the firmware {reported}, and its certificate is for {certified}"
    );
    match (report.signer()?, chain.hardware_id(), chain.provider()) {
        // A VCEK belongs to one chip, so it names the chip even when the report does not.
        (Signer::Vcek, Some(id), _) => {
            require!(
                report.chip_id().is_none_or(|own| own == id),
                BadEvidence,
                "the report names another chip than the certificate that signed it"
            );
            Ok(Chip::One(id.into()))
        }
        (Signer::Vlek, None, Some(provider)) => {
            Ok(report.chip_id().map_or(Chip::Fleet(provider), |id| Chip::One(id.into())))
        }
        (signer, ..) => Err(refusal!(
            BadEvidence,
            "the report says that a {} signed it, and its certificate is not one",
            signer.name()
        )),
    }
}

fn check_guest(out: &mut Appraisal, report: &Report<'_>, acceptance: &Acceptance) {
    for (name, bit, is_tolerated, fact) in [
        (
            "debug",
            POLICY_DEBUG,
            acceptance.allow_debug,
            "the VM was launched with debugging on, so its host can read it",
        ),
        (
            "migration",
            POLICY_MIGRATION_AGENT,
            false,
            "the VM was launched with a migration agent, which can read it",
        ),
    ] {
        match report.policy() & bit {
            0 => out.record(name, Ok("off".into())),
            _ => out.lapse(name, is_tolerated, fact, Code::DebugGuest, "turn that off in the launch policy"),
        }
    }
    let fact = format!("the report was made at VMPL {}", report.vmpl());
    match acceptance.vmpl {
        Some(wanted) if wanted == report.vmpl() => out.record("vmpl", Ok(fact)),
        wanted => out.lapse(
            "vmpl",
            wanted.is_none(),
            &fact,
            Code::BadEvidence,
            &format!("it must be made at VMPL {}", wanted.unwrap_or(0)),
        ),
    }
}

fn check_firmware(out: &mut Appraisal, report: &Report<'_>, chain: &Chain, acceptance: &Acceptance) {
    let product = chain.product;
    // A guest that was launched before an update has been exposed to the older firmware.
    let tcb = report.tcb(product).lowest(report.launch_tcb(product));
    let fact = format!("the {product} has the firmware {tcb}");
    out.firmware = Some(format!("{product}:{tcb}"));
    out.tcb_status = Some(match acceptance.floors.get(&product) {
        Some(floor) if tcb.meets(*floor) => {
            out.record("firmware", Ok(fact));
            "MeetsFloor".into()
        }
        Some(floor) => {
            out.record(
                "firmware",
                Err(refusal!(
                    OutdatedPlatform,
                    "{fact}, and the floor is {floor}; update the host's BIOS and microcode"
                )),
            );
            "BelowFloor".into()
        }
        None => {
            let cure = format!(
                "compare it with AMD's security bulletins, and set one, as in `--floor {product}:{tcb}` (for a domain, of `tcx-deploy accept`)"
            );
            out.lapse(
                "firmware",
                chain.is_simulated || !acceptance.require_floor,
                &format!("{fact}, and no floor is set"),
                Code::OutdatedPlatform,
                &cure,
            );
            "NoFloor".into()
        }
    });
}

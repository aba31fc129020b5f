//! Quotes from Intel's processors.

use std::{fs, sync::LazyLock};

use proptest::{prelude::*, sample::Index};
use serde_json::{Value, json};
use tcx_evidence::{
    Acceptance, Appraisal, Attestation, Evidence, Expected, GuestRole, Outcome, Platform, Purpose, Reference,
    References, input, tdx,
};
use tcx_pki::{BoxPublic, Code, Digest, GuestKey, PublicKey, Time};

use crate::{failures, seeded, vectors};

struct Case {
    evidence: Evidence,
    expected: Value,
    at: Time,
}

fn cases() -> Vec<Case> {
    let case = |dir: std::path::PathBuf| {
        let quote = input::evidence(&fs::read(dir.join("quote.bin")).unwrap()).unwrap();
        let expected = vectors::json(dir.join("expected.json"));
        let evidence = Evidence { collateral: fs::read(dir.join("collateral.json")).unwrap(), ..quote };
        Case { evidence, at: Time(expected["valid_at_unix"].as_u64().unwrap()), expected }
    };
    vectors::entries("tdx").into_iter().map(case).collect()
}

fn lenient() -> Acceptance {
    Acceptance {
        allow_debug: true,
        tcb_statuses: vec![tdx::parse_status("OutOfDate").unwrap()],
        ..Acceptance::default()
    }
}

/// Those that something accepts.
fn acceptable() -> Vec<Case> {
    cases().into_iter().filter(|case| case.changed(|_| {}).accepted().is_ok()).collect()
}

impl Case {
    fn changed(&self, change: impl FnOnce(&mut Evidence)) -> Appraisal {
        let mut evidence = self.evidence.clone();
        change(&mut evidence);
        lenient().appraise(&evidence, self.at)
    }

    fn with_collateral(&self, change: impl FnOnce(&mut Value)) -> Appraisal {
        let mut collateral = serde_json::from_slice(&self.evidence.collateral).unwrap();
        change(&mut collateral);
        self.changed(|evidence| evidence.collateral = collateral.to_string().into())
    }

    fn is_zero(&self, field: &str) -> bool {
        self.expected[field].as_str().is_none_or(|hex| hex.bytes().all(|digit| digit == b'0'))
    }
}

#[test]
fn every_quote_gives_its_expected_result() {
    for case in cases() {
        let (expected, appraisal) = (&case.expected, Acceptance::default().appraise(&case.evidence, case.at));
        let claims = appraisal.claims.as_ref().unwrap();
        for (name, found) in [
            ("mrtd", &claims.measurement.0[..]),
            ("report_data", &claims.report_data),
            ("mrconfigid", &claims.host_data),
        ] {
            assert_eq!(hex::encode(found), expected[name]);
        }
        assert_eq!(hex::encode(tdx::collateral_for(&case.evidence.report).unwrap().0), expected["fmspc"]);
        assert_eq!(
            (appraisal.platform, json!(appraisal.tcb_status), claims.is_spent),
            (Platform::Tdx, expected["tcb_status"].clone(), !case.is_zero("rtmr3"))
        );
        let mut advisories: Vec<String> = appraisal
            .details
            .get("advisory_ids")
            .map_or(Vec::new(), |ids| serde_json::from_value(ids.clone()).unwrap());
        advisories.sort();
        assert_eq!(json!(advisories), expected["advisory_ids"]);

        let has_bad_attributes = expected["sept_ve_disable"] == false || !case.is_zero("mrservicetd");
        let failed = failures(&appraisal);
        assert_eq!(
            (failed.contains(&"debug"), failed.contains(&"attributes")),
            (expected["debug"] == true, has_bad_attributes)
        );
        assert!(!failed.contains(&"signature"));
        assert_eq!(
            failed.is_empty(),
            expected["tcb_status"] == "UpToDate" && expected["debug"] == false && !has_bad_attributes
        );
        assert_eq!(
            case.changed(|_| {}).accepted().is_ok(),
            !has_bad_attributes && expected["tcb_status"] != "NoMatchingTcbLevel"
        );
    }
}

#[test]
fn collateral_has_dates_and_must_be_there() {
    for case in acceptable() {
        let time = |name: &str| case.expected[name].as_str().unwrap().parse::<Time>().unwrap().0;
        for at in [time("collateral_not_before") - 1, time("collateral_not_after") + 1] {
            assert_eq!(
                lenient().appraise(&case.evidence, Time(at)).accepted().unwrap_err().code,
                Code::ExpiredCertificate
            );
        }
        assert_eq!(
            case.changed(|evidence| evidence.collateral.clear()).accepted().unwrap_err().code,
            Code::MissingCollateral
        );
    }
    assert!(tdx::parse_status("Revoked").is_err());
}

#[test]
fn any_changed_signed_byte_of_a_quote_fails() {
    for case in acceptable() {
        let body = 48
            + if case.expected["quote_version"] == 5 { 6 } else { 0 }
            + case.expected["body_size"].as_u64().unwrap() as usize;
        // After a length: the signature and its key. After a type and a length: the enclave's report and its signature.
        for at in (0..body).chain(body + 4..body + 132).chain(body + 138..body + 586) {
            let appraisal = case.changed(|evidence| evidence.report[at] ^= 1 << (at % 8));
            let is_genuine = appraisal
                .checks()
                .iter()
                .any(|check| check.name == "signature" && check.result == Outcome::Pass);
            assert!(!is_genuine && appraisal.accepted().is_err(), "{at}");
        }
    }
}

#[test]
fn another_vectors_collateral_fails() {
    let all = cases();
    for case in acceptable() {
        for other in all.iter().filter(|other| other.evidence.collateral != case.evidence.collateral) {
            // Intel's current collateral for the same kind of platform is this quote's too.
            let window = ["collateral_not_before", "collateral_not_after"]
                .map(|name| other.expected[name].as_str().unwrap().parse::<Time>().unwrap());
            let fits = other.expected["fmspc"] == case.expected["fmspc"]
                && (window[0]..=window[1]).contains(&case.at);
            assert_eq!(
                case.changed(|evidence| evidence.collateral = other.evidence.collateral.clone())
                    .accepted()
                    .is_ok(),
                fits
            );
            if other.expected["fmspc"] != case.expected["fmspc"] {
                let evidence =
                    Evidence { collateral: other.evidence.collateral.clone(), ..case.evidence.clone() };
                assert_eq!(failures(&lenient().appraise(&evidence, other.at)), ["signature"]);
            }
        }
    }
}

#[test]
fn a_td_that_has_extended_rtmr3_cannot_bind() {
    for case in acceptable() {
        let measurement = case.changed(|_| {}).claims.unwrap().measurement;
        let references = |platform| References {
            version: 1,
            acceptance: lenient(),
            values: vec![Reference { platform, role: GuestRole::Agent, measurement }],
        };
        let key = GuestKey { signing: PublicKey([0; 32]), encryption: BoxPublic([0; 32]) };
        let attestation = Attestation { key, pinned_grant: None, evidence: case.evidence.clone() };
        let code = |platform, purpose| {
            let expected =
                Expected { domain: Digest([0; 32]), role: GuestRole::Agent, purpose, now: case.at };
            references(platform).verify(&attestation, expected).unwrap_err().code
        };
        // A domain whose id is all zeros passes for that of a TD with no MRCONFIGID, which leaves the report data.
        let last = if case.is_zero("mrconfigid") { Code::ReplayedEvidence } else { Code::WrongDomain };
        let bind = Purpose::Bind { nonce: &[0; 32], selector: &[] };
        assert_eq!(code(Platform::Tdx, bind), if case.is_zero("rtmr3") { last } else { Code::SpentVm });
        assert_eq!(code(Platform::Tdx, Purpose::Certify { session: &[0; 32] }), last);
        assert_eq!(code(Platform::Snp, bind), Code::UnknownMeasurement);
    }
}

static CASES: LazyLock<Vec<Case>> = LazyLock::new(acceptable);

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn a_changed_digit_of_signed_collateral_fails(
        case: Index, at: Index,
        field in prop::sample::select(&["tcb_info", "tcb_info_signature", "qe_identity", "qe_identity_signature"][..]),
    ) {
        if !CASES.is_empty() {
            let appraisal = case.get(&CASES).with_collateral(|collateral| {
                let mut text = collateral[field].as_str().unwrap().as_bytes().to_vec();
                let digit = at.get_mut(&mut text);
                *digit = if *digit == b'0' { b'1' } else { b'0' };
                collateral[field] = String::from_utf8(text).unwrap().into();
            });
            prop_assert!(appraisal.accepted().is_err());
        }
    }

    #[test]
    fn a_changed_crl_fails(case: Index, at: Index, field in prop::sample::select(&["root_ca_crl", "pck_crl"][..])) {
        if !CASES.is_empty() {
            let appraisal = case.get(&CASES).with_collateral(|collateral| {
                let mut der = hex::decode(collateral[field].as_str().unwrap()).unwrap();
                *at.get_mut(&mut der) ^= 1;
                collateral[field] = hex::encode(der).into();
            });
            prop_assert!(appraisal.accepted().is_err());
        }
    }

    #[test]
    fn no_change_or_cut_anywhere_gives_other_claims(case: Index, at: Index, byte: u8, cut: bool) {
        if !CASES.is_empty() {
            let case = case.get(&CASES);
            let changed = case.changed(|evidence| {
                let length = evidence.report.len();
                if cut { evidence.report.truncate(at.index(length)) } else { *at.get_mut(&mut evidence.report) = byte }
            });
            let claims = |appraisal: Appraisal| appraisal.accepted().ok().map(|found| format!("{found:?}"));
            prop_assert!(claims(changed).is_none_or(|found| Some(found) == claims(case.changed(|_| ()))));
        }
    }
}

//! Reports from AMD's processors.

use std::{fs, sync::LazyLock};

use proptest::{prelude::*, sample::Index};
use serde_json::Value;
use tcx_evidence::{
    Acceptance, Appraisal, Chip, Evidence, Platform, input,
    snp::{self, Product, Tcb},
};
use tcx_pki::{Code, Time};

use crate::{failures, seeded, vectors};

struct Case {
    /// Its certificates are the leaf, the intermediate and the root.
    evidence: Evidence,
    expected: Value,
    at: Time,
}

fn cases() -> Vec<Case> {
    let case = |dir: std::path::PathBuf| {
        let mut evidence = input::evidence(&fs::read(dir.join("report.bin")).unwrap()).unwrap();
        for name in ["vcek.der", "vlek.der", "ask.pem", "asvk.pem", "ark.pem"] {
            assert!(fs::read(dir.join(name)).map_or(true, |file| evidence.add_certificates(&file)));
        }
        let expected = vectors::json(dir.join("expected.json"));
        Case { evidence, at: Time(expected["valid_at_unix"].as_u64().unwrap()), expected }
    };
    vectors::entries("snp").into_iter().map(case).collect()
}

fn lenient() -> Acceptance {
    Acceptance { allow_debug: true, ..Acceptance::for_inspection() }
}

impl Case {
    fn changed(&self, change: impl FnOnce(&mut Evidence)) -> Appraisal {
        let mut evidence = self.evidence.clone();
        change(&mut evidence);
        lenient().appraise(&evidence, self.at)
    }

    fn floor(&self) -> (Product, Tcb) {
        let levels = self.expected["reported_tcb"]
            .as_object()
            .unwrap()
            .iter()
            .map(|(part, level)| format!("{part}={level}"));
        (
            self.expected["product"].as_str().unwrap().parse().unwrap(),
            levels.collect::<Vec<_>>().join(",").parse().unwrap(),
        )
    }
}

#[test]
fn every_report_gives_its_expected_result() {
    for case in cases() {
        let (expected, appraisal) =
            (&case.expected, case.changed(|evidence| evidence.certificates.reverse()));
        let (claims, chip) = appraisal.accepted().unwrap();
        assert_eq!(appraisal.platform, Platform::Snp);
        for (name, found) in [
            ("measurement", &claims.measurement.0[..]),
            ("report_data", &claims.report_data),
            ("host_data", &claims.host_data),
        ] {
            assert_eq!(hex::encode(found), expected[name]);
        }
        for name in ["report_version", "product", "signing_key", "policy", "vmpl"] {
            assert_eq!(appraisal.details[name], expected[name], "{name}");
        }
        assert_eq!(appraisal.details["tcb"], serde_json::json!(case.floor().1));
        match chip {
            Chip::One(id) => assert_eq!(hex::encode(id), expected["chip_id"]),
            Chip::Fleet(provider) => {
                assert!(expected["signing_key"] == "vlek" && provider.starts_with("CN="))
            }
        }
        let by_default = failures(&Acceptance::for_inspection().appraise(&case.evidence, case.at));
        assert_eq!(by_default, if expected["debug"] == true { vec!["debug"] } else { vec![] });
    }
}

#[test]
fn a_domain_also_wants_a_crl_a_floor_vmpl_0_and_a_chip() {
    for case in cases() {
        let wanted = [
            ("revocation", true),
            ("debug", case.expected["debug"] == true),
            ("vmpl", case.expected["vmpl"] != 0),
            ("firmware", true),
            ("chip", case.expected["signing_key"] == "vlek"),
        ];
        let wanted: Vec<_> = wanted.into_iter().filter(|(_, fails)| *fails).map(|(name, _)| name).collect();
        assert_eq!(failures(&Acceptance::default().appraise(&case.evidence, case.at)), wanted);
    }
}

#[test]
fn each_part_of_the_firmware_must_meet_its_products_floor() {
    for case in cases() {
        let (product, own) = case.floor();
        let with = |floor| {
            failures(
                &Acceptance { floors: [floor].into(), require_floor: true, ..lenient() }
                    .appraise(&case.evidence, case.at),
            )
        };
        assert_eq!(with((product, own)), [""; 0]);
        assert_eq!(
            with((Product::ALL.into_iter().find(|other| *other != product).unwrap(), Tcb::default())),
            ["firmware"]
        );
        let parts: [fn(&mut Tcb) -> &mut u8; 5] = [
            |tcb| &mut tcb.fmc,
            |tcb| &mut tcb.bootloader,
            |tcb| &mut tcb.tee,
            |tcb| &mut tcb.snp,
            |tcb| &mut tcb.microcode,
        ];
        for part in parts {
            let mut floor = Tcb::default();
            *part(&mut floor) = *part(&mut { own }) + 1;
            assert_eq!(with((product, floor)), ["firmware"], "{floor}");
        }
    }
}

#[test]
fn certificates_have_dates() {
    for case in cases() {
        let time = |name: &str| case.expected[name].as_str().unwrap().parse::<Time>().unwrap().0;
        let (from, until) = (time("certs_not_before"), time("certs_not_after"));
        let is_valid = |at| lenient().appraise(&case.evidence, Time(at)).accepted().is_ok();
        assert_eq!([from - 1, from, until, until + 1].map(is_valid), [false, true, true, false]);
    }
}

#[test]
fn any_changed_byte_of_a_report_fails() {
    for case in cases() {
        for at in 0..snp::REPORT_LENGTH {
            assert!(
                case.changed(|evidence| evidence.report[at] ^= 1 << (at % 8)).accepted().is_err(),
                "{at:#x}"
            );
        }
    }
}

#[test]
fn another_vectors_certificate_or_a_crl_from_elsewhere_fails() {
    let cases = cases();
    for (case, other) in cases.iter().flat_map(|case| cases.iter().map(move |other| (case, other))) {
        for (link, foreign) in other
            .evidence
            .certificates
            .iter()
            .enumerate()
            .filter(|(_, der)| !case.evidence.certificates.contains(der))
        {
            assert!(
                case.changed(|evidence| evidence.certificates[link] = foreign.clone()).accepted().is_err()
            );
        }
    }
    for case in cases {
        assert_eq!(
            failures(
                &case.changed(|evidence| evidence.collateral = tcx_sim::crl(Time(u64::MAX), false).unwrap())
            ),
            ["revocation"]
        );
        assert_eq!(
            case.changed(|evidence| drop(evidence.certificates.remove(0))).accepted().unwrap_err().code,
            Code::MissingCollateral
        );
        // AMD's ASKs and ARKs are known, and its ASVKs are not.
        assert_eq!(
            case.changed(|evidence| evidence.certificates.truncate(1)).accepted().is_ok(),
            case.expected["signing_key"] == "vcek"
        );
    }
}

static CASES: LazyLock<Vec<Case>> = LazyLock::new(cases);

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn a_changed_or_cut_certificate_fails(case: Index, link in 0..3usize, at: Index, bit in 0..8u8, cut: bool) {
        if !CASES.is_empty() {
            let appraisal = case.get(&CASES).changed(|evidence| {
                let der = &mut evidence.certificates[link];
                // Between the two DER headers at its beginning and the signature's algorithm at its end.
                let signed = 4..8 + usize::from(u16::from_be_bytes([der[6], der[7]]));
                if cut { der.truncate(at.index(der.len())) } else { *at.get_mut(&mut der[signed]) ^= 1u8 << bit }
            });
            prop_assert!(appraisal.accepted().is_err());
        }
    }
}

//! What no real vector shows, because only AMD could sign it.

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use proptest::{collection::vec, prelude::*};
use tcx_evidence::{
    Acceptance, Evidence, Measurement, Platform, input,
    snp::{self, Tcb},
};
use tcx_pki::{Secret, Time};
use tcx_sim::{Chip, Guest};

use crate::{failures, seeded};

const NOW: Time = Time(2_000_000_000);

fn guest() -> Guest {
    Chip::from_seed(&Secret::random()).launch(Measurement([1; 48]), [2; 32])
}

fn evidence(guest: &Guest) -> Evidence {
    guest.evidence(&[3; 64]).unwrap()
}

fn failed(evidence: &Evidence) -> Vec<&'static str> {
    failures(
        &Acceptance { simulator_root: Some(tcx_sim::root()), ..Acceptance::default() }
            .appraise(evidence, NOW),
    )
}

#[test]
fn the_simulator_passes_only_where_its_root_is_named_and_never_as_hardware() {
    let evidence = evidence(&guest());
    assert_eq!(failures(&Acceptance::for_inspection().appraise(&evidence, NOW)), ["chain"]);
    let appraisal = Acceptance { simulator_root: Some(tcx_sim::root()), ..Acceptance::default() }
        .appraise(&evidence, NOW);
    assert_eq!((failures(&appraisal).len(), appraisal.platform), (0, Platform::Sim));
}

#[test]
fn a_signed_report_must_agree_with_its_certificate() {
    for (guest, checks) in [
        (guest().with(snp::REPORTED_TCB, &[0, 0, 0, 0, 0, 0, 0, 1]), &["endorsement"][..]),
        (guest().with(snp::CHIP_ID, &[9; 64]), &["endorsement"]),
        (guest().with(snp::KEY_INFO, &[4, 0, 0, 0]), &["endorsement"]),
        (
            Chip::of_fleet().launch(Measurement([1; 48]), [2; 32]).with(snp::KEY_INFO, &[0; 4]),
            &["endorsement"],
        ),
        (guest().with(snp::VERSION, &[3, 0, 0, 0]).with(snp::CPU, &[0x19, 0x11]), &["endorsement"]),
        (guest().with(snp::VERSION, &[4, 0, 0, 0]).with(snp::CPU, &[0x19, 0x01]), &[]),
        (guest().with(snp::SIGNATURE_ALGORITHM, &[2, 0, 0, 0]), &["format"]),
        (guest().with(snp::VERSION, &[1, 0, 0, 0]), &["format"]),
        (guest().with(snp::VERSION, &[6, 0, 0, 0]), &["format"]),
        (guest().with(snp::KEY_INFO, &[0x1c, 0, 0, 0]), &["format"]),
        (guest().with(snp::POLICY, &(0x30000 | snp::POLICY_MIGRATION_AGENT).to_le_bytes()), &["migration"]),
    ] {
        assert_eq!(failed(&evidence(&guest)), checks);
    }
}

#[test]
fn a_crl_must_be_current_whole_and_clear_of_the_ask() {
    let with = |collateral| failed(&Evidence { collateral, ..evidence(&guest()) });
    let current = tcx_sim::crl(NOW, false).unwrap();
    assert_eq!(with(current.clone()), [""; 0]);
    let mut changed = current.clone();
    *changed.last_mut().unwrap() ^= 1;
    for crl in [
        tcx_sim::crl(NOW, true).unwrap(),
        tcx_sim::crl(Time(NOW.0 - 1), false).unwrap(),
        changed,
        current[1..].into(),
        Vec::new(),
    ] {
        assert_eq!(with(crl), ["revocation"]);
    }
}

#[test]
fn raising_one_part_of_a_floor_keeps_the_others() {
    let mut floors = Default::default();
    for text in ["milan:snp=24,microcode=213", "Milan:microcode=220"] {
        text.parse::<snp::Floor>().unwrap().set_in(&mut floors);
    }
    assert_eq!(floors[&snp::Product::Milan], Tcb { snp: 24, microcode: 220, ..Tcb::default() });
    assert!(
        ["Milan:fmc=1", "Milan", "Milan:", "Rome:snp=1", "Milan:snp=256"]
            .iter()
            .all(|text| text.parse::<snp::Floor>().is_err())
    );
}

#[test]
fn evidence_and_certificates_are_read_as_people_save_them() {
    let Evidence { report, certificates, collateral, .. } = evidence(&guest());
    let wrapped = |text: String| {
        text.as_bytes()
            .chunks(64)
            .map(|line| format!("{}\r\n", String::from_utf8_lossy(line)))
            .collect::<String>()
    };
    let texts = [
        hex::encode(&report) + "\n",
        format!("\u{feff}0x{}", hex::encode_upper(&report)),
        wrapped(hex::encode(&report)),
        wrapped(STANDARD.encode(&report)),
        format!("\"{}\"", URL_SAFE_NO_PAD.encode(&report)),
    ];
    for file in texts.map(Vec::from).into_iter().chain([report.clone(), [&report[..], &[0; 100]].concat()]) {
        assert_eq!(input::evidence(&file).unwrap().report, report);
    }
    for file in [&[][..], &report[..1000], &[&report[..], &[1]].concat(), b"not evidence"] {
        assert!(input::evidence(file).is_err());
    }

    let pem = |label, der| {
        format!(
            "note\r\n-----BEGIN {label}-----\r\n{}-----END {label}-----\r\n",
            wrapped(STANDARD.encode(der))
        )
    };
    let file = certificates.iter().rev().map(|der| pem("CERTIFICATE", der)).collect::<String>()
        + &pem("X509 CRL", &collateral);
    let mut read = input::evidence(&report).unwrap();
    assert!(read.add_certificates(format!("\u{feff}{file}").as_bytes()) && !read.add_certificates(b"{}"));
    assert_eq!(failed(&read), [""; 0]);
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_firmware_level_reads_back(levels: [u8; 5], junk in "[a-z=,0-9]{0,12}") {
        let [fmc, bootloader, tee, snp, microcode] = levels;
        let tcb = Tcb { fmc, bootloader, tee, snp, microcode };
        prop_assert_eq!(tcb.to_string().parse(), Ok(tcb));
        let twice = format!("{tcb},snp=1{junk}");
        prop_assert!(twice.parse::<Tcb>().is_err());
    }

    #[test]
    fn a_certificate_table_gives_only_its_own_bytes(entries in vec((0..200u32, 0..60u32), 0..4), tail in vec(any::<u8>(), 0..100)) {
        let header = entries.iter().flat_map(|(offset, length)| [&[1; 16][..], &offset.to_le_bytes(), &length.to_le_bytes()].concat());
        let table: Vec<u8> = header.chain([0; 24]).chain(tail).collect();
        let wanted: Option<Vec<_>> = entries.iter().map(|(offset, length)| table.get(*offset as usize..(offset + length) as usize)).collect();
        prop_assert_eq!(snp::certificate_table(&table).ok(), wanted);
    }

    #[test]
    fn junk_is_never_accepted(header in prop::sample::select(&[[2, 0, 0, 0, 0, 0, 0, 0], [4, 0, 2, 0, 0x81, 0, 0, 0], [5, 0, 2, 0, 0x81, 0, 0, 0]][..]), rest in vec(any::<u8>(), 1170..1180)) {
        if let Ok(junk) = input::evidence(&[&header[..], &rest].concat()) {
            prop_assert!(!failed(&junk).is_empty());
        }
    }
}

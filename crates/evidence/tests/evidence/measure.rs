//! Launch digests against published ones and against hardware. `tests/images/measurements`
//! compares our own firmware's, and MRTD, with independent calculators.

use std::fs;

use proptest::{collection::vec, prelude::*};
use serde_json::Value;
use tcx_evidence::{
    Measurement,
    measure::{CpuModel, DirectBoot, Section, SnpFirmware, mrtd},
    snp,
};
use tcx_pki::{Digest, Result};

use crate::{seeded, vectors};

fn digest(firmware: &SnpFirmware, case: &Value, boot: Option<DirectBoot>) -> Result<Measurement> {
    let model = case["vcpu_type"].as_str().unwrap().parse()?;
    firmware.digest(
        case["vcpus"].as_u64().unwrap() as u32,
        &model,
        case["guest_features"].as_u64().unwrap(),
        boot.as_ref(),
    )
}

#[test]
fn every_qemu_launch_digest_is_as_expected() {
    for path in vectors::entries("measure") {
        let case = vectors::json(&path);
        let (text, number) = (
            |name: &str| case[name].as_str().unwrap_or_default(),
            |value: &Value| value.as_u64().unwrap() as u32,
        );
        let found = match (text("kind"), text("vmm")) {
            ("snp", "qemu") => {
                let firmware =
                    SnpFirmware::parse(&fs::read(path.with_file_name(text("firmware"))).unwrap()).unwrap();
                assert_eq!(firmware.pages.to_string(), case["firmware_digest"]);
                let of = |name| Digest::of(&hex::decode(text(name)).unwrap());
                let boot = case["kernel_hex"].is_string().then(|| DirectBoot {
                    kernel: of("kernel_hex"),
                    initrd: of("initrd_hex"),
                    command_line: text("cmdline").into(),
                });
                digest(&firmware, &case, boot)
            }
            ("snp-digests", "qemu") => {
                let section = |section: &Value| Section {
                    address: number(&section["gpa"]),
                    size: number(&section["size"]),
                    kind: number(&section["section_type"]),
                };
                let firmware = SnpFirmware {
                    pages: serde_json::from_value(case["firmware_digest"].clone()).unwrap(),
                    sections: case["firmware_sections"].as_array().unwrap().iter().map(section).collect(),
                    hash_table_address: Some(number(&case["sev_hashes_table_gpa"])),
                    reset_address: number(&case["sev_es_reset_eip"]),
                };
                let report = fs::read(path.with_file_name(text("report"))).unwrap();
                assert_eq!(hex::encode(&report[snp::MEASUREMENT]), case["expected_digest"]);
                let (kernel, initrd) =
                    (text("kernel_sha256").parse().unwrap(), text("initrd_sha256").parse().unwrap());
                digest(
                    &firmware,
                    &case,
                    Some(DirectBoot { kernel, initrd, command_line: text("cmdline").into() }),
                )
            }
            _ => continue,
        };
        match found {
            Ok(found) => assert_eq!(found.to_string(), case["expected_digest"], "{}", path.display()),
            Err(refusal) => assert!(
                case["expected_error"].is_string() && refusal.message.contains(text("expected_error")),
                "{refusal}"
            ),
        }
    }
}

/// Three pages, with the least metadata that both platforms take. The last page is measured under TDX.
fn firmware() -> Vec<u8> {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let entry = |data: &[u8], guid: &str| {
        [data, &(18 + data.len() as u16).to_le_bytes(), &hex::decode(guid).unwrap()].concat()
    };
    let entries = [
        (600, "666588dc4a989847a75e5585a7bf67cc"),
        (0x80b004, "de71f7007e1acb4f890e68c77e2fb44e"),
        (400, "35657ae44a989847865e4685a7bf8ec2"),
    ];
    let table = entry(
        &entries.map(|(value, guid)| entry(&words(&[value]), guid)).concat(),
        "de82b596b21ff745baeaa366c55a082d",
    );
    let sev = [&b"ASEV"[..], &words(&[28, 1, 1, 0x800000, 8192, 1])].concat();
    let tdx = [
        &b"TDVF"[..],
        &words(&[
            80,
            1,
            2,
            8192,
            4096,
            0xffff_f000,
            0,
            4096,
            0,
            0,
            1,
            0,
            4096,
            0xffff_d000,
            0,
            4096,
            0,
            1,
            0,
        ]),
    ]
    .concat();
    let mut firmware = vec![0; 3 * 4096];
    for (from_end, bytes) in [(600, &sev), (400, &tdx), (32 + table.len(), &table)] {
        firmware[3 * 4096 - from_end..][..bytes.len()].copy_from_slice(bytes);
    }
    firmware
}

fn both(firmware: &[u8]) -> [Result<Measurement>; 2] {
    [
        SnpFirmware::parse(firmware).and_then(|firmware| firmware.digest(2, &CpuModel::default(), 1, None)),
        mrtd(firmware),
    ]
}

#[test]
fn snp_covers_every_page_and_mrtd_only_the_marked_ones() {
    let changes = |at: usize| {
        let mut changed = firmware();
        changed[at] = 1;
        let ([snp, tdx], [other_snp, other_tdx]) =
            (both(&firmware()).map(Result::unwrap), both(&changed).map(Result::unwrap));
        (snp != other_snp, tdx != other_tdx)
    };
    assert_eq!([changes(0), changes(8192)], [(true, false), (true, true)]);
}

#[test]
fn each_released_model_and_count_has_a_digest_of_its_own() {
    let firmware = SnpFirmware::parse(&firmware()).unwrap();
    let all: Vec<_> =
        CpuModel::released().iter().flat_map(|model| firmware.digests(64, model, 1, None).unwrap()).collect();
    assert_eq!(all.iter().map(|digest| digest.0).collect::<std::collections::HashSet<_>>().len(), 4 * 64);
    assert_eq!(all[6], firmware.digest(7, &CpuModel::default(), 1, None).unwrap());
    assert!([0, 4097].iter().all(|vcpus| firmware.digest(*vcpus, &CpuModel::default(), 1, None).is_err()));
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn damaged_metadata_gives_an_error_or_another_digest(changes in vec((32..600usize, 1..=255u8), 1..2), cut in 0..3 * 4096usize) {
        let (genuine, mut changed) = (both(&firmware()), firmware());
        changes.iter().for_each(|(from_end, bits)| changed[3 * 4096 - from_end] ^= bits);
        prop_assert!(both(&changed).iter().zip(&genuine).all(|(changed, genuine)| changed != genuine));
        prop_assert!(both(&firmware()[..cut]).iter().all(Result::is_err));
    }
}

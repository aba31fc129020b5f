//! `tcx verify` and `tcx measure`, as a user types them.
#![cfg(test)]

#[path = "../../crates/evidence/tests/evidence/vectors.rs"]
mod vectors;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use tcx_collateral::{Bundle, Item, Need};
use tcx_evidence::{input, snp::Product};
use tcx_pki::Time;

/// Whether it succeeded, its output and its errors.
fn tcx(dir: &Path, line: &str, more: &[&str]) -> (bool, String, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_tcx"))
        .current_dir(dir)
        .env_clear()
        .args(line.split_whitespace())
        .args(more)
        .output()
        .unwrap();
    (
        output.status.success(),
        String::from_utf8(output.stdout).unwrap(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

/// The verdict in JSON, which must agree with the exit status.
fn verify(dir: &Path, line: &str) -> Value {
    let at = vectors::json(dir.join("expected.json"))["valid_at"].as_str().unwrap().to_owned();
    let (ok, out, errors) = tcx(dir, &format!("verify --json --at {at} {line}"), &[]);
    let verdict: Value = serde_json::from_str(&out).expect(&errors);
    assert_eq!((&verdict["ok"], errors.is_empty()), (&Value::from(ok), ok), "{errors}");
    verdict
}

#[test]
fn every_report_and_its_flags() {
    for dir in vectors::entries("snp") {
        let expected = vectors::json(dir.join("expected.json"));
        let verdict = verify(&dir, "--evidence report.bin --certs .");
        assert_eq!(
            (&verdict["ok"], &verdict["platform"]),
            (&(expected["debug"] == false).into(), &"snp".into())
        );
        assert_eq!(
            (&verdict["measurement"], &verdict["report_data"]),
            (&expected["measurement"], &expected["report_data"])
        );

        let (product, measurement) =
            (expected["product"].as_str().unwrap(), expected["measurement"].as_str().unwrap());
        for (flags, ok) in [
            (
                format!("--measurement {measurement} --vmpl {} --floor {product}:snp=1", expected["vmpl"]),
                true,
            ),
            ("--measurement 00".into(), false),
            ("--report-data ff".into(), false),
            ("--vmpl 3".into(), false),
            ("--require-crl".into(), false),
            ("--require-chip".into(), expected["signing_key"] == "vcek"),
            (format!("--floor {product}:snp=255"), false),
        ] {
            assert_eq!(
                verify(&dir, &format!("--evidence report.bin --certs . --allow-debug {flags}"))["ok"],
                ok,
                "{flags}"
            );
        }
        assert!(tcx(&dir, "verify --evidence report.bin", &[]).2.contains("--certs"));
    }
}

#[test]
fn every_quote_and_its_flags() {
    for dir in vectors::entries("tdx") {
        let expected = vectors::json(dir.join("expected.json"));
        let verdict = verify(&dir, "--evidence quote.bin --collateral collateral.json");
        assert_eq!(
            (&verdict["ok"], &verdict["platform"]),
            (&(expected["dcap_qvl_0_7_1_default"] == "UpToDate").into(), &"tdx".into())
        );
        assert_eq!(
            [&verdict["measurement"], &verdict["report_data"], &verdict["tcb_status"]],
            [&expected["mrtd"], &expected["report_data"], &expected["tcb_status"]]
        );

        let loosened = verify(
            &dir,
            "--evidence quote.bin --collateral collateral.json --allow-debug --allow-tcb-status OutOfDate",
        );
        assert_eq!(
            loosened["ok"],
            verdict["ok"] == true
                || expected["debug"] == true
                || expected["dcap_qvl_0_7_1_default"] == "OutOfDate"
        );
        assert!(!tcx(&dir, "verify --evidence quote.bin", &[]).0);
    }
}

#[test]
fn a_bundle_gives_each_piece_of_evidence_its_own_collateral() {
    let files = tempfile::tempdir().unwrap();
    let is_in_a_bundle = |dir: &PathBuf| dir.join("vcek.der").exists() || dir.ends_with("v4-uptodate");
    let cases: Vec<_> = [vectors::entries("snp"), vectors::entries("tdx")]
        .concat()
        .into_iter()
        .filter(is_in_a_bundle)
        .collect();
    let name = |dir: &Path| if dir.join("quote.bin").exists() { "quote.bin" } else { "report.bin" };
    let mut bundle = Bundle::default();
    for dir in &cases {
        let read = |name: &str| fs::read(dir.join(name)).unwrap();
        for need in
            Need::of(&input::evidence(&read(name(dir))).unwrap(), Some(Product::Milan), || unreachable!())
                .unwrap()
        {
            let (certificates, collateral) = match need {
                Need::AmdChain(..) => (input::ders(&[read("ask.pem"), read("ark.pem")].concat()), Vec::new()),
                Need::Vcek(..) => (vec![read("vcek.der")], Vec::new()),
                Need::Intel(..) => (Vec::new(), read("collateral.json")),
            };
            bundle.items.insert(
                need.to_string(),
                Item { certificates, collateral, fetched: Time(0), expires: Time(0) },
            );
        }
    }
    let path = files.path().join("bundle.json");
    fs::write(&path, serde_json::to_vec(&bundle).unwrap()).unwrap();
    for dir in &cases {
        assert_eq!(
            verify(dir, &format!("--evidence {} --allow-debug --collateral {}", name(dir), path.display()))["ok"],
            true
        );
    }
}

#[test]
fn every_published_qemu_digest() {
    let files = tempfile::tempdir().unwrap();
    for path in vectors::entries("measure") {
        let case = vectors::json(&path);
        if case["kind"] == "snp" && case["vmm"] == "qemu" {
            let text = |name: &str| case[name].as_str().unwrap();
            let firmware = path.with_file_name(text("firmware"));
            let mut more = vec!["--firmware", firmware.to_str().unwrap()];
            if case["kernel_hex"].is_string() {
                for name in ["kernel", "initrd"] {
                    fs::write(files.path().join(name), hex::decode(text(&format!("{name}_hex"))).unwrap())
                        .unwrap();
                }
                more.extend(["--kernel", "kernel", "--initrd", "initrd", "--append", text("cmdline")]);
            }
            let features = case["guest_features"].as_u64().unwrap();
            let line = format!(
                "measure --platform snp --vcpus {} --vcpu-type {} --guest-features {features:#x}",
                case["vcpus"],
                text("vcpu_type")
            );
            let (ok, out, _) = tcx(files.path(), &line, &more);
            assert_eq!(ok.then(|| out.trim()), case["expected_digest"].as_str());
        }
    }
}

#[test]
fn mistakes_name_their_cause() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("junk"), [7; 4096]).unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(&tcx(dir.path(), "verify --evidence junk --json", &[]).1).unwrap()["ok"],
        false
    );
    for (line, words) in [
        ("verify --evidence absent", "cannot read absent"),
        ("verify --evidence junk", "neither an SEV-SNP report"),
        ("verify --evidence junk --at yesterday", "is not a time"),
        ("measure --platform snp --firmware junk", "name an OVMF image"),
        ("measure --platform tdx --firmware junk", "name an OVMF image"),
        ("measure --firmware junk", "--platform"),
        ("measure --platform snp --firmware junk --vcpu-type Xeon", "is not a vCPU type"),
        ("measure --guests .", "has no snp/, tdx/ or sim/"),
        ("collateral amd", "does not name collateral"),
        ("--home . grant app", "tcx enrol TOKEN"),
    ] {
        let (ok, out, errors) = tcx(dir.path(), line, &[]);
        assert!(!ok && out.is_empty() && errors.contains(words), "{line}: {errors}");
    }
}

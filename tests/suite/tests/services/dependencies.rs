//! What each part may link.

use std::{collections::BTreeSet, process::Command};

const PROGRAMS: [&str; 6] =
    ["tcx", "tcx-agent", "tcx-deploy", "tcx-host", "tcx-root-vm", "containerd-shim-tcx-v2"];
const NOT_IN_A_GUEST: [&str; 8] = [
    "tcx-image",
    "tcx-client",
    "tcx-sim",
    "tcx-collateral",
    "reqwest",
    "oci-client",
    "rusqlite",
    "libsqlite3-sys",
];

fn dependencies(package: &str) -> BTreeSet<String> {
    let arguments =
        ["tree", "--offline", "--locked", "--edges=normal", "--prefix=none", "--package", package];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout)
        .unwrap()
        .lines()
        .skip(1)
        .filter_map(|line| Some(line.split(' ').next()?.into()))
        .collect()
}

#[test]
fn a_guest_links_no_client_simulator_or_sql_and_no_program_links_another() {
    let mut seen = BTreeSet::new();
    for program in PROGRAMS {
        let all = dependencies(program);
        let is_guest = ["tcx-agent", "tcx-root-vm"].contains(&program);
        for forbidden in PROGRAMS.iter().chain(NOT_IN_A_GUEST.iter().filter(|_| is_guest)) {
            assert!(!all.contains(*forbidden), "{program} links {forbidden}");
        }
        seen.extend(all);
    }
    assert!(NOT_IN_A_GUEST.iter().all(|name| seen.contains(*name)), "a name on the list is out of date");
}

#[test]
fn the_pure_crates_are_not_async() {
    assert!(dependencies("tcx-transport").contains("tokio"));
    for pure in ["tcx-evidence", "tcx-keys", "tcx-pki", "tcx-layer", "tcx-policy"] {
        assert!(!dependencies(pure).contains("tokio"), "{pure}");
    }
}

//! Detection and `tcx doctor`, on made-up machines.
#![cfg(test)]

use std::fs;

use tcx_evidence::Platform;
use tcx_hardware::{Machine, QuoteService, State, Tools};

const SNP: [(&str, &str); 4] = [
    (
        "proc/cpuinfo",
        "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 17\nmodel name\t: EPYC\nflags\t\t: svm sev sev_snp\n",
    ),
    ("sys/module/kvm_amd/parameters/sev_snp", "Y\n"),
    ("dev/kvm", ""),
    ("dev/sev", ""),
];

const TDX: [(&str, &str); 3] = [
    (
        "proc/cpuinfo",
        "vendor_id\t: GenuineIntel\ncpu family\t: 6\nmodel\t\t: 207\nflags\t\t: vmx tdx_host_platform\n",
    ),
    ("sys/module/kvm_intel/parameters/tdx", "Y\n"),
    ("dev/kvm", ""),
];

fn machine(files: &[(&str, &str)]) -> (tempfile::TempDir, Machine) {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let machine = Machine::at(root.path());
    (root, machine)
}

#[test]
fn a_platform_is_chosen_only_when_all_of_it_is_there() {
    for (files, platform) in [(&SNP[..], Platform::Snp), (&TDX[..], Platform::Tdx)] {
        assert_eq!(machine(files).1.platform(), Ok(platform));
        for absent in 0..files.len() {
            assert!(
                machine(&[&files[..absent], &files[absent + 1..]].concat()).1.platform().is_err(),
                "{:?}",
                files[absent]
            );
        }
    }
}

#[test]
fn each_lack_has_its_own_cure() {
    for (files, from, to, cure) in [
        (&SNP[..], "family\t: 25", "family\t: 23", "3rd to 5th generation"),
        (&SNP[..], "svm sev sev_snp", "svm_lock sev sev_snp", "in the BIOS"),
        (&SNP[..], "svm sev sev_snp", "hypervisor", "bare-metal"),
        (&SNP[..], "Y\n", "N\n", "kvm_amd.sev_snp=1"),
        (&TDX[..], " tdx_host_platform", "", "SEAM loader"),
        (&TDX[..], "Y\n", "N\n", "kvm_intel.tdx=1"),
    ] {
        let texts: Vec<_> = files.iter().map(|(_, text)| text.replace(from, to)).collect();
        let changed: Vec<_> = files.iter().zip(&texts).map(|((path, _), text)| (*path, &**text)).collect();
        let message = machine(&changed).1.platform().unwrap_err().message;
        assert!(message.contains(cure), "{message}");
    }
}

#[test]
fn the_software_is_examined_too() {
    let lacks = |more: &[(&str, &str)]| {
        let (root, machine) = machine(&[&TDX[..], more].concat());
        let tools = Tools {
            qemu: root.path().join("absent"),
            vsock_backend: root.path().join("absent"),
            guests: root.path().into(),
            quote_service: QuoteService::default(),
        };
        let findings = machine.examine(&tools).1;
        assert!(findings.iter().all(|finding| finding.cure.is_empty() == (finding.state == State::Ok)));
        findings
            .iter()
            .filter(|finding| finding.state == State::Missing)
            .map(|finding| finding.name)
            .collect::<Vec<_>>()
    };
    assert_eq!(lacks(&[]), ["qemu", "vsock", "network", "quotes", "guests"]);
    let present = [
        "dev/vhost-vsock",
        "dev/net/tun",
        "var/run/tdx-qgs/qgs.socket",
        "tdx/agent/firmware.fd",
        "tdx/root-vm/firmware.fd",
    ];
    assert_eq!(lacks(&present.map(|path| (path, ""))), ["qemu"]);
}

#[test]
fn the_number_of_encrypted_guests_is_the_platforms_own() {
    let (_root, told) = machine(&[("sys/fs/cgroup/misc.capacity", "sev 410\nsev_es 99\ntdx 63\n")]);
    assert_eq!(Platform::ALL.map(|platform| told.guest_capacity(platform)), [Some(99), Some(63), None]);
    assert_eq!(machine(&SNP).1.guest_capacity(Platform::Snp), None);
}

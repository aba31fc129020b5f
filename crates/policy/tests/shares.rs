//! The host's files in a container, and the kernel's settings.
#![cfg(test)]

use proptest::{prelude::*, test_runner::RngSeed};
use tcx_layer::ImageConfig;
use tcx_pki::{Digest, Result};
use tcx_policy::*;

fn grant(shares: &[&str]) -> ContainerGrant {
    let shares = shares.iter().map(|text| Share::parse(text).unwrap()).collect();
    ContainerGrant { shares, args: vec!["a".into()], ..ContainerGrant::new(Digest([0; 32])) }
}

/// With every share asked for, and writable.
fn plan(grant: &ContainerGrant, volume: &str) -> Result<Plan> {
    let shares = grant.shares.keys().map(|path| (path.clone(), true)).collect();
    let config = ImageConfig { volumes: vec![volume.into()], ..Default::default() };
    Plan::new(&config, grant, &ContainerRequest { shares, ..Default::default() })
}

fn is_valid(container: ContainerGrant) -> bool {
    let (domain, owner) = (Digest([0; 32]), "alice".parse().unwrap());
    let terms = Terms {
        domain,
        owner,
        containers: vec![container],
        logs: Logs::Host,
        hosts: None,
        max_binds: None,
        network: Default::default(),
        pod: None,
    };
    Grant::new(&terms, None).is_ok()
}

#[test]
fn a_share_is_read_only_and_inert_unless_the_grant_says_otherwise() {
    let plan = plan(&grant(&["/a", "/b/:rw,trusted"]), "/v").unwrap();
    let sources = ["0".into(), "1".into()];
    let layout = Layout {
        root: "",
        cgroup: "",
        sandbox_files: "",
        volumes: &[],
        shares: &sources,
        init: "",
        pods: &Default::default(),
        pids: None,
    };
    let spec = plan.spec(&User::resolve("", "", "").unwrap(), &layout);
    let options = |path: &str| {
        let mount = spec["mounts"].as_array().unwrap().iter().find(|mount| mount["destination"] == path);
        mount.unwrap()["options"].to_string().replace('"', "")
    };
    assert_eq!(options("/a"), "[bind,rprivate,nodev,ro,nosuid,noexec]");
    assert_eq!(options("/b"), "[bind,rprivate,nodev,rw]");
}

#[test]
fn no_mount_lies_below_a_share_that_is_not_trusted() {
    let with_init = ContainerGrant { init: true, ..grant(&["/sbin"]) };
    for (grant, volume) in [
        (grant(&["/a", "/a/b"]), "/v"),
        (grant(&["/a"]), "/a/v"),
        (grant(&["/etc"]), "/v"),
        (with_init, "/v"),
    ] {
        assert!(plan(&grant, volume).is_err_and(|refusal| refusal.message.contains("lies below")));
    }
    assert!(plan(&grant(&["/a", "/ab", "/b:trusted", "/b/c"]), "/a").is_ok());
}

#[test]
fn no_link_of_the_image_leads_a_mount_through_the_hosts_files() {
    let links = [("/var/run", "../run"), ("/in", "/s/out"), ("/s/out", "/free"), ("/loop", "loop")];
    let link_at = |path: &std::path::Path| {
        Ok(links.iter().find(|(link, _)| path == *link).map(|(_, target)| target.into()))
    };
    let judge =
        |share, volume| plan(&grant(&[share]), volume).unwrap().require_no_link_through_hosts(link_at);
    for (share, volume) in
        [("/run", "/var/run/v"), ("/var/run/s", "/run/s/v"), ("/run/s", "/var/run/s"), ("/s", "/in")]
    {
        assert!(
            judge(share, volume).unwrap_err().message.contains("leads another mount"),
            "{share} {volume}"
        );
    }
    for (share, volume) in [("/run:trusted", "/var/run/v"), ("/run/s", "/var/run/v"), ("/var/run/s", "/run")]
    {
        judge(share, volume).unwrap();
    }
    assert!(judge("/s", "/loop").unwrap_err().message.contains("a loop"));

    let mut copied = plan(&grant(&[]), "/var/run/v").unwrap();
    for any in [false, true] {
        copied.copies.insert("/run".into(), pod::Copied { any, ..Default::default() });
        assert_eq!(copied.require_no_link_through_hosts(link_at).is_err(), any);
    }
}

#[test]
fn a_container_sets_only_the_settings_of_its_own_namespaces() {
    let may_set =
        |name: &str| is_valid(ContainerGrant { sysctls: [(name.into(), "1".into())].into(), ..grant(&[]) });
    assert!(["net.ipv4.conf.eth0.rp_filter", "kernel.sem", "fs.mqueue.msg_max"].into_iter().all(may_set));
    assert!(
        !["kernel.core_pattern", "kernel.semi", "vm.swappiness", "net./../kernel/panic", "net"]
            .into_iter()
            .any(may_set)
    );
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(500) })]

    #[test]
    fn a_share_that_parses_is_at_a_plain_path(text in "(/|\\.|a|proc|é){0,6}(:(ro|rw|trusted|,|/){0,3})?") {
        let path = text.split(':').next().unwrap();
        let is_plain = is_valid(ContainerGrant { shares: [(path.trim_end_matches('/').into(), Share::default())].into(), ..grant(&[]) });
        if let Ok((path, share)) = Share::parse(&text) {
            prop_assert!(is_plain && path.starts_with('/') && path != "/proc" && path.split('/').all(|part| part != ".."));
            prop_assert!((!share.writable || text.contains("rw")) && share.trusted == text.contains("trusted"));
        }
    }
}

//! Which of an owner's volumes a grant reaches.
#![cfg(test)]

use proptest::{prelude::*, test_runner::RngSeed};
use tcx_pki::Digest;
use tcx_policy::{
    ContainerGrant, Grant, Logs, Terms,
    volumes::{Mount, Mounts},
};

fn terms(persistent: Mounts) -> Terms {
    Terms {
        domain: Digest([0; 32]),
        owner: "alice".parse().unwrap(),
        containers: vec![ContainerGrant { persistent, ..ContainerGrant::new(Digest([0; 32])) }],
        logs: Logs::Host,
        hosts: None,
        max_binds: None,
        network: Default::default(),
        pod: None,
    }
}

fn mounts(rules: &str) -> tcx_pki::Result<Mounts> {
    let mut mounts = Mounts::new();
    rules.split(' ').try_for_each(|rule| Mount::add(&mut mounts, rule)).map(|()| mounts)
}

#[test]
fn the_mounts_of_one_volume_agree_on_rollback() {
    let grant = |rules| Grant::new(&terms(mounts(rules).unwrap()), None).is_ok();
    assert!(grant("a:/a a:/b:ro b:/c:accept-rollback") && !grant("a:/a a:/b:accept-rollback"));
    let many: Vec<_> = (0..17).map(|number| format!("v{number}:/{number}")).collect();
    assert!(Grant::new(&terms(mounts(&many.join(" ")).unwrap()), None).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_grant_reaches_its_own_volume_or_its_replicas_and_no_other(name in "db(-|-0|-1|2|\\.|_|x){0,3}", per_replica: bool) {
        let terms = terms([("/a".into(), Mount { per_replica, ..Mount::new("db".parse().unwrap()) })].into());
        let is_own = if per_replica { (0..2000).any(|replica| name == format!("db-{replica}")) } else { name == "db" };
        prop_assert_eq!(terms.mount_of(&name.parse().unwrap()).is_some(), is_own);
    }

    #[test]
    fn what_is_parsed_is_a_plain_place(rule in "[ab]{0,2}:(/|\\.\\.|a|proc){0,4}(:(ro|rw|x|,){0,3})?") {
        for path in mounts(&rule).unwrap_or_default().into_keys() {
            prop_assert!(path.starts_with('/') && path != "/proc" && path.split('/').skip(1).all(|part| !["", ".."].contains(&part)));
        }
    }
}

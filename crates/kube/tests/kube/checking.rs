//! `tcx grant check`.

use proptest::prelude::*;
use tcx_kube::Input;

use crate::support::{Granted, SHOP, granted, pod, seeded};

/// Each is one change to the granted shop, and what is said of it.
const CHANGES: [(&str, &str, &str); 11] = [
    ("runtimeClassName: tcx", "runtimeClassName: runc", "runtimeClassName is not tcx"),
    ("proxy@sha256:0123", "proxy@sha256:4567", "proxy has another image"),
    ("[--mode,", "[--debug, --mode,", "shop differs from the grant in its args"),
    ("command: [prepare]", "command: [other]", "prepare differs from the grant in its command"),
    ("MODE: prod", "MODE: test", "MODE has another value"),
    (
        "- name: IP\n",
        "- {name: LD_PRELOAD, value: a}\n        - name: IP\n",
        "LD_PRELOAD is not in the grant",
    ),
    ("listen 8080", "listen 80", "/etc/shop/app.conf has other contents"),
    ("command: [check]", "command: [sh]", "runs [\"sh\"]"),
    ("runAsNonRoot: true", "runAsNonRoot: true\n          capabilities: {add: [NET_ADMIN]}", "capabilities"),
    (
        "      volumes:\n",
        "      - {name: mesh, image: mesh}\n      volumes:\n",
        "mesh is not in the grant; if a webhook",
    ),
    ("    spec:\n", "    spec:\n      hostNetwork: true\n", "hostNetwork"),
];

/// The differences, and what was not compared.
fn check(granted: &Granted, yaml: &str) -> [Vec<String>; 2] {
    let terms = granted.terms[0].clone();
    let digests = terms.containers.iter().map(|one| (one.image, ["sha256:0123".into()].into())).collect();
    let input = Input::parse(&[("a.yaml".into(), yaml.into())]).unwrap();
    let (count, notes) = input.check(&[tcx_kube::Granted { id: granted.id(), terms, digests }]);
    assert_eq!(count, 1);
    [true, false]
        .map(|kind| notes.iter().filter(|note| note.is_refusal == kind).map(ToString::to_string).collect())
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn every_change_is_listed_whatever_else_has_changed(chosen in proptest::bits::u16::between(0, CHANGES.len())) {
        let shop = granted(SHOP, "");
        let is_chosen = |index: usize| chosen >> index & 1 == 1;
        let mut yaml = shop.output.clone();
        for (_, (old, new, _)) in CHANGES.iter().enumerate().filter(|(index, _)| is_chosen(*index)) {
            prop_assert!(yaml.contains(old), "{old} in {yaml}");
            yaml = yaml.replacen(old, new, 1);
        }
        let [found, _] = check(&shop, &yaml);
        for (index, (.., words)) in CHANGES.iter().enumerate() {
            prop_assert_eq!(found.iter().any(|one| one.contains(words)), is_chosen(index), "{} in {:#?}", words, found);
        }
    }
}

#[test]
fn what_was_granted_has_no_difference_and_what_is_absent_is_not_passed_in_silence() {
    let shop = granted(SHOP, "");
    assert_eq!(check(&shop, &shop.output), [[""; 0]; 2]);
    let [differences, unknown] = check(&shop, shop.output.split_once("---\n").unwrap().1);
    assert_eq!(differences, [""; 0]);
    assert!(unknown.iter().any(|one| one.contains("app.conf was not compared")), "{unknown:?}");
}

#[test]
fn the_grant_and_the_annotations_must_be_the_expected_ones() {
    let yaml = pod("", "").replace("{name: p}", "{name: p, annotations: {io.tcx.deny-owner: all}}");
    let own = granted(yaml, "");
    for (old, new, words) in [
        (own.id().to_string(), "0".repeat(63) + "a", "is no pod's grant among the expected"),
        ("io.tcx.grant".into(), "grant".into(), "has no annotation io.tcx.grant"),
        ("deny-owner: all".into(), "deny-owner: cp".into(), "io.tcx.deny-owner is not as granted"),
        (
            "io.tcx.deny-owner".into(),
            "io.tcx.domain: abcdefabcdef, io.tcx.deny-owner".into(),
            "not its grant's domain",
        ),
        ("@sha256:0123".into(), String::new(), "by no digest"),
        ("name: app".into(), "name: other".into(), "container app is missing"),
    ] {
        let [found, _] = check(&own, &own.output.replace(&old, &new));
        assert!(found.iter().any(|one| one.contains(words)), "{words} in {found:?}");
    }
}

#[test]
fn a_claim_of_another_name_is_not_passed_in_silence() {
    const MOUNT: &str = "volumeMounts: [{name: v, mountPath: /v}]";
    let set = granted(format!(
        "{{apiVersion: apps/v1, kind: StatefulSet, metadata: {{name: pg, namespace: shop}}, spec: {{
        volumeClaimTemplates: [{{metadata: {{name: v}}, spec: {{resources: {{requests: {{storage: 1Gi}}}}}}}}],
        template: {{spec: {{containers: [{{name: app, image: a, {MOUNT}}}]}}}}}}}}"), "");
    let replica = |claim: &str| {
        let own = granted(
            pod(&format!("volumes: [{{name: v, persistentVolumeClaim: {{claimName: {claim}}}}}]"), MOUNT),
            "",
        );
        own.output.replace(&own.id().to_string(), &set.id().to_string())
    };
    for (yaml, doubts) in [
        (set.output.clone(), 0),
        (set.output.replace("name: pg", "name: other"), 1),
        (replica("v-pg-12"), 0),
        (replica("v-other-0"), 1),
    ] {
        let [_, unknown] = check(&set, &yaml);
        assert_eq!(
            unknown.iter().filter(|one| one.contains("volume is shop.v-pg")).count(),
            doubts,
            "{yaml}"
        );
    }
}

#[test]
fn values_may_be_replaced_only_if_they_are_ids() {
    for (values, expected) in [
        ("", true),
        ("\u{feff}# Ids\r\ntcx:\r\n  a: {domain: '', grant: b, images: {c: d}}\r\n", true),
        ("replicas: 2", false),
        ("tcx: {enabled: true}", false),
        ("tcx: {a: {grant: b, replicas: 2}}", false),
        ("tcxc.secret", false),
    ] {
        assert_eq!(
            Input::parse(&[("a".into(), values.into())]).unwrap().has_only_ids(),
            expected,
            "{values}"
        );
    }
}

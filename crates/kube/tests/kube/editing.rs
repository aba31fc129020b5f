//! The YAML that comes out.

use proptest::prelude::*;
use serde_json::json;

use crate::support::*;

#[test]
fn only_the_class_the_annotation_the_images_and_a_needed_user_change() {
    let shop = granted(SHOP, "");
    let id = shop.id().to_string();
    let expected = SHOP
        .replace("shop:1", "shop:1@sha256:0123")
        .replace("\"proxy\"", "\"proxy@sha256:0123\"")
        .replace("      labels:", "      annotations:\n        io.tcx.grant: ID\n      labels:")
        .replace("    spec:\n", "    spec:\n      runtimeClassName: tcx\n")
        .replace("runAsNonRoot: true\n", "runAsNonRoot: true\n          runAsUser: 1000\n");
    assert_eq!(shop.output.replace(&format!("{id:?}"), "ID").replace(&id, "ID"), expected);
}

#[test]
fn every_kind_of_workload_is_edited_at_its_template_and_json_stays_json() {
    let template = json!({"spec": {"containers": [{"name": "app", "image": "app"}]}});
    let object = |version, kind, spec| json!({"apiVersion": version, "kind": kind, "metadata": {"name": "w"}, "spec": spec});
    let mut items = vec![
        (object("v1", "Pod", template["spec"].clone()), ""),
        (
            object("batch/v1", "CronJob", json!({"jobTemplate": {"spec": {"template": template}}})),
            "/spec/jobTemplate/spec/template",
        ),
    ];
    let apps = ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"].map(|kind| ("apps/v1", kind));
    for (version, kind) in apps.into_iter().chain([("batch/v1", "Job"), ("v1", "ReplicationController")]) {
        items.push((object(version, kind, json!({"template": template})), "/spec/template"));
    }
    let foreign = object("batch.example/v1", "Job", json!({"template": template}));
    let all: Vec<_> = items.iter().map(|(object, _)| object).chain([&foreign]).collect();
    let granted = granted(format!("{:#}", json!({"apiVersion": "v1", "kind": "List", "items": all})), "");

    let output: serde_json::Value = serde_json::from_str(&granted.output).unwrap();
    assert_eq!(granted.terms.len(), items.len());
    for (index, (_, pointer)) in items.iter().enumerate() {
        let template = output["items"][index].pointer(pointer).unwrap();
        assert_eq!(template["metadata"]["annotations"], json!({"io.tcx.grant": granted.id()}));
        assert_eq!(
            template["spec"],
            json!({"runtimeClassName": "tcx", "containers": [{"name": "app", "image": "app@sha256:0123"}]})
        );
    }
    assert_eq!(output["items"][items.len()], foreign);
    assert!(matches!(&granted.warnings[..], [only] if only.contains("job/w has containers")));
}

#[test]
fn empty_stale_and_missing_fields_are_filled_in_place() {
    for metadata in [
        "metadata:\n  annotations:\n  name: p # kept",
        "metadata:\n  annotations: # kept\n",
        "metadata: {annotations: {}} # kept",
        "metadata: {annotations: null} # kept",
        "metadata:\n  annotations:\n    note: |\n      # kept\n    other: >\n      x",
        "metadata:\n  annotations:\n    io.tcx.grant: 'stale' # kept",
        "metadata: !!map\n  \"name\": p # kept",
        "# kept",
    ] {
        let granted = granted(pod("runtimeClassName:", "").replace("metadata: {name: p}", metadata), "");
        let output = &granted.output;
        assert!(output.contains("# kept") && output.contains("runtimeClassName: tcx\n"), "{output}");
        assert!(output.contains(&granted.id().to_string()) && !output.contains("stale"), "{output}");
    }
}

#[test]
fn a_change_does_not_leak_through_an_alias() {
    let yaml =
        pod("", "env: [{name: IMAGE, value: *image}] # lost").replace("image: app", "image: &image app");
    let granted = granted(format!("{yaml}---\n# kept\n{}", pod("", "")), "");
    assert!(
        granted.output.contains("value: app\n") && granted.output.contains("# kept"),
        "{}",
        granted.output
    );
    assert!(
        matches!(&granted.warnings[..], [only] if only.starts_with("a.yaml:1: warning: this document cannot"))
    );
}

#[test]
fn a_variable_can_hold_the_grants_own_id() {
    let variable =
        "env: [{name: ID, valueFrom: {fieldRef: {fieldPath: \"metadata.annotations['io.tcx.grant']\"}}}]";
    let value = granted(pod("", variable), "").member().variables[0].value.clone();
    assert_eq!(value, tcx_policy::pod::Value::Host(tcx_policy::pod::Shape::Name));
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_document_that_is_written_afresh_keeps_its_text(text in "(\\PC|[\n\t\r\\x01\\x1b:#\"\\\\ ]){0,12}|yes|null|0644|1e3|a:") {
        let fields = format!("args: [*image, {}]", json!(text));
        let granted = granted(pod("", &fields).replace("image: app", "image: &image app"), "");
        prop_assert_eq!(&granted.container().args, &["app", &text]);
        prop_assert!(!granted.output.contains("&image"));
    }
}

//! `--import-secrets`, and what the guest makes of the pods that it leaves.

use tcx_layer::ImageConfig;
use tcx_pki::Digest;
use tcx_policy::{
    Action, Caller, ContainerRequest, Plan, capabilities, decide, pod::MemberRequest, secrets::Values,
};

use crate::support::{data, grant_importing, pinned, pod};

fn yaml() -> String {
    pod(
        "volumes: [{name: s, secret: {secretName: db, defaultMode: 256}}]",
        "args: ['--url=$(URL)']
envFrom: [{prefix: DB_, secretRef: {name: db, optional: false}}]
env:
- name: PASSWORD
  valueFrom:
    secretKeyRef:
      name: db
      key: password
- {name: URL, value: 'db://$(PASSWORD)'}
volumeMounts: [{name: s, mountPath: /s}]",
    ) + &data("Secret", "db", "stringData: {password: hunter2}")
        + &data("Secret", "pull", "stringData: {a: b}")
}

#[test]
fn a_secret_leaves_the_yaml_and_the_grant_and_is_found_again() {
    let granted = grant_importing(&[yaml().as_bytes()], "", Some(&[])).unwrap();
    assert_eq!(granted.imported, [("db/password".into(), "hunter2".into())]);
    let terms = serde_json::to_string(&granted.terms).unwrap();
    for text in [&granted.output, &terms] {
        assert!(!text.contains("hunter2") && !text.contains(&Digest::of(b"hunter2").to_string()), "{text}");
    }
    assert_eq!(granted.output.replace('"', "").matches("optional: true").count(), 3, "{}", granted.output);
    let warnings = granted.warnings.concat();
    assert!(
        warnings.contains("secret/pull stays") && warnings.contains("db has no `namespace`"),
        "{warnings}"
    );

    let again =
        grant_importing(&[granted.output.as_bytes()], "", Some(&["db/password", "db/other/key"])).unwrap();
    assert_eq!((&again.output, &again.terms), (&granted.output, &granted.terms));
    let refusals = grant_importing(&[granted.output.as_bytes()], "", Some(&[])).unwrap_err();
    assert!(refusals[0].contains("`tcx secret set db/KEY`"), "{refusals:?}");
    let listed = yaml()
        .replace(
            "{apiVersion: v1, kind: Secret, metadata: {name: db}",
            "{apiVersion: v1, kind: SecretList, items: [{metadata: {name: db}",
        )
        .replace("hunter2}}", "hunter2}}]}");
    assert!(grant_importing(&[listed.as_bytes()], "", Some(&[])).unwrap_err()[0].contains("out of its list"));
}

#[test]
fn the_guest_fills_in_what_the_kubelet_leaves_out_and_takes_none_of_it_from_the_host() {
    let granted = grant_importing(&[yaml().as_bytes()], "", Some(&[])).unwrap();
    let request = ContainerRequest {
        args: vec!["--url=db://$(PASSWORD)".into()],
        env: vec!["URL=db://$(PASSWORD)".into()],
        capabilities: capabilities::default_set(),
        member: Some(MemberRequest { copies: ["/s".into()].into(), ..MemberRequest::default() }),
        ..ContainerRequest::default()
    };
    let is_allowed = |action: Action<'_>| decide(Some(&granted.bound()), &Caller::Host, action).is_ok();
    let create = |request| {
        is_allowed(Action::Create { container: "app", image: pinned("app").id, request, brings_key: false })
    };
    let chosen =
        ContainerRequest { env: [&request.env[..], &["PASSWORD=own".into()]].concat(), ..request.clone() };
    let unmounted = ContainerRequest { member: Some(MemberRequest::default()), ..request.clone() };
    assert_eq!([&request, &chosen, &unmounted].map(create), [true, false, false]);
    assert!(!is_allowed(Action::Fill {
        container: "app",
        path: "/s",
        files: &[("password", Digest([0; 32]))].into()
    }));

    let values = Values([("db/password".parse().unwrap(), b"a$(URL)".to_vec().into())].into());
    let plan = Plan::with_secrets(&ImageConfig::default(), granted.container(), &request, &values).unwrap();
    assert_eq!(plan.args, ["--url=db://a$(URL)"]);
    assert_eq!(plan.env[1..], ["DB_password=a$(URL)", "PASSWORD=a$(URL)", "URL=db://a$(URL)"]);
    assert_eq!(plan.copies["/s"].secrets["password"].mode, 0o400);
}

#[test]
fn what_an_import_would_lose_or_break_is_named() {
    let notes = |yaml: &str, allowed, stored: &[&str]| {
        grant_importing(&[yaml.as_bytes()], allowed, Some(stored))
            .map_or_else(|refusals| refusals, |granted| granted.warnings)
            .concat()
    };
    let output = grant_importing(&[yaml().as_bytes()], "", Some(&[])).unwrap().output;
    assert!(notes(&output, "", &["db/other"]).contains("no key \"password\", so the container goes without"));
    assert!(notes(&yaml(), "", &["db/old"]).contains("`tcx secret rm db/old`"));
    let ingress = yaml() + &data("Ingress", "web", "spec: {tls: [{secretName: db}]}");
    assert!(notes(&ingress, "", &[]).contains("the cluster itself needs secret/db, for ingress/web"));

    let settings = data("ConfigMap", "c", "data: {PASSWORD: a, password: b}");
    let variable = yaml().replace("envFrom: [", "envFrom: [{configMapRef: {name: c}}, ") + &settings;
    assert!(notes(&variable, "configmap/c", &[]).contains("keep the host's value of PASSWORD"));
    let both = "projected: {sources: [{configMap: {name: c}}, {secret: {name: db}}]}";
    let file = yaml().replace("secret: {secretName: db, defaultMode: 256}", both) + &settings;
    assert!(notes(&file, "", &[]).contains("keep the earlier file"));
}

//! What each field becomes.

use serde_json::{Value, json, to_value};
use tcx_pki::Digest;
use tcx_policy::pod::{Restart, Stage};

use crate::support::*;

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

fn member(yaml: String, allowed: &str) -> Value {
    to_value(granted(yaml, allowed).member()).unwrap()
}

fn pin(contents: &[u8], mode: u32, group: u32) -> Value {
    json!({"digest": Digest::of(contents), "mode": mode, "group": group})
}

#[test]
fn by_default_the_host_gets_only_what_kubernetes_adds() {
    let plain = granted(pod("", "ports: [{containerPort: 80}]"), "");
    let expected = json!({
        "name": "app", "image": pinned("app").id, "capabilities": tcx_policy::capabilities::default_set(),
        "member": {
            "stage": "main", "restart": "always", "services": "all", "message": "/dev/termination-log",
            "copies": {TOKEN: {"hosts": ["ca.crt", "namespace", "token"]}},
        },
    });
    assert_eq!(to_value(plain.container()).unwrap(), expected);
    assert_eq!(to_value(&plain.terms[0].pod).unwrap(), json!({}));

    let spec = "automountServiceAccountToken: false\nenableServiceLinks: false\nshareProcessNamespace: true";
    let other =
        granted(pod(spec, "ports: [{containerPort: 80}, {containerPort: 81}]"), "port/80 message/app");
    let expected = json!({
        "stage": "main", "restart": "always", "services": "kubernetes", "message": "/dev/termination-log",
        "host_reads_message": true, "shares_pids": true,
    });
    assert_eq!(to_value(other.member()).unwrap(), expected);
    assert_eq!(to_value(&other.terms[0].pod).unwrap(), json!({"forwards": [80]}));
}

#[test]
fn init_containers_and_sidecars_come_first_and_restart_as_the_pod_does() {
    for (policy, init, main) in [
        ("Always", Restart::OnFailure, Restart::Always),
        ("OnFailure", Restart::OnFailure, Restart::OnFailure),
        ("Never", Restart::Never, Restart::Never),
    ] {
        let inits =
            "  initContainers: [{name: side, image: a, restartPolicy: Always}, {name: init, image: a}]";
        let granted = granted(pod(&format!("restartPolicy: {policy}"), "") + inits, "");
        let order = granted.terms[0].containers.iter().map(|container| {
            let member = container.member.as_ref().unwrap();
            (container.name.as_str(), member.stage, member.restart)
        });
        let expected = [
            ("side", Stage::Sidecar, Restart::Always),
            ("init", Stage::Init, init),
            ("app", Stage::Main, main),
        ];
        assert_eq!(order.collect::<Vec<_>>(), expected);
    }
}

#[test]
fn the_user_is_the_containers_or_the_pods_or_written_out_from_the_image() {
    for (image, pods, own, user) in [
        ("app", "runAsUser: 1, runAsGroup: 2", "runAsUser: 3", Some("3:2")),
        ("named", "runAsNonRoot: true", "runAsNonRoot: false", None),
        ("app", "runAsNonRoot: true", "", Some("1000")),
        ("app", "runAsGroup: 5", "", Some("1000:5")),
        ("grouped", "", "runAsNonRoot: true", Some("7:8")),
        ("bare", "", "runAsGroup: 5", Some("0:5")),
    ] {
        let yaml =
            pod(&format!("securityContext: {{{pods}}}"), &format!("args: [a]\nsecurityContext: {{{own}}}"));
        let granted = granted(yaml.replace("image: app", &format!("image: {image}")), "");
        assert_eq!(granted.container().user.as_deref(), user, "{pods}, {own}");
        assert_eq!(granted.output.contains("runAsUser"), user.is_some());
    }
}

#[test]
fn the_rest_of_the_security_context_is_held() {
    let spec = "securityContext: {fsGroup: 2, supplementalGroups: [3, 2], sysctls: [{name: net/core/somaxconn, value: '9'}]}";
    let own =
        "workingDir: /w\nsecurityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}";
    let all = to_value(granted(pod(spec, own), "").container()).unwrap();
    let found = ["groups", "sysctls", "working_dir", "no_new_privileges", "read_only"].map(|key| &all[key]);
    assert_eq!(json!(found), json!([[2, 3], {"net.core.somaxconn": "9"}, "/w", true, true]));

    let capabilities = |lists| {
        granted(pod("", &format!("securityContext: {{capabilities: {{{lists}}}}}")), "")
            .container()
            .capabilities
            .clone()
    };
    assert_eq!(capabilities("add: [kill, CHOWN], drop: [all, CHOWN]"), ["CAP_KILL".to_owned()].into());
    assert!(capabilities("add: [ALL], drop: [ALL]").is_empty());
    assert!(capabilities("add: [ALL], drop: [KILL]").contains("CAP_SYS_TIME"));
}

#[test]
fn probes_are_expanded_from_literals_alone_and_hooks_not_at_all() {
    let own = "env: [{name: A, value: $(B)}, {name: B, valueFrom: {fieldRef: {fieldPath: status.podIP}}}]
livenessProbe: {exec: {command: [p, $(A), $(B), $(C), $$]}}
readinessProbe: {httpGet: {port: 80}}
lifecycle: {preStop: {exec: {command: [h, $(A), $$]}}, stopSignal: SIGHUP}";
    let all = to_value(granted(pod("", own), "").container()).unwrap();
    assert_eq!(all["exec"], json!([["h", "$(A)", "$$"], ["p", "$(B)", "", "$(C)", "$"]]));
    assert_eq!(all["signals"], json!([1]));
}

#[test]
fn variables_are_fixed_where_the_input_says_what_they_are() {
    let own = "envFrom:
- {prefix: S_, secretRef: {name: s}}
- {configMapRef: {name: live}}
- {prefix: X_, configMapRef: {name: unseen}}
env:
- {name: APP, valueFrom: {fieldRef: {fieldPath: \"metadata.labels['app']\"}}}
- {name: HASH, valueFrom: {fieldRef: {fieldPath: \"metadata.labels['hash']\"}}}
- {name: CPUS, valueFrom: {resourceFieldRef: {resource: limits.cpu}}}
- {name: ABSENT, valueFrom: {secretKeyRef: {name: s, key: absent, optional: true}}}
- {name: EMPTY}";
    let yaml = pod("", own).replace("{name: p}", "{name: p, labels: {app: shop}}")
        + &data("Secret", "s", "data: {a: JChYKQ==, b: eA==}, stringData: {b: over}")
        + &data("ConfigMap", "live", "data: {L: x}, binaryData: {bytes: eA==}");
    let member = member(yaml, "configmap/live configmap/unseen");
    let variables: Vec<_> =
        member["variables"].as_array().unwrap().iter().map(|one| [&one["name"], &one["value"]]).collect();
    let expected = json!([
        ["S_a", {"fixed": "$(X)"}], ["S_b", {"fixed": "over"}], ["L", {"host": "any"}], ["APP", {"fixed": "shop"}],
        ["HASH", {"host": "label"}], ["CPUS", {"host": "number"}], ["EMPTY", {"fixed": ""}],
    ]);
    assert_eq!((json!(variables), &member["host_prefixes"]), (expected, &json!(["X_"])));
}

#[test]
fn controllers_add_an_index_and_claims() {
    let workload = |kind: &str, spec: &str, own: &str| {
        format!(
            "{{{kind}, spec: {{{spec}, template: {{spec: {{containers: [{{name: a, image: a, {own}}}]}}}}}}}}"
        )
    };
    let job = workload("apiVersion: batch/v1, kind: Job", "completionMode: Indexed", "env: []");
    assert_eq!(
        member(job, "")["variables"],
        json!([{"name": "JOB_COMPLETION_INDEX", "value": {"host": "number"}}])
    );

    let mounts =
        "volumeMounts: [{name: d, mountPath: /a, subPath: x}, {name: d, mountPath: /b, readOnly: true}]";
    let set = workload(
        "apiVersion: apps/v1, kind: StatefulSet",
        "volumeClaimTemplates: [{metadata: {name: d}}]",
        mounts,
    );
    assert!(
        refused(set.replacen("spec:", "metadata: {name: s}, spec:", 1), "")[0].contains("--allow volume/d")
    );
    let expected =
        json!({"/a": {"writable": true, "trusted": false}, "/b": {"writable": false, "trusted": false}});
    assert_eq!(to_value(&granted(set, "volume/d").container().shares).unwrap(), expected);
}

#[test]
fn an_empty_dir_is_scratch() {
    for (size, bytes) in
        [("64Mi", 64 << 20), ("1.5G", 1_500_000_000), ("1e3", 1000), ("1500m", 2), ("4096", 4096), ("~", 0)]
    {
        let spec = format!(
            "securityContext: {{fsGroup: 9}}\nvolumes: [{{name: m, emptyDir: {{medium: Memory, sizeLimit: {size}}}}}, {{name: d}}]"
        );
        let own = "volumeMounts: [{name: m, mountPath: /m/, subPath: $(A)}, {name: d, mountPath: d, subPathExpr: $(A), readOnly: true}]";
        let expected = json!({
            "/m": {"volume": "m", "sub_path": "$$(A)", "memory": bytes, "group": 9},
            "/d": {"volume": "d", "sub_path": "$(A)", "read_only": true, "group": 9},
        });
        assert_eq!(member(pod(&spec, own), "subpath/d")["scratch"], expected);
    }
}

#[test]
fn copied_files_are_pinned_or_the_hosts_one_by_one() {
    let spec = "volumes:
- {name: whole, configMap: {name: c}}
- {name: live, secret: {secretName: s}}
- name: mixed
  projected:
    defaultMode: 0400
    sources:
    - configMap: {name: c, optional: true, items: [{key: a, path: d/a, mode: 0700}, {key: b, path: db}, {key: z, path: z}]}
    - secret: {name: s, items: [{key: k, path: d/k}]}
    - configMap: {name: kube-root-ca.crt}
    - serviceAccountToken: {path: token}";
    let own = format!(
        "env: [{{name: FILE, value: a}}]
volumeMounts:
- {{name: whole, mountPath: /whole}}
- {{name: whole, mountPath: /file, subPathExpr: $(FILE)}}
- {{name: live, mountPath: /live}}
- {{name: live, mountPath: /key, subPath: k}}
- {{name: mixed, mountPath: /part, subPath: d/}}
- {{name: mixed, mountPath: {TOKEN}}}"
    );
    let c = data("ConfigMap", "c", "data: {a: A}, binaryData: {b: /w==}");
    let expected = json!({
        "/whole": {"pinned": {"a": pin(b"A", 0o644, 0), "b": pin(b"\xff", 0o644, 0)}},
        "/file": {"pinned": {"": pin(b"A", 0o644, 0)}},
        "/live": {"any": true},
        "/key": {"hosts": [""]},
        "/part": {"pinned": {"a": pin(b"A", 0o700, 0)}, "hosts": ["k"]},
        TOKEN: {"pinned": {"d/a": pin(b"A", 0o700, 0), "db": pin(b"\xff", 0o400, 0)}, "hosts": ["ca.crt", "d/k", "token"]},
    });
    assert_eq!(member(pod(spec, &own) + &c, "secret/s")["copies"], expected);

    let grouped = member(pod(&format!("securityContext: {{fsGroup: 9}}\n{spec}"), &own) + &c, "secret/s");
    assert_eq!(grouped["copies"]["/part"]["pinned"]["a"], pin(b"A", 0o740, 9));
    assert_eq!(
        member(pod(spec, &own) + &c, "secret/s configmap/c")["copies"]["/whole"],
        json!({"any": true})
    );
}

#[test]
fn a_downward_file_is_pinned_if_the_template_says_what_it_holds() {
    let spec = "volumes:
- name: about
  downwardAPI:
    items:
    - {path: conf, mode: 0400, fieldRef: {fieldPath: \"metadata.annotations['conf']\"}}
    - {path: name, fieldRef: {fieldPath: metadata.name}}
    - {path: cpus, resourceFieldRef: {containerName: app, resource: limits.cpu}}";
    let yaml = pod(spec, "volumeMounts: [{name: about, mountPath: /about}]")
        .replace("{name: p}", "{name: p, annotations: {conf: safe}}");
    let expected = json!({"pinned": {"conf": pin(b"safe", 0o400, 0)}, "hosts": ["cpus", "name"]});
    assert_eq!(member(yaml.clone(), "")["copies"]["/about"], expected);
    for allow in ["volume/about", "annotation/conf"] {
        assert_eq!(
            member(yaml.clone(), allow)["copies"]["/about"],
            json!({"hosts": ["conf", "cpus", "name"]})
        );
    }
}

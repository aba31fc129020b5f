//! What is refused, what can be allowed by name, and what gets a warning.

use crate::support::*;

const MOUNT: &str = "volumeMounts: [{name: v, mountPath: /v}]";

fn volume(source: &str) -> String {
    format!("volumes: [{{name: v, {source}}}]")
}

fn downward(field: &str) -> String {
    volume(&format!("downwardAPI: {{items: [{{path: p, fieldRef: {{fieldPath: {field:?}}}}}]}}"))
}

#[track_caller]
fn assert_one(notes: &[String], line: usize, part: &str) {
    let is_it = |note: &String| note.starts_with(&format!("a.yaml:{line}: ")) && note.contains(part);
    assert!(matches!(notes, [only] if is_it(only)), "expected {part:?} on line {line}, and found {notes:?}");
}

#[test]
fn what_hands_the_host_control_or_data_needs_its_name() {
    let from = |source: &str| format!("env: [{{name: A, valueFrom: {{{source}}}}}]");
    for (spec, container, line, allow) in [
        (volume("hostPath: {path: /}"), MOUNT.into(), 5, "volume/v"),
        (volume("csi: {driver: d}"), MOUNT.into(), 5, "volume/v"),
        (volume("projected: {sources: [{clusterTrustBundle: {path: ca}}]}"), MOUNT.into(), 5, "volume/v"),
        (volume("configMap: {name: c, optional: true}"), MOUNT.into(), 5, "configmap/c"),
        (volume("configMap: {name: kube-root-ca.crt}"), MOUNT.into(), 5, "configmap/kube-root-ca.crt"),
        (volume("secret: {secretName: s}"), MOUNT.into(), 5, "secret/s"),
        (volume("projected: {sources: [{secret: {name: s}}]}"), MOUNT.into(), 5, "secret/s"),
        (String::new(), "envFrom: [{secretRef: {name: s}}]".into(), 9, "secret/s"),
        (String::new(), from("configMapKeyRef: {name: c, key: k}"), 9, "configmap/c"),
        (String::new(), from("fieldRef: {fieldPath: \"metadata.annotations['a/b']\"}"), 9, "annotation/a/b"),
        (downward("metadata.annotations"), MOUNT.into(), 5, "volume/v"),
        (downward("metadata.labels"), MOUNT.into(), 5, "volume/v"),
        (downward("metadata.annotations['a']"), MOUNT.into(), 5, "annotation/a"),
        (
            volume("emptyDir: {}"),
            MOUNT.replace("/v", "/v, subPathExpr: $(A)")
                + "\n"
                + &from("fieldRef: {fieldPath: metadata.name}"),
            9,
            "subpath/v",
        ),
        (String::new(), "stdin: true".into(), 9, "stdin/app"),
        (String::new(), "tty: true".into(), 9, "stdin/app"),
    ] {
        let yaml = pod(&spec, &container);
        assert_one(&refused(&yaml, ""), line, &format!("`--allow {allow}`"));
        assert_eq!(refused(&yaml, &format!("{allow}x")).len(), 2);
        granted(&yaml, allow);
    }
}

#[test]
fn a_pods_mistakes_are_refused_outright() {
    for (spec, part) in [
        ("hostNetwork: true", "remove `hostNetwork`"),
        ("hostPID: true", "remove `hostPID`"),
        ("hostIPC: true", "remove `hostIPC`"),
        ("hostUsers: false", "remove `hostUsers`"),
        ("os: {name: windows}", "only Linux"),
        ("resourceClaims: [{name: gpu}]", "devices"),
        ("ephemeralContainers: [{name: debug}]", "no further container"),
        ("restartPolicy: Sometimes", "Always, OnFailure or Never"),
        ("hostNetwerk: true", "does not know the field `hostNetwerk`"),
        ("enableServiceLinks: 'false'", "true or false"),
        ("securityContext: {seccompProfile: {type: Localhost}}", "seccomp profiles"),
        ("securityContext: {fsGroup: -1}", "whole number"),
        ("securityContext: {sysctls: [{name: vm.swappiness, value: '1'}]}", "cannot set \"vm.swappiness\""),
    ] {
        assert_one(&refused(pod(spec, ""), ""), 5, part);
    }
    for (source, part) in [
        ("hostPath: {path: /run/d.sock, type: Socket}", "sockets"),
        ("emptyDir: {medium: HugePages}", "no HugePages"),
        ("emptyDir: {sizeLimit: 1GB}", "must be a size"),
        ("gitRepo: {repository: r}", "`gitRepo`"),
        ("emptyDir: {}, hostPath: {path: /}", "more than one source"),
        ("configMap: {name: c, items: [{key: absent, path: p}]}", "no key \"absent\""),
        ("configMap: {name: c, items: [{key: k, path: ../p}]}", "plain relative path"),
        ("configMap: {name: c, defaultMode: 644}", "from 0 to 511"),
    ] {
        assert_one(
            &refused(pod(&volume(source), MOUNT) + &data("ConfigMap", "c", "data: {k: v}"), ""),
            5,
            part,
        );
    }
}

#[test]
fn so_are_a_containers() {
    let name = "{name: A, valueFrom: {fieldRef: {fieldPath: metadata.name}}}";
    for (container, part) in [
        ("securityContext: {privileged: true}", "privileged"),
        ("securityContext: {procMount: Unmasked}", "procMount"),
        ("securityContext: {appArmorProfile: {type: Localhost}}", "AppArmor profiles"),
        ("securityContext: {capabilities: {drop: [CAP_KILL]}}", "write KILL"),
        ("securityContext: {capabilities: {add: [FLY]}}", "not a capability"),
        ("securityContext: {runAsNonRoot: true, runAsUser: 0}", "would run as root"),
        ("securityContext: {readOnlyRootFileSystem: true}", "does not know"),
        ("volumeDevices: [{name: v}]", "remove `volumeDevices`"),
        ("restartPolicyRules: [{action: Restart}]", "exit code"),
        ("volumeMounts: [{name: e, mountPath: /v, mountPropagation: HostToContainer}]", "mountPropagation"),
        ("volumeMounts: [{name: e, mountPath: /v, subPath: a/../..}]", "no `..`"),
        ("volumeMounts: [{name: e, mountPath: /v}, {name: v, mountPath: /v/}]", "two volumes"),
        ("volumeMounts: [{name: absent, mountPath: /v}]", "0 volumes called absent"),
        ("volumeMounts: [{name: v, mountPath: /v, subPath: absent}]", "nothing at absent"),
        (
            &format!(
                "volumeMounts: [{{name: v, mountPath: /v, subPathExpr: $(B)}}]\nenv: [{name}, {{name: B, value: $(A)}}]"
            ),
            "would choose which",
        ),
        (&format!("env: [{name}, {{name: A, value: $(A).local}}]"), "another name"),
        ("env: [{name: A, valueFrom: {fileKeyRef: {key: k}}}]", "`fileKeyRef`"),
        ("env: [{name: A, value: a, valueFrom: {resourceFieldRef: {}}}]", "more than one value"),
        ("env: [{name: A, valueFrom: {fieldRef: {fieldPath: spec.x}}}]", "spec.x"),
        ("env: [{name: A, valueFrom: {configMapKeyRef: {name: c, key: absent}}}]", "no key"),
        ("envFrom: [{secretRef: {name: s}}]", "is not text"),
    ] {
        let yaml = pod("volumes: [{name: e}, {name: v, configMap: {name: c}}]", container);
        let data = data("ConfigMap", "c", "data: {k: v}") + &data("Secret", "s", "data: {k: /w==}");
        assert_one(&refused(yaml + &data, ""), 9, part);
    }
    for (image, container, line, part) in [
        ("missing", "", 8, "cannot read missing"),
        ("bare", "", 8, "no command"),
        ("named", "securityContext: {runAsNonRoot: true}", 9, "the name \"www\"; add `runAsUser`"),
        ("bare", "securityContext: {runAsNonRoot: true}\nargs: [a]", 9, "would run as root"),
        ("app", "volumeMounts: [{name: e, mountPath: /proc}]", 7, "cannot be at \"/proc\""),
    ] {
        let yaml = pod("volumes: [{name: e}]", container).replace("image: app", &format!("image: {image}"));
        assert_one(&refused(yaml, ""), line, part);
    }
    assert_one(&refused(pod("initContainers: [{name: app, image: app}]", ""), ""), 7, "rename one");
}

#[test]
fn no_mount_lies_below_the_hosts_files_unless_they_are_trusted() {
    let yaml = pod(&volume("hostPath: {path: /x}"), &MOUNT.replace("/v", "/var/run"));
    assert_one(&refused(&yaml, "volume/v"), 9, "`--allow volume/v:trusted`");
    assert!(granted(&yaml, "volume/v:trusted").container().shares["/var/run"].trusted);
}

#[test]
fn a_mount_may_lie_beside_a_copied_volumes_files_and_not_on_them() {
    let yaml = |path: &str| {
        let mounts = format!("volumeMounts: [{{name: v, mountPath: /v}}, {{name: e, mountPath: /v/{path}}}]");
        pod("volumes: [{name: e}, {name: v, configMap: {name: c, items: [{key: k, path: d/k}]}}]", &mounts)
            + &data("ConfigMap", "c", "data: {k: v}")
    };
    assert_one(&refused(yaml("d/other"), ""), 9, "lies on this volume's /v/d");
    assert!(granted(yaml("dd"), "").member().scratch.contains_key("/v/dd"));
}

#[test]
fn a_configmap_is_pinned_only_if_it_is_surely_the_one() {
    let yaml = pod("", "envFrom: [{configMapRef: {name: c}}]");
    assert_one(
        &refused(yaml.clone() + &data("ConfigMap", "c, namespace: other", "data: {}"), ""),
        9,
        "same `namespace`",
    );
    assert_one(&refused(yaml.clone() + &data("Secret", "c", "data: {}"), ""), 9, "add it to the input");
    let twice = yaml + &data("ConfigMap", "c", "data: {k: a}") + &data("ConfigMap", "c", "data: {k: b}");
    assert_one(&refused(twice, ""), 13, "keep one");
}

#[test]
fn all_refusals_come_at_once_by_file_and_line() {
    let files = [
        pod("hostPID: true", "stdin: true"),
        pod("hostIPC: true", "ports: [{containerPort: 53, protocol: UDP}]"),
    ];
    let refusals = grant_files(&files.each_ref().map(String::as_bytes), "port/53").unwrap_err();
    let places: Vec<_> = refusals.iter().map(|refusal| refusal.split_once(": ").unwrap().0).collect();
    assert_eq!(places, ["--allow port/53 matches nothing", "a.yaml:5", "a.yaml:9", "b.yaml:5"]);
}

#[test]
fn what_is_not_enforced_gets_a_warning() {
    for (spec, container, allow, line, part) in [
        (
            "securityContext: {seccompProfile: {type: RuntimeDefault}}",
            "",
            "",
            5,
            "seccomp profile is not enforced",
        ),
        (&volume("emptyDir: {sizeLimit: 1Gi}"), MOUNT, "", 5, "`sizeLimit` is not enforced"),
        (&downward("metadata.name"), MOUNT, "", 5, "the host chooses"),
        (&volume("secret: {secretName: s}"), MOUNT, "", 11, "the cluster can read Secret s"),
        ("hostAliases: [{ip: 192.0.2.1}]", "", "", 5, "`hostAliases`"),
        ("runtimeClassName: other", "", "", 5, "replaces other"),
        ("", "securityContext: {seLinuxOptions: {level: s0}}", "", 9, "no SELinux"),
        ("", "securityContext: {capabilities: {add: [SYS_ADMIN]}}", "", 9, "take over its VM"),
        ("", "resources: {limits: {cpu: 1, example.com/gpu: 1}}", "", 9, "example.com/gpu"),
        ("", "terminationMessagePath: /last", "", 9, "`--allow message/app`"),
        ("", "envFrom: [{configMapRef: {name: c}}]", "configmap/c", 9, "LD_PRELOAD"),
    ] {
        assert_one(
            &granted(pod(spec, container) + &data("Secret", "s", "data: {}"), allow).warnings,
            line,
            part,
        );
    }
}

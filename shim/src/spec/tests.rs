use serde_json::json;

use super::*;

/// What Docker 26 writes for `docker run busybox sleep 100`, with shorter ids and seccomp profile.
const DOCKER: &str = include_str!("docker.json");
const ID: &str = "e132cec4471b";

/// Docker's spec with `value` at `path`. A last part of `-` appends.
fn with(path: &str, value: Value) -> Result<Plan> {
    let mut spec: Value = serde_json::from_str(DOCKER).unwrap();
    let (parent, last) = path.rsplit_once('/').unwrap();
    let parent = parent.split('/').skip(1).fold(&mut spec, |node, name| &mut node[name]);
    match last {
        "-" => parent.as_array_mut().unwrap().push(value),
        name => parent[name] = value,
    }
    Plan::parse(spec.to_string().as_bytes(), ID)
}

fn bind(source: &str, destination: &str) -> Value {
    json!({ "type": "bind", "source": source, "destination": destination, "options": ["rbind"] })
}

fn namespaces(network: Option<&str>) -> Value {
    let others = ["mount", "pid", "ipc", "uts"].map(|kind| json!({ "type": kind }));
    others.into_iter().chain(network.map(|path| json!({ "type": "network", "path": path }))).collect()
}

#[test]
fn dockers_defaults_ask_for_nothing_special() {
    let plan = Plan::parse(DOCKER.as_bytes(), ID).unwrap();
    let ContainerRequest { args, env, capabilities, .. } = plan.request.clone();
    assert_eq!((args.as_slice(), capabilities.len()), (&["sleep".to_owned(), "100".to_owned()][..], 14));
    assert_eq!(plan.request, ContainerRequest { args, env, capabilities, ..ContainerRequest::default() });
    assert_eq!(plan.sizes, Sizes { memory_mib: 0, vcpus: 0, disk_mib: 4096, devices_mib: 0 });
    assert_eq!((plan.hooks.len(), plan.network_namespace, plan.grant), (1, None, None));
    assert!(plan.seccomp.is_some() && plan.etc.hosts.unwrap().ends_with("hosts"));
}

#[test]
fn the_user_volumes_and_a_named_namespace_are_carried_over() {
    let request =
        with("/process/user", json!({ "uid": 1, "gid": 2, "additionalGids": [2, 7] })).unwrap().request;
    assert_eq!((request.user.as_deref(), request.groups), (Some("1:2"), vec![7]));
    assert_eq!(with("/process/cwd", json!("/srv")).unwrap().request.working_dir.as_deref(), Some("/srv"));
    assert!(with("/root/readonly", json!(true)).unwrap().request.read_only);

    let anonymous = format!("/var/lib/docker/volumes/{}/_data", "0f".repeat(32));
    assert_eq!(with("/mounts/-", bind(&anonymous, "/data")).unwrap().request.volumes, ["/data"]);
    assert_eq!(
        with("/linux/namespaces", namespaces(Some("/run/netns/a"))).unwrap().network_namespace,
        Some("/run/netns/a".into())
    );
}

#[test]
fn bind_mounts_and_named_volumes_are_shares_and_dockers_init_is_not() {
    for source in ["/srv", "/var/lib/docker/volumes/db/_data"] {
        let plan = with("/mounts/-", bind(source, "/data/")).unwrap();
        assert_eq!(plan.request.shares, [("/data".into(), true)].into());
        assert_eq!(
            plan.binds["/data"],
            Bind { source: source.into(), is_writable: true, is_recursive: true }
        );
    }
    let spec = DOCKER.replace(r#"["sleep","#, r#"["/sbin/docker-init", "--", "sleep","#);
    let spec = spec.replace(r#""mounts": ["#, &format!(r#""mounts": [{},"#, bind("/bin/tini", INIT_PATH)));
    let request = Plan::parse(spec.as_bytes(), ID).unwrap().request;
    assert_eq!((request.init, request.args.join(" "), request.shares.len()), (true, "sleep 100".into(), 0));
}

#[test]
fn only_the_containers_own_directory_keeps_its_disk() {
    let directory = |id| Plan::parse(DOCKER.as_bytes(), id).unwrap().dockers_directory;
    assert_eq!(
        (directory(ID), directory("other")),
        (Some(format!("/var/lib/docker/containers/{ID}").into()), None)
    );
}

#[test]
fn annotations_size_the_vm_and_name_the_grant() {
    let annotations = json!({
        "io.katacontainers.config.hypervisor.default_memory": "64", "io.katacontainers.config.hypervisor.default_vcpus": "2",
        "io.tcx.disk-mib": "256", "io.tcx.grant": "0123456789AB", "org.example.note": "x",
    });
    let plan = with("/annotations", annotations).unwrap();
    assert_eq!(
        (plan.sizes, plan.grant.as_deref()),
        (Sizes { memory_mib: 64, vcpus: 2, disk_mib: 256, devices_mib: 0 }, Some("0123456789ab"))
    );
}

#[test]
fn what_cannot_be_honoured_is_refused_with_its_reason() {
    let cases = [
        (
            "/mounts/-",
            json!({ "source": "/a", "destination": "/a", "options": ["rbind", "rshared"] }),
            "cannot be rshared",
        ),
        ("/mounts/-", json!({ "type": "nfs", "destination": "/a" }), "cannot mount nfs"),
        (
            "/mounts/-",
            json!({ "type": "tmpfs", "destination": "/run", "options": ["rshared"] }),
            "\"rshared\" is not supported",
        ),
        ("/mounts/-", bind("/dev/shm", "/dev/shm"), "--ipc"),
        ("/linux/namespaces", namespaces(None), "--network host"),
        ("/linux/namespaces", namespaces(Some("/proc/7/ns/net")), "another container's network"),
        ("/linux/namespaces/-", json!({ "type": "user" }), "user namespaces"),
        ("/linux/resources/devices/-", json!({ "allow": true, "access": "rwm" }), "--privileged"),
        (
            "/linux/resources/devices/-",
            json!({ "allow": true, "type": "b", "major": 8, "access": "r" }),
            "--device-cgroup-rule",
        ),
        ("/linux/devices", json!([{ "path": "/dev/fuse" }]), "--device"),
        ("/linux/maskedPaths", json!([]), "systempaths"),
        ("/linux/resources/memory", json!({ "disableOOMKiller": true }), "memory.disableOOMKiller"),
        ("/linux/resources/cpu", json!({ "shares": 512 }), "--cpu-shares"),
        ("/linux/resources/cpu", json!({ "cpus": "0" }), "--cpuset-cpus"),
        ("/linux/resources/cpu", json!({ "realtimeRuntime": 5 }), "cpu.realtimeRuntime"),
        ("/linux/resources/blockIO", json!({ "weight": 10 }), "blockIO.weight"),
        ("/annotations/io.tcx.disposable", json!("yes"), "true or false"),
        ("/process/apparmorProfile", json!("strict"), "AppArmor"),
        ("/process/oomScoreAdj", json!(500), "process.oomScoreAdj"),
        ("/process/capabilities/ambient", json!(["CAP_KILL"]), "process.capabilities.ambient"),
        ("/hooks/poststop", json!([{ "path": "/bin/true" }]), "hooks.poststop"),
        ("/hooks/prestart/-", json!({ "path": "/usr/bin/nvidia-container-runtime-hook" }), "--gpus"),
        ("/domainname", json!("example.org"), "domainname"),
        ("/linux/invented", json!({ "next": { "year": true } }), "linux.invented.next.year"),
        ("/annotations/io.tcx.qemu", json!("/bin/sh"), "io.tcx.qemu is unknown"),
        ("/annotations/io.tcx.disk-mib", json!("100"), "must be one of"),
        ("/annotations/io.tcx.grant", json!("abc"), "12 hex digits"),
        ("/annotations/io.katacontainers.config.hypervisor.default_memory", json!("1g"), "whole number"),
        (
            "/annotations/io.katacontainers.config.hypervisor.kernel",
            json!("/k"),
            "hypervisor.kernel is not supported",
        ),
        ("/annotations/io.kubernetes.cri.container-type", json!("container"), "names no pod"),
    ];
    for (path, value, reason) in cases {
        let refusal = format!("{:#}", with(path, value).expect_err(reason));
        assert!(refusal.contains(reason), "{path}: {refusal}");
    }
}

//! Cgroup paths, in made-up hierarchies.
#![cfg(test)]

use std::{fs, os::unix::fs::symlink, path::Path};

use tcx_hardware::cgroup::{CgroupPath, hierarchies};

fn write(mount: &Path, file: &str, text: &str) {
    let path = mount.join(file);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

#[test]
fn both_forms_name_a_directory() {
    for (text, directory) in [
        ("/kubepods/burstable/pod1/abc", "kubepods/burstable/pod1/abc"),
        ("//docker/a:b/", "docker/a:b"),
        (
            "kubepods-burstable-pod1_2.slice:cri-containerd:abc",
            "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1_2.slice/cri-containerd-abc.scope",
        ),
        (":docker:abc", "system.slice/docker-abc.scope"),
        ("-.slice:docker:abc", "docker-abc.scope"),
    ] {
        assert_eq!(CgroupPath::parse(text).unwrap().relative(), Path::new(directory));
    }
}

#[test]
fn no_path_is_the_root_or_leaves_it() {
    let paths = ["", "/", "/.", "/a/../../b", "a/b", "/a\0"];
    let units =
        ["a:b:c", "a.slice:b", "a.slice:b:", "a--b.slice:c:d", "../a.slice:b:c", "a.slice:b:c/../../d"];
    for text in paths.into_iter().chain(units) {
        assert!(CgroupPath::parse(text).is_err(), "{text:?}");
    }
}

#[test]
fn the_parents_limit_is_read_under_either_version() {
    let (v1, v2) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    write(v1.path(), "memory/limited/memory.limit_in_bytes", "4096\n");
    write(v1.path(), "memory/free/memory.limit_in_bytes", "9223372036854771712\n");
    write(v2.path(), "cgroup.controllers", "memory\n");
    write(v2.path(), "limited/memory.max", "4096\n");
    write(v2.path(), "free/memory.max", "max\n");
    for mount in [v1.path(), v2.path()] {
        let limit = |text| CgroupPath::parse(text).unwrap().parents_memory_limit(mount);
        assert_eq!([limit("/limited/a"), limit("/free/a"), limit("/absent/a")], [Some(4096), None, None]);
    }
}

#[test]
fn each_hierarchy_is_listed_once() {
    let mount = tempfile::tempdir().unwrap();
    let mount = mount.path();
    write(mount, "cpu,cpuacct/cgroup.procs", "");
    write(mount, "unmounted/file", "");
    symlink("cpu,cpuacct", mount.join("cpu")).unwrap();
    assert_eq!(hierarchies(mount).unwrap(), [mount.join("cpu,cpuacct")]);
    write(mount, "cgroup.controllers", "");
    assert_eq!(hierarchies(mount).unwrap(), [mount]);
}

//! What a spec can ask for and tcx cannot honour. Each is refused, with its reason.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::oci::{DeviceRule, Linux, Rest, Spec};

pub fn refuse(spec: &Spec) -> Result<()> {
    devices(&spec.linux)?;
    namespaces(&spec.linux)?;
    process(spec)?;
    let is_for_gpus = |hook: &super::Hook| hook.path.to_string_lossy().contains("nvidia");
    ensure!(
        !spec.hooks.prestart.iter().chain(&spec.hooks.create_runtime).any(is_for_gpus),
        "a VM cannot use the host's devices; leave out --gpus"
    );
    unknown_fields(spec)
}

/// A pod's sandbox runs nothing, so only its namespaces count.
pub fn refuse_in_sandbox(Spec { linux, .. }: &Spec) -> Result<()> {
    let has = |kind| linux.namespaces.iter().any(|namespace| namespace.kind == kind);
    for (kind, field) in [("network", "hostNetwork"), ("pid", "hostPID"), ("ipc", "hostIPC")] {
        ensure!(has(kind), "a VM cannot share the node's {kind} namespace; leave out {field}");
    }
    ensure!(
        !has("user"),
        "user namespaces are not supported; leave out hostUsers, as the VM keeps the pod from the node's users"
    );
    Ok(())
}

pub fn refuse_in_pod(spec: &mut Spec) -> Result<()> {
    refuse_in_sandbox(spec)?;
    ensure!(
        !spec.mounts.iter().any(|mount| mount.kind == "sysfs" && mount.is_writable()),
        "a privileged container is not supported: a VM has none of the node's devices; add the capabilities that it needs"
    );
    ensure!(
        spec.linux.devices.is_empty(),
        "a VM cannot use the node's devices; leave out volumeDevices and the device's resource"
    );
    ensure!(
        matches!(spec.process.apparmor_profile.as_str(), "" | "cri-containerd.apparmor.d" | "unconfined"),
        "the guest has no AppArmor; leave out appArmorProfile"
    );
    ensure!(
        spec.hooks.prestart.is_empty() && spec.hooks.create_runtime.is_empty(),
        "a pod's container has no process on the node for an OCI hook to work on; leave out what adds the hook"
    );
    // It ranks the node's processes.
    spec.process.rest.remove("oomScoreAdj");
    unknown_fields(spec)
}

/// The spec cannot show this, as it always has a cgroup, which may be the daemon's choice.
pub fn refuse_cgroup_parent(dockers_directory: &Path) -> Result<()> {
    let config = std::fs::read(dockers_directory.join("hostconfig.json")).unwrap_or_default();
    let config: Value = serde_json::from_slice(&config).unwrap_or_default();
    ensure!(
        config["CgroupParent"].as_str().is_none_or(str::is_empty),
        "a VM runs in the Host Service's cgroup; leave out --cgroup-parent"
    );
    Ok(())
}

fn devices(linux: &Linux) -> Result<()> {
    let opened: Vec<_> = linux
        .resources
        .devices
        .iter()
        .filter(|rule| rule.allow && rule.access != "m" && !rule.is_for_a_standard_device())
        .collect();
    ensure!(
        !opened.iter().any(|rule| matches!(rule.kind.as_str(), "" | "a")),
        "--privileged is not supported: a VM has none of the host's devices; use --cap-add for the capabilities"
    );
    ensure!(
        linux.devices.is_empty() && opened.is_empty(),
        "a VM cannot use the host's devices; leave out --device and --device-cgroup-rule"
    );
    ensure!(
        !linux.masked_paths.is_empty(),
        "the guest always masks parts of /proc and /sys; leave out --security-opt systempaths=unconfined"
    );
    Ok(())
}

fn namespaces(linux: &Linux) -> Result<()> {
    for kind in ["network", "pid", "ipc", "uts"] {
        let Some(namespace) = linux.namespaces.iter().find(|namespace| namespace.kind == kind) else {
            bail!("a VM cannot share the host's {kind} namespace; leave out --{kind} host");
        };
        // A network namespace that was made for this container is a file of its own.
        let is_own =
            namespace.path.is_empty() || (kind == "network" && !namespace.path.starts_with("/proc/"));
        ensure!(
            is_own,
            "a VM cannot share another container's {kind} namespace; leave out --{kind} container:NAME"
        );
    }
    for namespace in &linux.namespaces {
        match namespace.kind.as_str() {
            "network" | "pid" | "ipc" | "uts" => {}
            "mount" | "cgroup" | "time" if namespace.path.is_empty() => {}
            "user" => bail!(
                "user namespaces are not supported; add --userns host, as the VM keeps the container from the host's users"
            ),
            kind => bail!("a VM cannot join a {kind} namespace of the host"),
        }
    }
    Ok(())
}

fn process(spec: &Spec) -> Result<()> {
    let process = &spec.process;
    ensure!(
        matches!(process.apparmor_profile.as_str(), "" | "docker-default" | "unconfined"),
        "the guest has no AppArmor; leave out --security-opt apparmor={}",
        process.apparmor_profile
    );
    Ok(())
}

/// Those named here either are honoured elsewhere, or confine a process of the host, where the
/// container has none.
fn unknown_fields(spec: &Spec) -> Result<()> {
    let levels: [(&str, &Rest, &[&str]); 6] = [
        ("", &spec.rest, &["ociVersion"]),
        ("process.", &spec.process.rest, &["process.terminal", "process.selinuxLabel"]),
        ("process.user.", &spec.process.user.rest, &[]),
        (
            "process.capabilities.",
            &spec.process.capabilities.rest,
            &["process.capabilities.effective", "process.capabilities.permitted"],
        ),
        ("hooks.", &spec.hooks.rest, &[]),
        (
            "linux.",
            &spec.linux.rest,
            &["linux.cgroupsPath", "linux.mountLabel", "linux.readonlyPaths", "linux.rootfsPropagation"],
        ),
    ];
    match levels.into_iter().find_map(|(prefix, rest, known)| first_set(rest, prefix, known)) {
        Some(field) => {
            bail!("the OCI setting {field} is not supported; leave out the option that sets it")
        }
        None => Ok(()),
    }
}

/// The first field that is neither `known` nor empty, zero or false.
pub fn first_set(fields: &Rest, prefix: &str, known: &[&str]) -> Option<String> {
    fields.iter().find_map(|(name, value)| {
        let field = format!("{prefix}{name}");
        let is_set = match value {
            _ if known.contains(&field.as_str()) => false,
            Value::Object(fields) => return first_set(fields, &format!("{field}."), known),
            Value::Null => false,
            Value::Bool(flag) => *flag,
            Value::Number(number) => number.as_i64() != Some(0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
        };
        is_set.then_some(field)
    })
}

impl DeviceRule {
    /// null, zero, full, random, urandom, tty, console, ptmx and the pseudo-terminals.
    fn is_for_a_standard_device(&self) -> bool {
        self.kind == "c"
            && matches!(
                (self.major, self.minor),
                (Some(1), Some(3 | 5 | 7 | 8 | 9)) | (Some(5), Some(0..=2)) | (Some(136), _)
            )
    }
}

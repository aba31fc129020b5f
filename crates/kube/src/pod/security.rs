//! A `securityContext`, but for its users and groups.

use std::collections::BTreeSet;

use tcx_policy::{ContainerGrant, capabilities};

use super::Pod;
use crate::field::Field;

const COMMON: &str =
    "runAsUser runAsGroup runAsNonRoot seccompProfile appArmorProfile seLinuxOptions windowsOptions";
const PODS: &str =
    "supplementalGroups supplementalGroupsPolicy fsGroup fsGroupChangePolicy sysctls seLinuxChangePolicy";
const CONTAINERS: &str = "capabilities privileged readOnlyRootFilesystem allowPrivilegeEscalation procMount";
/// How a profile was named before `appArmorProfile`.
const APPARMOR_ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";

pub(super) fn check_pod(pod: &Pod<'_>) {
    pod.security.only(&format!("{COMMON} {PODS}"));
    check_profiles(&pod.security);
    for (key, annotation) in pod.metadata.get("annotations").entries() {
        if key.starts_with(APPARMOR_ANNOTATION) {
            check_profile(&annotation, "AppArmor");
        }
    }
}

pub(super) fn review(pod: &Pod<'_>, container: &Field<'_>, grant: &mut ContainerGrant) {
    let security = container.get("securityContext");
    security.only(&format!("{COMMON} {CONTAINERS}"));
    check_profiles(&security);
    let (privileged, proc_mount) = (security.get("privileged"), security.get("procMount"));
    if privileged.is_true() {
        privileged.refuse("a container in a VM cannot be privileged; add the `capabilities` that it needs");
    }
    if proc_mount.text().is_some_and(|kind| kind != "Default") {
        proc_mount.refuse("the guest always masks /proc; remove `procMount`");
    }
    grant.read_only = security.get("readOnlyRootFilesystem").is_true();
    grant.no_new_privileges = security.get("allowPrivilegeEscalation").flag() == Some(false);
    grant.capabilities = granted_capabilities(&security.get("capabilities"));
    for sysctl in pod.security.get("sysctls").items() {
        sysctl.only("name value");
        let Some(name) = sysctl.get("name").required_text() else { continue };
        let setting = (dotted(name), sysctl.get("value").text().unwrap_or_default().to_owned());
        let alone = ContainerGrant { sysctls: [setting.clone()].into(), ..ContainerGrant::new(grant.image) };
        grant.sysctls.extend(sysctl.check(alone.validate()).map(|()| setting));
    }
}

fn check_profiles(security: &Field<'_>) {
    check_profile(&security.at(&["seccompProfile", "type"]), "seccomp");
    check_profile(&security.at(&["appArmorProfile", "type"]), "AppArmor");
    let labels = security.get("seLinuxOptions");
    if !labels.entries().is_empty() {
        labels.warn("the guest has no SELinux, so `seLinuxOptions` is not enforced");
    }
}

fn check_profile(kind: &Field<'_>, what: &str) {
    match kind.text() {
        None | Some("Unconfined" | "unconfined") => {}
        Some("RuntimeDefault" | "runtime/default") => {
            kind.warn(format!("the runtime's default {what} profile is not enforced in the VM"));
        }
        Some(_) => kind.refuse(format!("a VM cannot use the node's {what} profiles; remove this one")),
    }
}

/// In containerd's order: add ALL, drop ALL, add the rest, drop the rest.
fn granted_capabilities(field: &Field<'_>) -> BTreeSet<String> {
    field.only("add drop");
    let mut granted = capabilities::default_set();
    for (key, wants_all) in [("add", true), ("drop", true), ("add", false), ("drop", false)] {
        for item in field.get(key).items() {
            let name = item.text().unwrap_or_default().to_uppercase();
            if let Some(bare) = name.strip_prefix("CAP_") {
                item.refuse(format!("containerd would ignore {name}; write {bare}"));
            } else if (name == "ALL") == wants_all {
                let set = item.check(capabilities::parse(&name)).unwrap_or_default();
                granted = if key == "add" { &granted | &set } else { &granted - &set };
            }
        }
    }
    let escaping = capabilities::escaping(&granted);
    if !escaping.is_empty() {
        field.warn(format!(
            "with {}, the container can take over its VM, and read its keys",
            escaping.join(" and ")
        ));
    }
    granted
}

/// If its first separator is '/', the kubelet swaps the two.
fn dotted(name: &str) -> String {
    let swap = |c| match c {
        '/' => '.',
        '.' => '/',
        _ => c,
    };
    match name.chars().find(|c| "./".contains(*c)) {
        Some('/') => name.chars().map(swap).collect(),
        _ => name.into(),
    }
}

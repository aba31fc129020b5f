//! What containerd's CRI plug-in says of a pod and of its containers.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tcx_pki::{Digest, Name};
use tcx_policy::pod::{Member, MemberRequest};
use tcx_proto::sizes::BESIDE_VM_MIB;

use super::{
    Sizes,
    oci::{Mount, Spec},
};
use crate::volumes::Volume;

const CRI: &str = "io.kubernetes.cri.";

/// What a pod's VM has beyond its containers' limits. With [`BESIDE_VM_MIB`], it is the RuntimeClass's overhead.
const GUEST_MIB: u64 = 224;
/// For all the containers that have no limit.
const UNLIMITED_MIB: u64 = 512;

#[derive(Debug)]
pub enum Kind {
    /// Docker's or `ctr`'s container, which has a VM to itself.
    Alone,
    /// It stands for the VM, and runs nothing.
    Pod(PodPlan),
    Member(MemberPlan),
}

#[derive(Debug)]
pub struct PodPlan {
    /// `NAMESPACE/NAME`.
    pub name: String,
    pub cgroup: String,
    /// The sum of the limits that its containers have.
    memory_bytes: u64,
    vcpus: u64,
}

#[derive(Debug)]
pub struct MemberPlan {
    /// The id of its [`Kind::Pod`].
    pub sandbox: String,
    pub name: Name,
    /// The host's side of each volume that is copied in, by its path in the container.
    pub copies: BTreeMap<String, PathBuf>,
    /// Where the kubelet looks for its termination message.
    pub message: Option<PathBuf>,
    pub request: MemberRequest,
    masked_paths: Vec<String>,
    read_only_paths: Vec<String>,
}

/// The sandbox of a pod's container.
pub fn sandbox_of(annotations: &BTreeMap<String, String>) -> Option<&String> {
    let get = |name| annotations.get(&format!("{CRI}{name}"));
    get("container-type").filter(|kind| *kind == "container").and(get("sandbox-id"))
}

impl Kind {
    /// Takes from `spec` what only a pod has.
    pub(super) fn take(spec: &mut Spec, id: &str) -> Result<Self> {
        let get = |name| spec.annotations.get(&format!("{CRI}{name}")).map_or("", String::as_str);
        let number = |name| get(name).parse::<u64>().unwrap_or(0);
        match get("container-type") {
            "" => Ok(Self::Alone),
            "sandbox" => Ok(Self::Pod(PodPlan {
                name: format!("{}/{}", get("sandbox-namespace"), get("sandbox-name")),
                cgroup: spec
                    .linux
                    .rest
                    .get("cgroupsPath")
                    .and_then(|path| path.as_str())
                    .unwrap_or("")
                    .into(),
                memory_bytes: number("sandbox-memory"),
                vcpus: (number("sandbox-cpu-quota").div_ceil(number("sandbox-cpu-period").max(1)))
                    .max(number("sandbox-cpu-shares").div_ceil(1024)),
            })),
            _ => {
                let sandbox = sandbox_of(&spec.annotations).context("the container names no pod")?.clone();
                // Kubernetes's names are all plain, and those of CRI's other clients need not be.
                let name = get("container-name");
                let name = name.parse().or_else(|_| Digest::of(name.as_bytes()).short().parse())?;
                MemberPlan::take(spec, id, sandbox, name).map(Self::Member)
            }
        }
    }

    pub fn member(&self) -> Option<&MemberPlan> {
        if let Self::Member(member) = self { Some(member) } else { None }
    }
}

impl PodPlan {
    /// `asked` is by annotation. `allowed` is the limit of the pod's cgroup, which has one only if
    /// all of its containers do.
    pub fn sizes(&self, asked: Sizes, allowed: Option<u64>) -> Result<Sizes> {
        let unlimited = if allowed.is_none() || self.memory_bytes == 0 { UNLIMITED_MIB } else { 0 };
        let containers = self.memory_bytes.div_ceil(1 << 20);
        let memory_mib = match u64::from(asked.memory_mib) {
            0 => containers + unlimited + GUEST_MIB,
            asked => asked.max(containers + GUEST_MIB),
        };
        let allowed_mib = allowed.map_or(u64::MAX, |bytes| bytes.div_ceil(1 << 20));
        ensure!(
            memory_mib + BESIDE_VM_MIB <= allowed_mib,
            "the pod may use {allowed_mib} MiB, and its VM of {memory_mib} MiB needs {BESIDE_VM_MIB} more; give the RuntimeClass an overhead of {}Mi, and ask for no VM beyond the pod's limits",
            GUEST_MIB + BESIDE_VM_MIB
        );
        let clamp = |number: u64| number.try_into().unwrap_or(u32::MAX);
        Ok(Sizes { memory_mib: clamp(memory_mib), vcpus: asked.vcpus.max(clamp(self.vcpus)), ..asked })
    }
}

impl Sizes {
    /// For a container of a pod, whose limit was `old`.
    pub fn require_room_in_pod(self, old: u64, new: u64) -> Result<()> {
        ensure!(
            new <= old || new.div_ceil(1 << 20) + GUEST_MIB <= self.memory_mib.into(),
            "a running pod's VM cannot grow from {} MiB; make a new pod with the new limits",
            self.memory_mib
        );
        Ok(())
    }
}

impl MemberPlan {
    fn take(spec: &mut Spec, id: &str, sandbox: String, name: Name) -> Result<Self> {
        let read_only_paths = spec.linux.rest.remove("readonlyPaths").unwrap_or_default();
        let shares_pids =
            spec.linux.namespaces.iter().any(|space| space.kind == "pid" && !space.path.is_empty());
        let mut plan = Self {
            sandbox,
            name,
            copies: BTreeMap::new(),
            message: None,
            request: MemberRequest { shares_pids, ..MemberRequest::default() },
            masked_paths: spec.linux.masked_paths.clone(),
            read_only_paths: serde_json::from_value::<Option<_>>(read_only_paths)?.unwrap_or_default(),
        };
        for mount in std::mem::take(&mut spec.mounts) {
            spec.mounts.extend(plan.take_mount(mount, id)?);
        }
        Ok(plan)
    }

    /// Gives back one that is not special to a pod.
    fn take_mount(&mut self, mut mount: Mount, id: &str) -> Result<Option<Mount>> {
        // As a grant spells it.
        mount.destination =
            Path::new("/").join(&mount.destination).iter().collect::<PathBuf>().to_string_lossy().into();
        let path = mount.destination.clone();
        let volume = Volume::at(&mount.source, !mount.is_writable())
            .with_context(|| format!("cannot mount {path}"))?;
        match volume {
            Some(_) if mount.has("rshared") => return Ok(Some(mount)),
            Some(Volume::Scratch(scratch)) => drop(self.request.scratch.insert(path, scratch)),
            Some(Volume::Copied) => {
                self.request.copies.insert(path.clone());
                self.copies.insert(path, mount.source);
            }
            Some(Volume::Message) => (self.request.message, self.message) = (Some(path), Some(mount.source)),
            // The guest has one of its own for the pod.
            None if mount.source.ends_with(format!("sandboxes/{}/shm", self.sandbox)) => {}
            None => {
                mount.is_images = mount
                    .source
                    .parent()
                    .is_some_and(|all| all.ends_with(format!("containers/{id}/volumes")));
                return Ok(Some(mount));
            }
        }
        Ok(None)
    }

    /// The terms that allow exactly its request.
    pub fn own_terms(&self) -> Member {
        let mut scratch = self.request.scratch.clone();
        scratch.values_mut().for_each(|scratch| scratch.sub_path = scratch.sub_path.replace('$', "$$"));
        Member {
            scratch,
            copies: self.copies.keys().map(|path| (path.clone(), Default::default())).collect(),
            message: self.request.message.clone(),
            shares_pids: self.request.shares_pids,
            masked_paths: self.masked_paths.clone(),
            read_only_paths: self.read_only_paths.clone(),
            ..Member::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_vm_holds_its_limits_and_fits_its_cgroup() {
        let memory = |limits: u64, annotation, allowed: Option<u64>| {
            let pod =
                PodPlan { name: String::new(), cgroup: String::new(), memory_bytes: limits << 20, vcpus: 0 };
            let asked = Sizes { memory_mib: annotation, vcpus: 0, disk_mib: 4096, devices_mib: 0 };
            pod.sizes(asked, allowed.map(|mib| mib << 20)).ok().map(|sizes| sizes.memory_mib)
        };
        assert_eq!(memory(100, 0, Some(484)), Some(324));
        assert_eq!((memory(0, 0, None), memory(100, 0, None)), (Some(736), Some(836)));
        assert_eq!((memory(0, 300, None), memory(100, 300, None)), (Some(300), Some(324)));
        assert_eq!((memory(100, 0, Some(483)), memory(100, 325, Some(484))), (None, None));
    }
}

//! A container's limits, and the VM that they need.

use anyhow::{Context, Result, bail, ensure};
use tcx_layer::DISK_PER_MEMORY;
use tcx_proto::agent::Limits;
use tcx_proto::sizes::LEAST_VM_MIB;

use super::{
    annotations::{MEMORY, Sizes, VCPUS},
    oci::Resources,
    unsupported::first_set,
};

/// The weight that a cgroup has anyway.
const DEFAULT_SHARES: u64 = 1024;
const MOST_SHARES: u64 = 262_144;
const DEFAULT_PERIOD: u64 = 100_000;

/// The guest's kernel, its agent, its bounce buffers and one layer. They also take a thirty-second of the limit.
const OVERHEAD_MIB: u64 = 46;
/// For the writable disk's tags, or if they need less, for what the agent keeps back from the container.
const LEAST_SPARE_MIB: u64 = 32;
/// The kernel's reserves for each further one.
const LAYER_MIB: u32 = 3;
const VOLUME_MIB: u32 = 32;
const VCPU_MIB: u64 = 2;

/// `limits` after a `docker update`.
pub fn updated(limits: Limits, resources_json: &[u8]) -> Result<Limits> {
    apply(limits, &serde_json::from_slice(resources_json).context("cannot understand the new limits")?)
}

/// The same for a container of a pod.
pub fn updated_in_pod(limits: Limits, resources_json: &[u8]) -> Result<Limits> {
    apply_in_pod(
        limits,
        &mut serde_json::from_slice(resources_json).context("cannot understand the new limits")?,
    )
}

/// A pod's containers are weighed against each other. What the kubelet sets by itself of the node's
/// processors, swap and huge pages is about no process of the guest.
pub fn apply_in_pod(mut limits: Limits, resources: &mut Resources) -> Result<Limits> {
    let Resources { cpu, rest, .. } = resources;
    if cpu.shares != 0 {
        limits.cpu_weight = 1 + (cpu.shares.clamp(2, MOST_SHARES) - 2) * 9999 / (MOST_SHARES - 2);
    }
    (cpu.shares, cpu.cpus, cpu.mems) = Default::default();
    rest.remove("unified");
    let pages = rest.remove("hugepageLimits").unwrap_or_default();
    ensure!(
        pages.as_array().into_iter().flatten().all(|pages| pages["limit"] == 0),
        "the guest has no huge pages; leave out the hugepages limits"
    );
    apply(limits, resources)
}

/// In `resources`, zero leaves a limit as it is, and a negative one removes it.
pub fn apply(mut limits: Limits, Resources { memory, cpu, pids, rest, .. }: &Resources) -> Result<Limits> {
    ensure!(
        [0, DEFAULT_SHARES].contains(&cpu.shares),
        "a VM's container has no neighbours to be weighed against; leave out --cpu-shares, and use --cpus"
    );
    ensure!(
        cpu.cpus.is_empty() && cpu.mems.is_empty(),
        "a VM's processors and memory are not the host's; leave out --cpuset-cpus and --cpuset-mems, and use --cpus"
    );
    let others = [("memory.", &memory.rest), ("cpu.", &cpu.rest), ("", rest)];
    if let Some(field) =
        others.into_iter().find_map(|(prefix, rest)| first_set(rest, prefix, &["memory.swap"]))
    {
        bail!(
            "the limit {field} is not supported; a VM takes --memory, --memory-reservation, --cpus and --pids-limit"
        );
    }
    for (limit, value) in [
        (&mut limits.memory_bytes, memory.limit),
        (&mut limits.reserved_memory_bytes, memory.reservation),
        (&mut limits.cpu_quota, cpu.quota),
        (&mut limits.cpu_period, cpu.period),
        (
            &mut limits.processes,
            pids.as_ref().map_or(0, |pids| if pids.limit == 0 { -1 } else { pids.limit }),
        ),
    ] {
        if value != 0 {
            *limit = value.try_into().unwrap_or(0);
        }
    }
    Ok(limits)
}

impl Sizes {
    /// Grown, where need be, to hold `limits`.
    pub fn holding(self, limits: &Limits) -> Self {
        let clamp = |number: u64| number.try_into().unwrap_or(u32::MAX);
        let mib = limits.memory_bytes.div_ceil(1 << 20);
        let period = if limits.cpu_period == 0 { DEFAULT_PERIOD } else { limits.cpu_period };
        let vcpus = self.vcpus.max(clamp(limits.cpu_quota.div_ceil(period)));
        let spare = LEAST_SPARE_MIB.max(u64::from(self.disk_mib) / DISK_PER_MEMORY);
        let devices = u64::from(self.devices_mib) + VCPU_MIB * u64::from(vcpus.saturating_sub(1));
        let memory_mib = if mib == 0 {
            0
        } else {
            u64::from(LEAST_VM_MIB).max(mib + mib / 32 + OVERHEAD_MIB + spare + devices)
        };
        Self { memory_mib: self.memory_mib.max(clamp(memory_mib)), vcpus, ..self }
    }

    pub fn with_disks(self, layers: usize, volumes: usize) -> Self {
        let mib = |count: usize, each: u32| each.saturating_mul(count.try_into().unwrap_or(u32::MAX));
        Self {
            devices_mib: mib(layers.saturating_sub(1), LAYER_MIB).saturating_add(mib(volumes, VOLUME_MIB)),
            ..self
        }
    }

    pub fn require_room_for(self, limits: &Limits) -> Result<()> {
        let needed = self.holding(limits);
        for (has, needs, unit, annotation) in
            [(self.memory_mib, needed.memory_mib, "MiB", MEMORY), (self.vcpus, needed.vcpus, "vCPUs", VCPUS)]
        {
            ensure!(
                has == needs,
                "this limit needs a VM of {needs} {unit}, and a running VM cannot grow from {has}; stop the container, update it and start it, or give it room in advance with the annotation {annotation}"
            );
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNSET: Sizes = Sizes { memory_mib: 0, vcpus: 0, disk_mib: 64, devices_mib: 0 };

    fn after(limits: &Limits, json: &str) -> Limits {
        updated(limits.clone(), json.as_bytes()).unwrap()
    }

    #[test]
    fn an_update_changes_only_what_it_names() {
        let first = after(
            &Limits::default(),
            r#"{"memory":{"limit":9,"swap":18},"cpu":{"quota":5},"pids":{"limit":3}}"#,
        );
        assert_eq!(first, Limits { memory_bytes: 9, cpu_quota: 5, processes: 3, ..Limits::default() });
        assert_eq!(
            after(&first, r#"{"memory":{"limit":0},"cpu":{"shares":0,"quota":0},"blockIO":{"weight":0}}"#),
            first
        );
        assert_eq!(
            after(&first, r#"{"memory":{"limit":-1},"cpu":{"quota":-1},"pids":{"limit":0}}"#),
            Limits::default()
        );
    }

    #[test]
    fn a_vm_holds_its_own_limits_and_no_larger() {
        let limits = Limits { memory_bytes: 1200 << 20, cpu_quota: 150_000, ..Limits::default() };
        let sizes = UNSET.holding(&limits);
        assert_eq!((sizes.memory_mib, sizes.vcpus), (1317, 2));
        assert_eq!(Sizes { disk_mib: 16384, ..UNSET }.holding(&limits).memory_mib, 1317 + 96);
        assert_eq!(UNSET.with_disks(5, 2).holding(&limits).memory_mib, 1317 + 12 + 64);
        assert_eq!(UNSET.holding(&Limits::default()), UNSET);
        assert!(sizes.require_room_for(&limits).is_ok());
        for larger in [r#"{"memory":{"limit":9223372036854775807}}"#, r#"{"cpu":{"quota":200001}}"#] {
            assert!(sizes.require_room_for(&after(&limits, larger)).is_err());
        }
    }
}

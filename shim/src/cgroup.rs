//! The host's cgroup around a sandbox.

use std::path::Path;

use tcx_hardware::cgroup::{CgroupPath, MOUNT};

/// The pod's own memory limit in bytes, given its sandbox's `cgroupsPath`. `None` if it is unlimited
/// or unknown.
pub fn parents_memory_limit(cgroups_path: &str) -> Option<u64> {
    CgroupPath::parse(cgroups_path).ok()?.parents_memory_limit(Path::new(MOUNT))
}

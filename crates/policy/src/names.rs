//! Names and paths that are safe to hand to the guest's kernel.

use tcx_pki::{Result, require};

/// The kernel's settings that a container may have under runc: those of its own namespaces.
const SYSCTL_PREFIXES: [&str; 2] = ["net.", "fs.mqueue."];
const KERNEL_SYSCTLS: &str = "domainname msgmax msgmnb msgmni sem shmall shmmax shmmni shm_rmid_forced";

/// Whether `name` is up to `longest` letters, digits, '.', '_' and '-'.
pub fn is_plain_name(name: &str, longest: usize) -> bool {
    name.len() <= longest && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// Whether `name` can be a host name, which the host always chooses.
pub fn is_host_name(name: &str) -> bool {
    is_plain_name(name, 64)
}

pub fn check_mount_point(what: &str, path: &str) -> Result<()> {
    let is_plain = path
        .strip_prefix('/')
        .is_some_and(|rest| rest.split('/').all(|part| !matches!(part, "" | "." | "..")));
    require!(
        is_plain && !matches!(path, "/dev" | "/proc" | "/sys"),
        Malformed,
        "{what} cannot be at {path:?}; give a plain absolute path, and not /, /dev, /proc or /sys"
    );
    Ok(())
}

pub(crate) fn check_sysctl(name: &str) -> Result<()> {
    let is_kernels =
        name.strip_prefix("kernel.").is_some_and(|rest| KERNEL_SYSCTLS.split(' ').any(|known| known == rest));
    require!(
        is_plain_name(name, 128)
            && (is_kernels || SYSCTL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))),
        Malformed,
        "a container cannot set {name:?}; it may set net.*, fs.mqueue.*, and of kernel.*: {KERNEL_SYSCTLS}"
    );
    Ok(())
}

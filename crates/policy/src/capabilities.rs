//! Linux capabilities.

use std::collections::BTreeSet;

use tcx_pki::{Result, require};

const ALL: &str = "CHOWN DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID KILL SETGID SETUID SETPCAP LINUX_IMMUTABLE \
    NET_BIND_SERVICE NET_BROADCAST NET_ADMIN NET_RAW IPC_LOCK IPC_OWNER SYS_MODULE SYS_RAWIO SYS_CHROOT SYS_PTRACE \
    SYS_PACCT SYS_ADMIN SYS_BOOT SYS_NICE SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG MKNOD LEASE AUDIT_WRITE AUDIT_CONTROL \
    SETFCAP MAC_OVERRIDE MAC_ADMIN SYSLOG WAKE_ALARM BLOCK_SUSPEND AUDIT_READ PERFMON BPF CHECKPOINT_RESTORE";

const DOCKER_DEFAULT: &str = "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID SETFCAP SETPCAP \
    NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE";

/// With `SYS_PTRACE` it can seize the runtime, which enters its PID namespace before giving up its privileges.
const ESCAPING: &str = "SYS_ADMIN SYS_RAWIO SYS_MODULE SYS_BOOT SYS_PTRACE BPF PERFMON DAC_READ_SEARCH";

fn set(names: &str) -> BTreeSet<String> {
    names.split(' ').map(|name| format!("CAP_{name}")).collect()
}

/// What Docker and containerd give a container.
pub fn default_set() -> BTreeSet<String> {
    set(DOCKER_DEFAULT)
}

/// The capabilities that `--cap-add NAME` means.
pub fn parse(name: &str) -> Result<BTreeSet<String>> {
    let upper = name.to_uppercase();
    if upper == "ALL" {
        return Ok(set(ALL));
    }
    let bare = upper.strip_prefix("CAP_").unwrap_or(&upper);
    require!(
        ALL.split(' ').any(|known| known == bare),
        Malformed,
        "{name:?} is not a capability; see capabilities(7)"
    );
    Ok(set(bare))
}

/// Those of `capabilities` with which a container can take over its VM, keys included.
pub fn escaping(capabilities: &BTreeSet<String>) -> Vec<String> {
    set(ESCAPING).intersection(capabilities).cloned().collect()
}

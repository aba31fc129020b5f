//! The spec's mounts: those that every guest has, those that it can be given, and the rest.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail, ensure};
use tcx_policy::Tmpfs;

use super::oci::Mount;

/// The host's files, which are copied in at the start.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct EtcFiles {
    pub resolv_conf: Option<PathBuf>,
    pub hosts: Option<PathBuf>,
    pub hostname: Option<PathBuf>,
}

#[derive(Default)]
pub struct Mounts {
    pub etc: EtcFiles,
    /// Paths that are private to the guest.
    pub volumes: Vec<String>,
    pub tmpfs: BTreeMap<String, Tmpfs>,
}

impl Mounts {
    pub fn sort(all: &[Mount]) -> Result<Self> {
        let mut mounts = Self::default();
        for mount in all {
            let Mount { destination, source, .. } = mount;
            let is_bind = mount.kind == "bind" || mount.has("bind") || mount.has("rbind");
            match (destination.as_str(), if is_bind { "bind" } else { &mount.kind }) {
                ("/proc", "proc")
                | ("/sys", "sysfs")
                | ("/sys/fs/cgroup", "cgroup" | "cgroup2")
                | ("/dev/pts", "devpts")
                | ("/dev/mqueue", "mqueue") => {}
                ("/dev", "tmpfs") if mount.has("size=65536k") => {}
                _ if mount.is_containerds_run() => {}
                ("/etc/resolv.conf", "bind") => mounts.etc.resolv_conf = Some(source.clone()),
                ("/etc/hosts", "bind") => mounts.etc.hosts = Some(source.clone()),
                ("/etc/hostname", "bind") => mounts.etc.hostname = Some(source.clone()),
                (path, "tmpfs") => {
                    let tmpfs: Tmpfs = mount.options.join(",").parse()?;
                    if path != Tmpfs::SHM_PATH || tmpfs != Tmpfs::shm(Tmpfs::DEFAULT_SHM_SIZE) {
                        mounts.tmpfs.insert(path.trim_end_matches('/').into(), tmpfs);
                    }
                }
                (Tmpfs::SHM_PATH, _) => {
                    bail!("a VM cannot share /dev/shm; leave out --ipc, or use --shm-size")
                }
                ("/sbin/docker-init", "bind") => {
                    bail!("--init is not supported yet; put an init in the image")
                }
                (_, "bind") => match volume_name(source) {
                    Some(name) if is_anonymous(name) => {
                        ensure!(
                            !mount.has("ro") && !mount.has("rro"),
                            "a read-only volume ({destination}) is not supported yet"
                        );
                        mounts.volumes.push(destination.clone());
                    }
                    Some(name) => bail!(
                        "named volumes ({name} at {destination}) are not supported yet; `-v {destination}` gives one that is private to the VM"
                    ),
                    None => bail!(
                        "bind mounts ({} at {destination}) are not supported yet; put the files in the image",
                        source.display()
                    ),
                },
                (_, kind) => bail!(
                    "{kind} mounts ({destination}) are not supported yet; `-v {destination}` gives a volume that is private to the VM"
                ),
            }
        }
        mounts.volumes.sort();
        Ok(mounts)
    }
}

impl Mount {
    /// containerd's default spec has this mount, and Docker's has not.
    pub fn is_containerds_run(&self) -> bool {
        self.destination == "/run"
            && self.kind == "tmpfs"
            && self.options == ["nosuid", "strictatime", "mode=755", "size=65536k"]
    }

    fn has(&self, option: &str) -> bool {
        self.options.iter().any(|present| present == option)
    }
}

/// Docker keeps a volume's files in `volumes/NAME/_data`.
fn volume_name(source: &Path) -> Option<&str> {
    let volume = source.parent().filter(|_| source.ends_with("_data"))?;
    volume
        .file_name()
        .filter(|_| volume.parent().is_some_and(|volumes| volumes.ends_with("volumes")))?
        .to_str()
}

fn is_anonymous(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit())
}

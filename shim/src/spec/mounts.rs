//! The spec's mounts: those that every guest has, those that it can be given, and the rest.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use tcx_policy::Tmpfs;

use super::oci::Mount;

/// The guest always sees the host's later mounts, and the host never sees the guest's.
const BIND_OPTIONS: [&str; 10] =
    ["bind", "rbind", "ro", "rro", "rw", "nodev", "private", "rprivate", "slave", "rslave"];

/// The host's files, which are copied in.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct EtcFiles {
    pub resolv_conf: Option<PathBuf>,
    pub hosts: Option<PathBuf>,
    pub hostname: Option<PathBuf>,
}

/// A file or directory of the host's, which is served.
#[derive(Debug, PartialEq, Eq)]
pub struct Bind {
    pub source: PathBuf,
    pub is_writable: bool,
    pub is_recursive: bool,
}

#[derive(Default)]
pub struct Mounts {
    pub etc: EtcFiles,
    /// Paths that are private to the guest.
    pub volumes: Vec<String>,
    pub tmpfs: BTreeMap<String, Tmpfs>,
    pub binds: BTreeMap<String, Bind>,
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
                (path, "bind") => mounts.add_bind(path.trim_end_matches('/'), mount)?,
                (_, kind) => bail!(
                    "a VM cannot mount {kind} ({destination}); mount it on the host, and use a bind mount"
                ),
            }
        }
        mounts.volumes.sort();
        Ok(mounts)
    }

    fn add_bind(&mut self, path: &str, mount: &Mount) -> Result<()> {
        if let Some(option) = mount.options.iter().find(|option| !BIND_OPTIONS.contains(&option.as_str())) {
            bail!("a VM's bind mount ({path}) cannot be {option}; leave that option out");
        }
        let is_writable = mount.is_writable();
        if is_writable && (mount.is_images || volume_name(&mount.source).is_some_and(is_anonymous)) {
            self.volumes.push(path.into());
        } else {
            let bind = Bind { source: mount.source.clone(), is_writable, is_recursive: !mount.has("bind") };
            self.binds.insert(path.into(), bind);
        }
        Ok(())
    }
}

impl EtcFiles {
    /// Docker keeps them in `containers/ID`, until it removes the container.
    pub fn dockers_directory(&self, id: &str) -> Option<PathBuf> {
        let mut directories = [&self.hostname, &self.hosts, &self.resolv_conf]
            .into_iter()
            .flatten()
            .filter_map(|file| file.parent());
        directories
            .find(|directory| directory.ends_with(Path::new("containers").join(id)))
            .map(Path::to_owned)
    }
}

impl Mount {
    /// containerd's default spec has this mount, and Docker's has not.
    pub fn is_containerds_run(&self) -> bool {
        self.destination == "/run"
            && self.kind == "tmpfs"
            && self.options == ["nosuid", "strictatime", "mode=755", "size=65536k"]
    }

    pub fn is_writable(&self) -> bool {
        !self.has("ro") && !self.has("rro")
    }

    pub fn has(&self, option: &str) -> bool {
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

//! The cgroup that a VM's caller chose for its processes. It has no limits of its own: its parent's hold.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use tcx_hardware::cgroup::{CgroupPath, MOUNT, hierarchies};
use tcx_pki::{Result, refusal, require};

use crate::error::During;

/// A cgroup is busy for a moment after its last process has ended.
const DRAINING: Duration = Duration::from_secs(2);

/// Makes the cgroup in every hierarchy, and opens each `cgroup.procs`.
pub fn create(name: &str) -> Result<Vec<File>> {
    let path = CgroupPath::parse(name)?;
    let roots = hierarchies(Path::new(MOUNT)).during(format_args!("list {MOUNT}"))?;
    require!(!roots.is_empty(), Unsupported, "the Host Service finds no cgroups; mount them at {MOUNT}");
    let create = |root: &PathBuf| {
        create_in(root, path.relative()).map_err(|e| {
            refusal!(
                Internal,
                "the Host Service cannot make the cgroup {}: {e}; it must be able to write in {MOUNT}",
                root.join(path.relative()).display()
            )
        })
    };
    roots.iter().map(create).collect()
}

/// Removes it, and not its parents, which others may be about to use.
pub async fn remove(name: &str) {
    let (Ok(path), Ok(roots)) = (CgroupPath::parse(name), hierarchies(Path::new(MOUNT))) else { return };
    let deadline = Instant::now() + DRAINING;
    for dir in roots.iter().map(|root| root.join(path.relative())) {
        while let Err(e) = fs::remove_dir(&dir) {
            if e.kind() != ErrorKind::ResourceBusy || Instant::now() > deadline {
                if e.kind() != ErrorKind::NotFound {
                    tracing::error!("cannot remove {}: {e}", dir.display());
                }
                break;
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

fn create_in(root: &Path, relative: &Path) -> io::Result<File> {
    let mut parent = root.to_owned();
    for name in relative {
        let dir = parent.join(name);
        match fs::create_dir(&dir) {
            Err(e) if e.kind() != ErrorKind::AlreadyExists => return Err(e),
            _ => inherit_cpuset(&parent, &dir)?,
        }
        parent = dir;
    }
    File::options().write(true).open(parent.join("cgroup.procs"))
}

/// Under version 1 a cpuset begins empty, and takes no process until it is filled.
fn inherit_cpuset(parent: &Path, dir: &Path) -> io::Result<()> {
    if dir.join("cgroup.controllers").exists() {
        return Ok(());
    }
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if fs::read(dir.join(file)).is_ok_and(|set| set.trim_ascii().is_empty()) {
            fs::write(dir.join(file), fs::read(parent.join(file))?)?;
        }
    }
    Ok(())
}

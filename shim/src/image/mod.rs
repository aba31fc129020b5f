//! From the root file system that containerd gives, to disks for the guest.

mod local;
mod overlay;
mod sealed;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use containerd_shim_protos::api::Mount;
use rustix::{io::Errno, mount::UnmountFlags};

pub use self::{
    local::{convert, count_layers, disk_of},
    sealed::Sealed,
};

/// Mounts what containerd asks for at the bundle's `rootfs`, and gives the root's real path.
/// Docker asks for nothing, and names a root that it has mounted itself.
pub async fn mount(bundle: &Path, root: &Path, mounts: &[Mount]) -> Result<PathBuf> {
    for mount in mounts {
        containerd_shim::util::mount_rootfs(mount, bundle.join("rootfs"))
            .await
            .context("cannot mount the container's root")?;
    }
    bundle
        .join(root)
        .canonicalize()
        .with_context(|| format!("cannot find the container's root {}", root.display()))
}

pub fn unmount(bundle: &Path) -> Result<()> {
    loop {
        match rustix::mount::unmount(bundle.join("rootfs"), UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(errno) => return Err(errno).context("cannot unmount the container's root"),
        }
    }
}

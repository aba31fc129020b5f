//! A volume's file system: the smallest one, from the verified root, which the kernel then grows.
//!
//! A block that was never written has no valid tag, and fails to read. So all that ext4 reads first is written first.

use std::{
    fs::{self, File, Metadata, Permissions},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{FileExt, MetadataExt, PermissionsExt, chown},
    },
    path::PathBuf,
};

use rustix::mount::{MountFlags, UnmountFlags, mount_bind};
use tcx_layer::{BLOCK, volume::MIB};
use tcx_pki::Name;
use tcx_policy::{User, volumes::Mount};

use crate::linux::{
    checked,
    writable::{self, open},
};

/// The blank's tables and journal lie within these. `guest-image/blank-disks` checks that.
const METADATA_MIB: u64 = 18;
/// The blocks whose descriptors share one block.
const META_GROUP: u64 = 128 * 32768;
/// In the superblock, at byte 1024.
const BLOCK_COUNT: u64 = 1024 + 4;
/// _IOW('f', 16, __u64)
const RESIZE: libc::c_ulong = 0x4008_6610;
/// _IOR('X', 125, __u32)
const SHUT_DOWN: libc::c_ulong = 0x8004_587d;
const WITHOUT_FLUSHING: u32 = 2;
const FLAGS: MountFlags = MountFlags::NOATIME.union(MountFlags::NODEV);

pub fn directory(volume: &Name) -> PathBuf {
    format!("/run/volumes/{volume}").into()
}

pub fn format(device: &str) -> io::Result<()> {
    let (file, zeros) = (open(device)?, vec![0; MIB as usize]);
    (0..METADATA_MIB).try_for_each(|at| file.write_all_at(&zeros, at * MIB))?;
    writable::format(device, "volume")
}

/// Databases want an empty directory.
pub fn finish_format(volume: &Name) -> io::Result<()> {
    fs::remove_dir(directory(volume).join("lost+found"))
}

pub fn mount(device: &str, volume: &Name) -> io::Result<File> {
    fs::create_dir_all(directory(volume))?;
    rustix::mount::mount(device, directory(volume), "ext4", FLAGS, c"errors=remount-ro")?;
    File::open(directory(volume))
}

pub fn try_out(device: &str, volume: &Name) -> io::Result<()> {
    fs::create_dir_all(directory(volume))?;
    rustix::mount::mount(device, directory(volume), "ext4", FLAGS | MountFlags::RDONLY, None)?;
    Ok(rustix::mount::unmount(directory(volume), UnmountFlags::empty())?)
}

pub fn unmount(volume: &Name) {
    let _ = rustix::mount::unmount(directory(volume), UnmountFlags::DETACH);
}

pub fn grow(root: &File, device: &str, bytes: u64) -> io::Result<()> {
    let (device, wanted, mut count) = (open(device)?, bytes / BLOCK, [0; 4]);
    device.read_exact_at(&mut count, BLOCK_COUNT)?;
    let present = u64::from(u32::from_le_bytes(count));
    if wanted <= present {
        return Ok(());
    }
    // The kernel reads the last block, and each new block of descriptors.
    for block in
        (present.next_multiple_of(META_GROUP)..wanted).step_by(META_GROUP as usize).chain([wanted - 1])
    {
        device.write_all_at(&[0; BLOCK as usize], block * BLOCK)?;
    }
    device.sync_all()?;
    // SAFETY: this request reads one u64, which outlives the call.
    checked(unsafe { libc::ioctl(root.as_raw_fd(), RESIZE, &raw const wanted) })
}

/// From now on every access fails, and nothing more is written.
pub fn shut_down(root: &File) -> io::Result<()> {
    let how = WITHOUT_FLUSHING;
    // SAFETY: this request reads one u32, which outlives the call.
    checked(unsafe { libc::ioctl(root.as_raw_fd(), SHUT_DOWN, &raw const how) })
}

/// Mounts it at the new path `at`. An untouched one becomes like the image's directory, and else than root's, the user's.
pub fn bind(mount: &Mount, at: &str, images: Option<Metadata>, user: &User) -> io::Result<()> {
    let root = directory(&mount.volume);
    let found = fs::metadata(&root)?;
    let is_untouched = (found.uid(), found.gid(), found.mode() & 0o7777) == (0, 0, 0o755);
    if is_untouched && !mount.read_only && fs::read_dir(&root)?.next().is_none() {
        let like = images.unwrap_or(found);
        let (uid, gid) = if like.uid() == 0 { (user.uid, user.gid) } else { (like.uid(), like.gid()) };
        chown(&root, Some(uid), Some(gid))?;
        fs::set_permissions(&root, like.permissions())?;
    }
    let found = fs::metadata(&root)?;
    if mount.group.is_some_and(|group| group != found.gid()) && !mount.read_only {
        chown(&root, None, mount.group)?;
        fs::set_permissions(&root, Permissions::from_mode(found.mode() | 0o2070))?;
    }
    fs::create_dir(at)?;
    Ok(mount_bind(root, at)?)
}

//! Mounting a file or directory that the host serves.

use std::{
    fs::{self, File},
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use rustix::{
    fs::{CWD, FileType, fstat},
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, fsconfig_create, fsconfig_set_flag,
        fsconfig_set_string, fsmount, fsopen, move_mount,
    },
};
use tcx_policy::Share;

/// Only memory maps are cached, so each side sees the other's changes at once. The guest checks
/// permissions itself, and a file of the host's can carry no capability.
const OPTIONS: [(&str, &str); 7] = [
    ("source", "host"),
    ("trans", "fd"),
    ("version", "9p2000.L"),
    ("access", "client"),
    ("cache", "mmap"),
    ("msize", "262144"),
    // Seconds between tries of a lock that another VM holds.
    ("locktimeout", "1"),
];

pub fn mount((connection, share): &(OwnedFd, Share), at: &str) -> io::Result<()> {
    let context = fsopen("9p", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let descriptor = connection.as_raw_fd().to_string();
    for (name, value) in OPTIONS.into_iter().chain(["rfdno", "wfdno"].map(|name| (name, descriptor.as_str())))
    {
        fsconfig_set_string(&context, name, value)?;
    }
    for flag in ["noxattr", "directio"] {
        fsconfig_set_flag(&context, flag)?;
    }
    fsconfig_create(&context)?;
    // crun sets the other flags afresh.
    let mut attributes = MountAttrFlags::MOUNT_ATTR_NODEV;
    attributes.set(MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW, !share.trusted);
    let mount = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?;
    // A link here would have the container given whichever of the guest's files the host likes.
    match FileType::from_raw_mode(fstat(&mount)?.st_mode) {
        FileType::Directory => fs::create_dir(at)?,
        FileType::RegularFile => drop(File::create_new(at)?),
        _ => return Err(io::Error::other("it is neither a directory nor a regular file")),
    }
    Ok(move_mount(mount, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

//! A pod's `emptyDir`s, which outlast its containers and never leave the guest in the clear.

use std::{
    ffi::CString,
    fs::{self, File, Permissions},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{PermissionsExt, chown},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, FileType, Mode, OFlags, ResolveFlags, fchmod, fstat, mkdirat, openat2},
    io::Errno,
    mount::{MountFlags, MoveMountFlags, OpenTreeFlags, mount, move_mount, open_tree},
};
use tcx_policy::pod::Scratch;

use super::writable;

/// Makes the volume if need be, and mounts it, or the part of it that is asked for, at the new path `at`.
pub fn bind(scratch: &Scratch, at: &str) -> io::Result<()> {
    let part = open_part(&File::open(volume(scratch)?)?, scratch.sub_path.as_ref())?;
    match FileType::from_raw_mode(fstat(&part)?.st_mode) {
        FileType::Directory => fs::create_dir(at)?,
        _ => drop(File::create_new(at)?),
    }
    // By its descriptor: a container may be changing the path.
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    Ok(move_mount(open_tree(&part, "", flags)?, "", CWD, at, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn volume(Scratch { volume, memory, group, .. }: &Scratch) -> io::Result<String> {
    let path = format!("{}/volume-{volume}", writable::DIRECTORY);
    match fs::create_dir(&path) {
        Err(e) if e.kind() == io::ErrorKind::AlreadyExists => return Ok(path),
        made => made?,
    }
    let prepare = || {
        if let Some(size) = memory {
            mount("tmpfs", &path, "tmpfs", MountFlags::NODEV, &*CString::new(format!("size={size}"))?)?;
        }
        chown(&path, None, *group)?;
        let special = if group.is_some() { 0o2000 } else { 0 } | if memory.is_some() { 0o1000 } else { 0 };
        fs::set_permissions(&path, Permissions::from_mode(special | 0o777))
    };
    prepare().inspect_err(|_| drop(fs::remove_dir(&path)))?;
    Ok(path)
}

/// What is missing is made, as directories like the volume. No link leads out of it.
fn open_part(volume: &File, path: &Path) -> io::Result<OwnedFd> {
    let within = ResolveFlags::BENEATH | ResolveFlags::NO_MAGICLINKS;
    let open = |path: &Path, flags| openat2(volume, path, flags | OFlags::CLOEXEC, Mode::empty(), within);
    let (mode, mut so_far) = (Mode::from_raw_mode(fstat(volume)?.st_mode), PathBuf::from("."));
    for part in path {
        let parent = open(&so_far, OFlags::PATH | OFlags::DIRECTORY)?;
        so_far.push(part);
        match open(&so_far, OFlags::PATH) {
            Err(Errno::NOENT) => {
                mkdirat(parent, part, mode)?;
                fchmod(open(&so_far, OFlags::DIRECTORY | OFlags::NOFOLLOW)?, mode)?;
            }
            found => drop(found?),
        }
    }
    Ok(open(&so_far, OFlags::PATH)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sub_path_is_made_and_never_leaves_its_volume() {
        let home = tempfile::tempdir().unwrap();
        let at = |path: &str| home.path().join(path);
        fs::create_dir(at("volume")).unwrap();
        let open = |path: &str| open_part(&File::open(at("volume")).unwrap(), path.as_ref());
        for (link, target) in [("up", ".."), ("root", "/"), ("inner", "a/b")] {
            std::os::unix::fs::symlink(target, at("volume").join(link)).unwrap();
        }
        assert!(open("a/b").is_ok() && open("inner/c").is_ok() && at("volume/a/b/c").is_dir());
        for path in ["up", "up/new", "root", "../new", "a/../../new", "/tmp"] {
            assert!(open(path).is_err(), "{path}");
        }
        assert!(!at("new").exists());
    }
}

//! A container's root: its layers under a directory of the writable disk.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::{MetadataExt, chown},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, mkdirat, openat2},
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
        fsconfig_set_string, fsmount, fsopen, move_mount, unmount,
    },
};
use tcx_pki::{Name, Result};
use tcx_policy::{Share, User};

use super::{Doing, share, writable};

const MAX_ACCOUNTS: u64 = 8 << 20;

pub struct Rootfs {
    /// The OCI bundle, in memory.
    pub bundle: String,
    pub path: String,
    /// Where each of the host's shares is mounted.
    pub shares: Vec<String>,
    /// By the container's name in the grant, by which a later VM finds them.
    changes: String,
}

impl Rootfs {
    /// `lower` is topmost first.
    pub fn mount(number: u64, name: &Name, lower: &[String], shares: &[(OwnedFd, Share)]) -> Result<Self> {
        let bundle = format!("/run/bundles/{number}");
        let rootfs = Self {
            path: format!("{bundle}/rootfs"),
            shares: (0..shares.len()).map(|share| format!("{bundle}/share{share}")).collect(),
            bundle,
            changes: format!("{}/changes-{name}", writable::DIRECTORY),
        };
        rootfs.stack(lower).inspect_err(|_| rootfs.remove()).doing("stack the image's layers")?;
        let mounted =
            shares.iter().zip(&rootfs.shares).try_for_each(|(connection, at)| share::mount(connection, at));
        mounted.inspect_err(|_| rootfs.remove()).doing("mount the host's files")?;
        Ok(rootfs)
    }

    pub fn user(&self, user: &str) -> Result<User> {
        User::resolve(user, &self.read("/etc/passwd")?, &self.read("/etc/group")?)
    }

    /// Makes a directory in the container, if need be, and gives its path outside.
    pub fn directory(&self, path: &str) -> Result<String> {
        let make = || -> io::Result<PathBuf> {
            let mut so_far = PathBuf::from("/");
            for part in Path::new(path).iter().skip(1) {
                match mkdirat(self.open(&so_far, OFlags::PATH | OFlags::DIRECTORY)?, part, Mode::from(0o755))
                {
                    Ok(()) | Err(Errno::EXIST) => so_far.push(part),
                    Err(e) => return Err(e.into()),
                }
            }
            let directory = self.open(&so_far, OFlags::PATH | OFlags::DIRECTORY)?;
            fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd()))
        };
        Ok(make().doing("make the container's working directory or a volume")?.to_string_lossy().into())
    }

    /// What the container wrote stays on the writable disk.
    pub fn remove(&self) {
        let is_gone =
            |path| matches!(unmount(path, UnmountFlags::DETACH), Ok(()) | Err(Errno::INVAL | Errno::NOENT));
        if self.shares.iter().chain([&self.path]).all(is_gone) {
            let _ = fs::remove_dir_all(&self.bundle);
        }
    }

    fn stack(&self, lower: &[String]) -> io::Result<()> {
        let [upper, work, empty] = ["upper", "work", "empty"].map(|name| format!("{}/{name}", self.changes));
        let is_new = !Path::new(&upper).exists();
        [&self.path, &upper, &work, &empty].into_iter().try_for_each(fs::create_dir_all)?;
        // The root directory itself is always the upper one.
        if let Some(top) = lower.first().filter(|_| is_new).map(fs::metadata).transpose()? {
            chown(&upper, Some(top.uid()), Some(top.gid()))?;
            fs::set_permissions(&upper, top.permissions())?;
        }

        let overlay = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
        for directory in lower.iter().chain(lower.is_empty().then_some(&empty)) {
            fsconfig_set_string(&overlay, "lowerdir+", directory)?;
        }
        fsconfig_set_string(&overlay, "upperdir", upper)?;
        fsconfig_set_string(&overlay, "workdir", work)?;
        fsconfig_create(&overlay)?;
        let mount = fsmount(&overlay, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        Ok(move_mount(mount, "", CWD, &self.path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
    }

    /// An account file. The image may have a device or a FIFO there, which the agent must not open.
    fn read(&self, path: &str) -> Result<String> {
        let read = || -> io::Result<String> {
            let found = match self.open(Path::new(path), OFlags::PATH) {
                Err(e) if matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
                    return Ok(String::new());
                }
                found => File::from(found?),
            };
            let mut bytes = Vec::new();
            if found.metadata()?.is_file() {
                File::open(format!("/proc/self/fd/{}", found.as_raw_fd()))?
                    .take(MAX_ACCOUNTS)
                    .read_to_end(&mut bytes)?;
            }
            Ok(String::from_utf8_lossy(&bytes).into())
        };
        read().doing(&format!("read the image's {path}"))
    }

    /// Resolves `path` as the container would: no link leads out of its root.
    fn open(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        Ok(openat2(File::open(&self.path)?, path, flags | OFlags::CLOEXEC, Mode::empty(), within)?)
    }
}

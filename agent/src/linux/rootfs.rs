//! A container's root: its layers under a directory of the writable disk.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File, Permissions},
    io::{self, Read, Seek, SeekFrom},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            ffi::OsStringExt,
            fs::{MetadataExt, PermissionsExt, chown},
        },
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{CWD, Mode, OFlags, ResolveFlags, mkdirat, openat2, readlinkat},
    io::Errno,
    mount::{
        FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, UnmountFlags, fsconfig_create,
        fsconfig_set_string, fsmount, fsopen, mount_bind, move_mount, unmount,
    },
};
use tcx_pki::{Result, require};
use tcx_policy::{Plan, User, pod::Copied};
use tcx_proto::{agent::Fill, required};

use super::{Doing, copy, scratch, share, volume, writable};

const MAX_ACCOUNTS: u64 = 8 << 20;
/// As much as the kubelet reads.
const MAX_MESSAGE: u64 = 4096;

pub struct Rootfs {
    /// The OCI bundle, in memory.
    pub bundle: String,
    pub path: String,
    /// Where each of the host's shares is mounted.
    pub shares: Vec<String>,
    /// What is behind each scratch or persistent volume, copy, sealed directory and termination message, by its path.
    pub pods: BTreeMap<String, String>,
    copies: BTreeMap<String, Copied>,
    /// By the container's name in the grant, by which a later VM finds them. In a pod, each run has its own.
    changes: String,
    is_in_pod: bool,
}

impl Rootfs {
    /// `layers` are the directories of the image's, in its order. `fills` are the secret files, and then the host's.
    pub fn mount(
        number: u64,
        plan: &Plan,
        layers: &[String],
        shares: Vec<OwnedFd>,
        fills: [&[Fill]; 2],
    ) -> Result<Self> {
        let bundle = format!("/run/bundles/{number}");
        let changes = match plan.is_in_pod() {
            true => format!("{}/run-{number}", writable::DIRECTORY),
            false => format!("{}/changes-{}", writable::DIRECTORY, plan.name()),
        };
        let volumes = plan.scratch.keys().chain(plan.copies.keys()).chain(plan.persistent().keys());
        let volumes = volumes.chain(plan.directories.keys()).enumerate();
        let volumes = volumes.map(|(volume, path)| (path.clone(), format!("{bundle}/volume{volume}")));
        let rootfs = Self {
            path: format!("{bundle}/rootfs"),
            shares: (0..shares.len()).map(|share| format!("{bundle}/share{share}")).collect(),
            pods: volumes
                .chain(plan.message().map(|path| (path.clone(), format!("{changes}/message"))))
                .collect(),
            copies: plan.copies.clone(),
            bundle,
            changes,
            is_in_pod: plan.is_in_pod(),
        };
        rootfs.furnish(plan, layers, shares, fills).inspect_err(|_| rootfs.remove())?;
        Ok(rootfs)
    }

    fn furnish(
        &self,
        plan: &Plan,
        layers: &[String],
        shares: Vec<OwnedFd>,
        [secrets, fills]: [&[Fill]; 2],
    ) -> Result<()> {
        self.stack(&stacked(plan, layers)).doing("stack the image's layers")?;
        plan.require_no_link_through_hosts(|path| self.link_at(path).doing("follow the image's links"))?;
        for (connection, at) in shares.into_iter().zip(plan.shares.values().copied()).zip(&self.shares) {
            share::mount(&connection, at).doing("mount the host's files")?;
        }
        for (path, &index) in &plan.directories {
            let found = self.open(path.as_ref(), OFlags::PATH | OFlags::DIRECTORY);
            require!(
                !found.is_err_and(|e| e.kind() == io::ErrorKind::NotADirectory),
                Malformed,
                "the image has a file where a sealed directory is to be mounted; seal it with another path for `--mount`"
            );
            let (layer, at) =
                (required(layers.get(index), "layer for a sealed directory")?, &self.pods[path]);
            fs::create_dir(at).and_then(|()| Ok(mount_bind(layer, at)?)).doing("mount a sealed directory")?;
        }
        for (path, volume) in &plan.scratch {
            scratch::bind(volume, &self.pods[path]).doing(&format!("mount the volume {}", volume.volume))?;
        }
        for (path, mount) in plan.persistent() {
            let images = self
                .open(path.as_ref(), OFlags::PATH | OFlags::DIRECTORY)
                .and_then(|found| File::from(found).metadata());
            volume::bind(mount, &self.pods[path], images.ok(), &self.user(&plan.user)?)
                .doing(&format!("mount the volume {}", mount.volume))?;
        }
        if let Some(path) = plan.message() {
            File::create_new(&self.pods[path])
                .and_then(|file| file.set_permissions(Permissions::from_mode(0o666)))
                .doing("make a file for the termination message")?;
        }
        // First, so that no link of the host's is on their way.
        secrets.iter().try_for_each(|files| self.put_secrets(files))?;
        fills.iter().try_for_each(|fill| self.fill(fill))
    }

    pub fn fill(&self, Fill { path, files, .. }: &Fill) -> Result<()> {
        let (at, copied) = required(self.pods.get(path).zip(self.copies.get(path)), "volume")?;
        if copied.secrets.contains_key("") {
            return Ok(());
        }
        let secrets: Vec<_> = copied.secrets.keys().map(String::as_str).collect();
        copy::write(at.as_ref(), files, |name| copied.pinned.contains_key(name), &secrets)
            .doing(&format!("copy files to {path}"))
    }

    pub fn put_secrets(&self, Fill { path, files, .. }: &Fill) -> Result<()> {
        let at = required(self.pods.get(path), "volume")?;
        files
            .iter()
            .try_for_each(|file| copy::put_secret(at.as_ref(), file))
            .doing(&format!("write the secrets in {path}"))
    }

    /// The container can change what is in the file, and cannot replace it.
    pub fn message(&self) -> io::Result<Vec<u8>> {
        let (mut file, mut message) = (File::open(format!("{}/message", self.changes))?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(MAX_MESSAGE)))?;
        file.take(MAX_MESSAGE).read_to_end(&mut message).map(|_| message)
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

    /// But in a pod, what the container wrote stays on the writable disk.
    pub fn remove(&self) {
        let is_gone =
            |path| matches!(unmount(path, UnmountFlags::DETACH), Ok(()) | Err(Errno::INVAL | Errno::NOENT));
        if self.shares.iter().chain(self.pods.values()).chain([&self.path]).all(is_gone) {
            let _ = fs::remove_dir_all(&self.bundle);
            if self.is_in_pod {
                let _ = fs::remove_dir_all(&self.changes);
            }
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
                Err(e) if is_absent(&e) => return Ok(String::new()),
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

    fn link_at(&self, path: &Path) -> io::Result<Option<PathBuf>> {
        let found = match self.open(path, OFlags::PATH | OFlags::NOFOLLOW) {
            Err(e) if is_absent(&e) => return Ok(None),
            found => File::from(found?),
        };
        if !found.metadata()?.is_symlink() {
            return Ok(None);
        }
        Ok(Some(OsString::from_vec(readlinkat(found, "", Vec::new())?.into_bytes()).into()))
    }

    /// Resolves `path` as the container would: no link leads out of its root.
    fn open(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let within = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        Ok(openat2(File::open(&self.path)?, path, flags | OFlags::CLOEXEC, Mode::empty(), within)?)
    }
}

/// Topmost first. Of a layer that comes twice only the upper is stacked: it hides all of the lower one,
/// and overlayfs refuses a directory that is repeated.
fn stacked(plan: &Plan, layers: &[String]) -> Vec<String> {
    let mut lower = Vec::new();
    for (index, layer) in layers.iter().enumerate().rev() {
        if !lower.contains(layer) && !plan.directories.values().any(|own| *own == index) {
            lower.push(layer.clone());
        }
    }
    lower
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

//! Making an EROFS file system with `mkfs.erofs`.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read, Seek},
    os::{
        fd::{AsRawFd, BorrowedFd},
        unix::process::CommandExt,
    },
    process::{ChildStdin, Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    io::{FdFlags, fcntl_setfd},
    process::{Signal, set_parent_process_death_signal},
};

use crate::{
    region::scratch,
    tarfile::{Kind, Writer},
};

/// Marks a directory as hiding the lower layers' directories of its name.
pub const OPAQUE: &[u8] = b"trusted.overlay.opaque";

/// With these, equal input gives equal bytes.
const OPTIONS: [&str; 6] =
    ["--tar=f", "-b4096", "-T0", "--mkfs-time", "-U74637800-0000-4000-8000-000000000000", "--quiet"];

const CURE: &str = "install erofs-utils 1.8 or later, or set TCX_MKFS_EROFS to its mkfs.erofs";

/// Whether a file of this kind keeps an extended attribute. Linux would refuse most of those
/// that are dropped; the rest are instructions to overlayfs, which an image may not give.
pub fn is_kept(kind: &Kind, name: &[u8], value: &[u8]) -> bool {
    match name {
        OPAQUE => *kind == Kind::Directory && value == b"y",
        b"system.posix_acl_access" => !matches!(kind, Kind::Symlink(_)),
        b"system.posix_acl_default" => *kind == Kind::Directory,
        b"user." | b"trusted." | b"security." => false,
        _ if name.starts_with(b"trusted.overlay.") => false,
        _ if name.starts_with(b"user.") => matches!(kind, Kind::File { .. } | Kind::Directory),
        _ => name.starts_with(b"trusted.") || name.starts_with(b"security."),
    }
}

/// A `mkfs.erofs` that is known to be recent enough.
pub struct Mkfs(OsString);

impl Mkfs {
    pub fn find() -> Result<Self> {
        let program = std::env::var_os("TCX_MKFS_EROFS")
            .filter(|path| !path.is_empty())
            .unwrap_or_else(|| tcx_installed::helper("mkfs.erofs").into());
        let help = Command::new(&program)
            .arg("--help")
            .output()
            .with_context(|| format!("cannot run {}; {CURE}", program.display()))?;
        let help = String::from_utf8_lossy(&[help.stdout, help.stderr].concat()).into_owned();
        ensure!(help.contains("--mkfs-time"), "{} is too old; {CURE}", program.display());
        Ok(Self(program))
    }

    /// Fills the empty file `out` with the entries that `fill` writes.
    pub fn build(
        &self,
        out: &File,
        fill: impl FnOnce(&mut Writer<&mut ChildStdin>) -> Result<()>,
    ) -> Result<()> {
        let mut messages = scratch()?;
        let mut child = self
            .command(out)
            .stderr(messages.try_clone()?)
            .spawn()
            .with_context(|| format!("cannot run {}", self.0.display()))?;
        let mut input = child.stdin.take().context("mkfs.erofs has no input")?;
        // A larger pipe only saves context switches.
        let _ = rustix::pipe::fcntl_setpipe_size(&input, 1 << 20);

        let mut writer = Writer::new(&mut input);
        let fed = fill(&mut writer).and_then(|()| Ok(writer.finish()?));
        let hung_up = |error: &anyhow::Error| {
            error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
        };
        if fed.as_ref().is_err_and(|error| !hung_up(error)) {
            // It would spin for ever on input that ends inside a file.
            child.kill()?;
            child.wait()?;
            return fed;
        }
        drop(input);
        let status = child.wait()?;
        if !status.success() {
            let mut text = Vec::new();
            messages.rewind()?;
            messages.take(4096).read_to_end(&mut text)?;
            bail!(
                "mkfs.erofs failed ({status}); check that there is room on the disk: {}",
                String::from_utf8_lossy(&text).trim()
            );
        }
        fed
    }

    fn command(&self, out: &File) -> Command {
        let fd = out.as_raw_fd();
        let mut command = Command::new(&self.0);
        command
            .args(OPTIONS)
            .arg(format!("/proc/self/fd/{fd}"))
            .env_remove("SOURCE_DATE_EPOCH")
            .stdin(Stdio::piped())
            .stdout(Stdio::null());
        // SAFETY: between fork and exec the closure makes two system calls, and neither allocates
        // nor locks. `build` borrows `out` until the child has ended, so `fd` is open in the child.
        unsafe {
            command.pre_exec(move || {
                fcntl_setfd(BorrowedFd::borrow_raw(fd), FdFlags::empty())?;
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            });
        }
        command
    }
}

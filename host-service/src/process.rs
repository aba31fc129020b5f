//! Processes that outlive the Host Service, and that a later one can find again.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::{
    fs::{CWD, Mode, OFlags},
    io::FdFlags,
    process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions},
};
use serde::{Deserialize, Serialize};
use tokio::io::{Interest, unix::AsyncFd};

use crate::user::User;

/// How much of a process's last words is kept.
const LAST_WORDS: usize = 600;

/// Names one process for ever: a pid alone is used again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    boot: String,
    pid: i32,
    started: u64,
}

pub struct Process {
    /// Of a child, it is not used again until [`Self::kill`].
    pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
    /// A FIFO that nobody drains while the process runs, so that it holds a bounded amount.
    stderr: Option<File>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Status(i32),
    Signal(i32),
    /// Only a parent learns how a process ended.
    Unknown,
}

/// A command, and the descriptors that it inherits under their present numbers.
pub struct Launcher {
    pub command: Command,
    inherited: Vec<OwnedFd>,
    directory: Option<File>,
    cgroups: Vec<File>,
}

impl Launcher {
    pub fn new(program: &Path) -> Self {
        let mut command = Command::new(program);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).current_dir("/");
        Self { command, inherited: Vec::new(), directory: None, cgroups: Vec::new() }
    }

    pub fn pass(&mut self, fd: impl Into<OwnedFd>) -> RawFd {
        let fd = fd.into();
        let number = fd.as_raw_fd();
        self.inherited.push(fd);
        number
    }

    /// Starts it in a directory that it could not reach by path.
    pub fn enter(&mut self, directory: &Path) -> io::Result<()> {
        self.directory = Some(File::open(directory)?);
        Ok(())
    }

    /// Starts it in the cgroups whose `cgroup.procs` these are, so that all it allocates is charged there.
    pub fn join(&mut self, cgroups: &[File]) -> io::Result<()> {
        self.cgroups = cgroups.iter().map(File::try_clone).collect::<io::Result<_>>()?;
        Ok(())
    }

    /// Starts it as `user`, in a session of its own. The child writes `NAME.pid` in `dir`
    /// itself, before it executes anything, so it never runs unrecorded.
    pub fn spawn(self, user: User, dir: &Path, name: &str) -> io::Result<Process> {
        let Self { mut command, inherited, directory, cgroups } = self;
        let mut pid_file = File::create_new(pid_path(dir, name))?;
        writeln!(pid_file, "{}", boot_id()?)?;
        rustix::fs::mkfifoat(CWD, stderr_path(dir, name), Mode::RUSR | Mode::WUSR)?;
        let stderr = open_stderr(dir, name)?;
        command
            .uid(user.uid)
            .gid(user.gid)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr.try_clone()?);

        let prepare = move || {
            rustix::process::setsid()?;
            let mut stat = [0; 1024];
            let source =
                rustix::fs::open(c"/proc/self/stat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
            let length = rustix::io::read(source, &mut stat)?;
            pid_file.write_all(&stat[..length])?;
            // It is no longer root, but the kernel asks who opened the file. Zero means the writer.
            cgroups.iter().try_for_each(|mut procs| procs.write_all(b"0"))?;
            if let Some(directory) = &directory {
                rustix::process::fchdir(directory)?;
            }
            inherited.iter().try_for_each(|fd| rustix::io::fcntl_setfd(fd, FdFlags::empty()))?;
            Ok(())
        };
        // SAFETY: `prepare` only makes system calls: it neither allocates nor takes a lock.
        let mut child = unsafe { command.pre_exec(prepare) }.spawn()?;
        let pid = Pid::from_child(&child);
        match open_pidfd(pid) {
            Ok(pidfd) => Ok(Process { pid, pidfd, stderr: Some(stderr) }),
            Err(e) => child.kill().and_then(|()| child.wait()).and(Err(e)),
        }
    }
}

impl Process {
    /// The process that [`Launcher::spawn`] started under this name, if it still exists.
    pub fn recorded(dir: &Path, name: &str) -> Option<Self> {
        let text = fs::read_to_string(pid_path(dir, name)).ok()?;
        let (boot, stat) = text.split_once('\n')?;
        let found = Self::find(&Identity::parse(boot, stat)?)?;
        Some(Self { stderr: open_stderr(dir, name).ok(), ..found })
    }

    pub fn find(identity: &Identity) -> Option<Self> {
        // In this order: the descriptor is of the right process if that one has the pid afterwards.
        let pid = Pid::from_raw(identity.pid)?;
        let pidfd = open_pidfd(pid).ok()?;
        (Identity::of(identity.pid)? == *identity).then_some(Self { pid, pidfd, stderr: None })
    }

    pub async fn ended(&self) -> Ending {
        // This fails only when the runtime is shutting down.
        let _ = self.pidfd.readable().await;
        let Ok(Some(status)) = self.status(WaitIdOptions::NOWAIT) else { return Ending::Unknown };
        status
            .exit_status()
            .map(Ending::Status)
            .or(status.terminating_signal().map(Ending::Signal))
            .unwrap_or(Ending::Unknown)
    }

    /// For a child, and all its threads.
    pub fn set_niceness(&self, niceness: i32) -> io::Result<()> {
        // Where sessions are scheduled as groups, its own niceness counts only within its session.
        let _ = fs::write(format!("/proc/{}/autogroup", self.pid), niceness.to_string());
        match rustix::process::setpriority_pgrp(Some(self.pid), niceness) {
            Err(rustix::io::Errno::SRCH) => Ok(()),
            result => Ok(result?),
        }
    }

    /// For a child.
    pub fn move_to(&self, cgroups: &[File]) -> io::Result<()> {
        cgroups.iter().try_for_each(|mut procs| procs.write_all(self.pid.to_string().as_bytes()))
    }

    /// Returns when the process is gone.
    pub async fn kill(self) {
        // The signal fails if it has ended already, and the reaping if it is not our child.
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
        self.ended().await;
        let _ = self.status(WaitIdOptions::empty());
    }

    /// The end of what it wrote to standard error, on one line.
    pub fn last_words(&self) -> String {
        let mut bytes = Vec::new();
        if let Some(stderr) = &self.stderr {
            // An empty FIFO ends the reading with an error, and what was read is kept.
            let _ = stderr.take(1 << 16).read_to_end(&mut bytes);
        }
        let tail = &bytes[bytes.len().saturating_sub(LAST_WORDS)..];
        String::from_utf8_lossy(tail).split_whitespace().collect::<Vec<_>>().join(" ")
    }

    fn status(&self, options: WaitIdOptions) -> rustix::io::Result<Option<rustix::process::WaitIdStatus>> {
        rustix::process::waitid(
            WaitId::PidFd(self.pidfd.as_fd()),
            WaitIdOptions::EXITED | WaitIdOptions::NOHANG | options,
        )
    }
}

impl Identity {
    pub fn of(pid: i32) -> Option<Self> {
        Self::parse(&boot_id().ok()?, &String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
    }

    /// The pid is the first field of `stat`, and the start time the 22nd. The second is a name
    /// in brackets, which may hold anything.
    fn parse(boot: &str, stat: &str) -> Option<Self> {
        let pid = stat.split(' ').next()?.parse().ok().filter(|&pid| pid > 0)?;
        let started = stat.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()?;
        Some(Self { boot: boot.into(), pid, started })
    }
}

fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

fn open_pidfd(pid: Pid) -> io::Result<AsyncFd<OwnedFd>> {
    let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
    // SAFETY: the `AsyncFd` owns the descriptor, and nothing here replaces or closes it.
    Ok(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?)
}

fn open_stderr(dir: &Path, name: &str) -> io::Result<File> {
    Ok(rustix::fs::open(
        stderr_path(dir, name),
        OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?
    .into())
}

fn pid_path(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.pid"))
}

fn stderr_path(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.stderr"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(dir: &Path, script: &str) -> Process {
        let mut launcher = Launcher::new(Path::new("sh"));
        launcher.command.args(["-c", script]);
        let user = User { uid: rustix::process::getuid().as_raw(), gid: rustix::process::getgid().as_raw() };
        launcher.spawn(user, dir, "child").unwrap()
    }

    #[test]
    fn a_name_cannot_forge_the_start_time() {
        let stat = "42 (a) S 1 2 (b) S 1 42 42 0 -1 4194560 1 0 0 0 0 0 0 0 20 0 1 0 777 1000 2";
        assert_eq!(Identity::parse("b", stat), Some(Identity { boot: "b".into(), pid: 42, started: 777 }));
        assert_eq!(Identity::parse("b", ""), None);
    }

    #[tokio::test]
    async fn a_reused_pid_is_not_the_recorded_process() {
        let ours = Identity::of(std::process::id() as i32).unwrap();
        assert!(Process::find(&ours).is_some());
        assert!(Process::find(&Identity { started: ours.started + 1, ..ours.clone() }).is_none());
        assert!(Process::find(&Identity { boot: "another".into(), ..ours }).is_none());
    }

    #[tokio::test]
    async fn a_child_is_found_again_by_its_record_until_it_is_gone() {
        let dir = tempfile::tempdir().unwrap();
        drop(shell(dir.path(), "exec sleep 60"));
        Process::recorded(dir.path(), "child").unwrap().kill().await;
        assert!(Process::recorded(dir.path(), "child").is_none());
    }

    #[tokio::test]
    async fn a_flood_of_errors_neither_blocks_nor_grows() {
        let dir = tempfile::tempdir().unwrap();
        let child = shell(dir.path(), "yes oops | head -c 1000000 >&2; exit 3");
        assert_eq!(child.ended().await, Ending::Status(3));
        let words = child.last_words();
        assert!(words.contains("oops oops") && words.len() <= LAST_WORDS);
        child.kill().await;
    }
}

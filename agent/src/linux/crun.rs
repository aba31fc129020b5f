//! Running crun.

use std::{
    fs,
    os::{fd::AsRawFd, unix::process::CommandExt},
    process::{Command, Stdio},
    sync::Arc,
};

use rustix::process::Pid;
use seccompiler::BpfProgram;
use tcx_pki::{Refusal, Result, refusal};

use super::{
    Doing, filter,
    reaper::{Reaper, ended},
};

/// With this option, the process that crun starts has the agent's executable at [`OWN_PROGRAM`].
pub const PASS_OWN_PROGRAM: &str = "--preserve-fds=1";
pub const OWN_PROGRAM: &str = "/proc/self/fd/3";

/// What may be said of a failure to anyone, in the words that Docker picks its exit code by.
const CAUSES: [(&str, &str); 6] = [
    ("not found", "executable file not found in the image"),
    ("no such file", "no such file or directory"),
    ("permission denied", "permission denied"),
    ("not permitted", "permission denied"),
    ("is paused", "it is paused; unpause it first"),
    ("input/output error", "input/output error: a layer was changed"),
];

#[derive(Clone)]
pub struct Crun {
    pub reaper: Reaper,
    filter: Arc<BpfProgram>,
}

/// crun's own words, which may quote the container's secret arguments.
pub struct Failure(String);

impl Crun {
    pub fn new() -> Result<Self> {
        Ok(Self {
            reaper: Reaper::start().doing("watch its children")?,
            filter: Arc::new(filter::compile().doing("compile its seccomp filter")?),
        })
    }

    /// Runs crun with `stdio` as its own, which a container that it creates inherits.
    pub async fn run(&self, bundle: &str, arguments: &[&str], stdio: [Stdio; 3]) -> Result<(), Failure> {
        let log = format!("{bundle}/crun.log");
        // It would grow with every refused command, and its last line could be an earlier run's.
        let _ = fs::remove_file(&log);
        let [stdin, stdout, stderr] = stdio;
        let mut command = Command::new("/usr/bin/crun");
        command.args(["--root=/run/crun", "--cgroup-manager=cgroupfs", "--log", &log]).args(arguments);
        command.env_clear().current_dir(bundle).stdin(stdin).stdout(stdout).stderr(stderr);
        let filter = self.filter.clone();
        // SAFETY: between fork and exec the closure makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || filter::apply(&filter)) };

        if arguments.contains(&PASS_OWN_PROGRAM) {
            let program = fs::File::open("/proc/self/exe").map_err(|e| Failure(e.to_string()))?;
            // SAFETY: as above. Descriptor 3 is the runtime's, which the child would close anyway.
            unsafe {
                command.pre_exec(move || match libc::dup2(program.as_raw_fd(), 3) {
                    3 => Ok(()),
                    _ => Err(std::io::Error::last_os_error()),
                })
            };
        }

        let child = command.spawn().map_err(|e| Failure(format!("cannot run crun: {e}")))?;
        drop(command);
        if ended(self.reaper.watch(Pid::from_child(&child))).await == 0 {
            return Ok(());
        }
        let log = fs::read_to_string(log).unwrap_or_default();
        // Each line begins with its time.
        let last = log.lines().last().unwrap_or_default();
        Err(Failure(last.split_once("Z: ").map_or(last, |(_, message)| message).into()))
    }
}

pub fn silent() -> [Stdio; 3] {
    [Stdio::null(), Stdio::null(), Stdio::null()]
}

impl Failure {
    pub fn refusal(self, step: &str, confide: bool) -> Refusal {
        let words = self.0.to_lowercase();
        let cause = CAUSES.iter().find(|(sign, _)| words.contains(sign)).map(|(_, cause)| *cause);
        match (cause, confide) {
            (Some(cause), true) => refusal!(GuestFailed, "cannot {step} the container: {cause} ({})", self.0),
            (Some(cause), false) => refusal!(GuestFailed, "cannot {step} the container: {cause}"),
            (None, true) => refusal!(GuestFailed, "cannot {step} the container: {}", self.0),
            (None, false) => refusal!(
                GuestFailed,
                "cannot {step} the container; to see why, run the unsealed image with the same arguments"
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owner_is_told_crun_s_words() {
        for words in ["executable file `s3cret` not found in $PATH", "s3cret went wrong"] {
            assert!(!Failure(words.into()).refusal("create", false).message.contains("s3cret"));
            assert!(Failure(words.into()).refusal("create", true).message.contains("s3cret"));
        }
    }
}

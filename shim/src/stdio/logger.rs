//! The program behind `binary://`. It reads stdout on descriptor 3 and stderr on 4, and closes 5,
//! or writes to it, when it is ready.

use std::{
    io::{self, PipeReader, PipeWriter, Read},
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use command_fds::{CommandFdExt, FdMapping};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    process::{Pid, Signal, kill_process},
};
use tokio::{
    process::{Child, Command},
    sync::Mutex,
    time::timeout,
};

/// The shim does nothing else meanwhile.
const READY_SECONDS: i64 = 10;
/// How long it has after the end of its input, and then after SIGTERM.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it asks the program to stop.
pub struct Logger(Box<Mutex<Child>>);

pub struct Pipes {
    pub stdout: PipeWriter,
    pub stderr: PipeWriter,
}

impl Logger {
    /// With `must_answer`, closing descriptor 5 without writing is a failure.
    pub fn start(program: &Path, arguments: Vec<String>, must_answer: bool) -> Result<(Self, Pipes)> {
        let ((their_stdout, stdout), (their_stderr, stderr), (ready, their_ready)) =
            (io::pipe()?, io::pipe()?, io::pipe()?);
        // containerd named the container when it started this shim.
        let shim =
            containerd_shim::parse(&std::env::args_os().skip(1).collect::<Vec<_>>()).unwrap_or_default();
        let child = Command::new(program)
            .args(arguments)
            .env_clear()
            .envs([("CONTAINER_ID", shim.id), ("CONTAINER_NAMESPACE", shim.namespace)])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .fd_mappings(vec![
                FdMapping { parent_fd: their_stdout.into(), child_fd: 3 },
                FdMapping { parent_fd: their_stderr.into(), child_fd: 4 },
                FdMapping { parent_fd: their_ready.into(), child_fd: 5 },
            ])?
            .spawn()
            .with_context(|| format!("cannot run the logger {}", program.display()))?;
        let logger = Self(Box::new(Mutex::new(child)));
        await_ready(ready, must_answer)
            .with_context(|| format!("cannot use the logger {}", program.display()))?;
        Ok((logger, Pipes { stdout, stderr }))
    }

    /// Sees the program to its end, once its pipes are closed.
    pub async fn finish(&self) {
        let mut child = self.0.lock().await;
        if timeout(DRAIN_TIMEOUT, child.wait()).await.is_ok() {
            return;
        }
        terminate(&child);
        if timeout(STOP_TIMEOUT, child.wait()).await.is_err() {
            tracing::warn!("the logger did not stop, so it is killed: {:?}", child.kill().await);
        }
    }
}

impl Drop for Logger {
    fn drop(&mut self) {
        terminate(self.0.get_mut());
    }
}

fn await_ready(mut ready: PipeReader, must_answer: bool) -> Result<()> {
    let patience = Timespec { tv_sec: READY_SECONDS, tv_nsec: 0 };
    let events = retry_on_intr(|| poll(&mut [PollFd::new(&ready, PollFlags::IN)], Some(&patience)))?;
    ensure!(events > 0, "it was not ready within {READY_SECONDS} s; it must close descriptor 5 when it is");
    let has_answered = ready.read(&mut [0])? > 0;
    ensure!(
        has_answered || !must_answer,
        "it ended before it was ready; it must write a byte to descriptor 5"
    );
    Ok(())
}

/// A child has an id until it is reaped, so this reaches no other process.
fn terminate(child: &Child) {
    if let Some(pid) = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
        // It may have ended by itself.
        let _ = kill_process(pid, Signal::TERM);
    }
}

//! The process that containerd knows as the container. It holds the host-side network namespace,
//! and ends with the shim.

use std::{
    fs::File,
    io,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};
use tokio::{
    process::{ChildStdin, Command},
    sync::{Mutex, watch},
};

pub const HOLD: &str = "hold";

pub struct Holder {
    pub pid: u32,
    lifeline: Mutex<Option<ChildStdin>>,
    running: watch::Receiver<()>,
}

/// The holder itself: it waits for the end of a pipe that only the shim can write to.
pub fn hold() -> Result<()> {
    // Its name would otherwise be "exe", and that is only cosmetic.
    let _ = rustix::thread::set_name(c"tcx-holder");
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

impl Holder {
    /// In the network namespace at `path`, or else in a fresh one.
    pub fn spawn(path: Option<&Path>) -> Result<Self> {
        let namespace = path.map(open_foreign).transpose()?;
        let enter = move || {
            Ok(match &namespace {
                Some(namespace) => {
                    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
                }
                // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
                None => unsafe { unshare_unsafe(UnshareFlags::NEWNET) },
            }?)
        };
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("containerd-shim-tcx-v2")
            .arg(HOLD)
            .current_dir("/")
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // SAFETY: `enter` makes one system call: it neither allocates nor takes a lock.
        let mut child = unsafe { command.pre_exec(enter) }
            .spawn()
            .context("cannot enter the container's network namespace")?;

        let pid = child.id().context("the namespace's holder ended at once")?;
        let lifeline = Mutex::new(child.stdin.take());
        let (alive, running) = watch::channel(());
        tokio::spawn(async move { drop((child.wait().await, alive)) });
        Ok(Self { pid, lifeline, running })
    }

    pub fn namespace(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.pid).into()
    }

    pub async fn ended(&self) {
        // Nothing is ever sent: this returns when the sender is dropped.
        let _ = self.running.clone().changed().await;
    }

    pub async fn stop(&self) {
        self.lifeline.lock().await.take();
        self.ended().await;
    }
}

/// Joining the host's own namespace to a tap would hand all of its traffic to the guest.
fn open_foreign(path: &Path) -> Result<File> {
    let namespace =
        File::open(path).with_context(|| format!("cannot open the network namespace {}", path.display()))?;
    let is_ours = namespace.metadata()?.ino() == std::fs::metadata("/proc/self/ns/net")?.ino();
    ensure!(!is_ours, "a VM cannot share the host's network namespace; leave out --network host");
    Ok(namespace)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shims_own_namespace_is_refused() {
        assert!(
            open_foreign(Path::new("/proc/self/ns/net")).unwrap_err().to_string().contains("--network host")
        );
    }
}

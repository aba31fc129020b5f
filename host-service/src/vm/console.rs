//! A debug guest's serial console, as a log of bounded size.

use std::{
    fs, io,
    os::unix::net::UnixListener,
    path::{Path, PathBuf},
};

use tcx_pki::Result;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    task::JoinHandle,
};

use crate::{error::During, host::private_directory, socket};

const SOCKET: &str = "console.sock";
const MAX_BYTES: u64 = 4 << 20;
/// How many ended VMs' logs are kept.
const MAX_KEPT: usize = 64;

pub struct Console {
    log: PathBuf,
    copying: JoinHandle<io::Result<()>>,
}

impl Console {
    /// The socket that QEMU is to serve the console on.
    pub fn listen(dir: &Path) -> Result<UnixListener> {
        socket::bind(&dir.join(SOCKET)).during("make the console's socket")
    }

    /// Logs the console of the VM in `dir`, if it has one.
    pub async fn resume(dir: &Path) -> Option<Self> {
        let stream = socket::connect(&dir.join(SOCKET)).await.ok()?;
        let log = dir.join("console.log");
        Some(Self { copying: tokio::spawn(copy(stream, log.clone())), log })
    }

    /// Once QEMU has ended: copies the log into `debug_dir`, and drops the oldest there.
    pub async fn keep(self, debug_dir: &Path, id: &str) {
        // Whatever stopped the copying, what was logged is worth keeping.
        let _ = self.copying.await;
        let kept = private_directory(debug_dir).and_then(|()| {
            fs::copy(&self.log, debug_dir.join(format!("{id}.log")))
                .and_then(|_| prune(debug_dir))
                .during("keep the console's log")
        });
        if let Err(refusal) = kept {
            tracing::warn!("VM {id}: {refusal}");
        }
    }
}

async fn copy(mut stream: UnixStream, log: PathBuf) -> io::Result<()> {
    let mut file = tokio::fs::File::options().create(true).append(true).open(log).await?;
    let room = MAX_BYTES.saturating_sub(file.metadata().await?.len());
    let copied = tokio::io::copy(&mut (&mut stream).take(room), &mut file).await;
    // Closing the socket makes QEMU discard the rest.
    file.flush().await.and(copied.map(drop))
}

fn prune(debug_dir: &Path) -> io::Result<()> {
    let mut logs: Vec<_> = fs::read_dir(debug_dir)?
        .flatten()
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .collect();
    logs.sort();
    logs.iter().rev().skip(MAX_KEPT).try_for_each(|(_, path)| fs::remove_file(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flooded_log_stops_growing_and_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let listener = tokio::net::UnixListener::from_std(Console::listen(dir.path()).unwrap()).unwrap();
        let console = Console::resume(dir.path()).await.unwrap();
        let mut guest = listener.accept().await.unwrap().0;
        assert!(tokio::io::copy(&mut tokio::io::repeat(b'x'), &mut guest).await.is_err());
        console.keep(&dir.path().join("debug"), "a").await;
        assert_eq!(fs::metadata(dir.path().join("debug/a.log")).unwrap().len(), MAX_BYTES);
    }
}

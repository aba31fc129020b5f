//! The host's `resolv.conf`, `hosts` and `hostname`, which are copied in whenever they change.

use std::{
    fs::File,
    io::{self, Read},
    os::{fd::OwnedFd, unix::fs::OpenOptionsExt},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::{Interest, unix::AsyncFd};

use crate::spec::EtcFiles;

const MAX_ETC_FILE: u64 = 256 * 1024;

pub struct Changes(AsyncFd<OwnedFd>);

impl Changes {
    pub fn of(files: &EtcFiles) -> io::Result<Self> {
        let watcher = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        for path in [&files.resolv_conf, &files.hosts, &files.hostname].into_iter().flatten() {
            inotify::add_watch(&watcher, path, WatchFlags::CLOSE_WRITE)?;
        }
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing here replaces or closes it.
        Ok(Self(unsafe { AsyncFd::register(watcher) }?))
    }

    pub async fn next(&self) -> io::Result<()> {
        self.0
            .async_io(Interest::READABLE, |watcher| Ok(rustix::io::read(watcher, &mut [0; 4096])?))
            .await
            .map(drop)
    }
}

pub fn read(path: &Option<PathBuf>) -> Result<Vec<u8>> {
    let Some(path) = path else { return Ok(Vec::new()) };
    let read = || {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        let metadata = file.metadata()?;
        ensure!(
            metadata.is_file() && metadata.len() <= MAX_ETC_FILE,
            "it is not a regular file of at most {} KiB",
            MAX_ETC_FILE >> 10
        );
        let mut bytes = Vec::new();
        file.take(MAX_ETC_FILE).read_to_end(&mut bytes)?;
        Ok(bytes)
    };
    read().with_context(|| format!("cannot copy {} into the VM", path.display()))
}

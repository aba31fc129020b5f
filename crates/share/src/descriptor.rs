//! The descriptors that guests may hold, counted across all the shares of this process.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use rustix::{
    io::Errno,
    process::{Resource, getrlimit},
};

use crate::Result;

/// The soft `RLIMIT_NOFILE` beyond which shares gain nothing. Together they take at most three
/// quarters of this or of the real limit, whichever is lower, so the rest of the process is never
/// starved. A file that is open in the guest costs two descriptors, and a third while it is locked.
pub const WANTED_NOFILE: u64 = 65_536;

static HELD: AtomicU64 = AtomicU64::new(0);

/// The right to one descriptor.
pub struct Slot(());

impl Slot {
    pub fn take() -> Result<Self> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX).min(WANTED_NOFILE) / 4 * 3;
        HELD.fetch_update(Relaxed, Relaxed, |held| (held < limit).then_some(held + 1))
            .map(|_| Self(()))
            .map_err(|_| Errno::NFILE)
    }

    pub fn fill(self, fd: OwnedFd) -> Descriptor {
        Descriptor { fd, _slot: self }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        HELD.fetch_sub(1, Relaxed);
    }
}

pub struct Descriptor {
    fd: OwnedFd,
    _slot: Slot,
}

impl Descriptor {
    /// A path that leads to this very inode and no further, even if it is a symlink or has no name
    /// left. It serves the calls that do not take an `O_PATH` descriptor.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

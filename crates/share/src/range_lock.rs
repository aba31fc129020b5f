//! The host's byte-range locks, of the kind that belongs to an open file and not to a process.

use std::{
    io,
    ops::Range,
    os::fd::{AsFd, AsRawFd},
};

use rustix::io::Errno;

use crate::{Result, descriptor::Descriptor};

/// Where a range ends that covers the file however it grows.
const UNBOUNDED: u64 = 1 << 63;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strength {
    Unlocked,
    Shared,
    Exclusive,
}

#[derive(Clone)]
pub struct RangeLock {
    pub strength: Strength,
    pub range: Range<u64>,
}

impl RangeLock {
    /// As in `fcntl`, a length of zero has no end.
    pub fn new(strength: Strength, start: u64, length: u64) -> Result<Self> {
        let end = if length == 0 { UNBOUNDED } else { start.saturating_add(length) };
        if start >= end || end > UNBOUNDED {
            return Err(Errno::INVAL);
        }
        Ok(Self { strength, range: start..end })
    }

    pub fn length(&self) -> u64 {
        if self.range.end == UNBOUNDED { 0 } else { self.range.end - self.range.start }
    }

    /// Never waits: fails with `EAGAIN` if another lock is in the way.
    pub fn set(&self, file: &Descriptor) -> Result<()> {
        self.call(file, libc::F_OFD_SETLK).map(drop)
    }

    /// A lock that is in the way of this one.
    pub fn obstacle(&self, file: &Descriptor) -> Result<Option<Self>> {
        let found = self.call(file, libc::F_OFD_GETLK)?;
        let strength = match found.l_type.into() {
            libc::F_RDLCK => Strength::Shared,
            libc::F_WRLCK => Strength::Exclusive,
            _ => return Ok(None),
        };
        Self::new(strength, found.l_start as u64, found.l_len as u64).map(Some)
    }

    #[expect(unsafe_code, reason = "rustix has no open file description locks")]
    fn call(&self, file: &Descriptor, command: libc::c_int) -> Result<libc::flock> {
        let kind = match self.strength {
            Strength::Unlocked => libc::F_UNLCK,
            Strength::Shared => libc::F_RDLCK,
            Strength::Exclusive => libc::F_WRLCK,
        };
        let mut lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: self.range.start as _,
            l_len: self.length() as _,
            l_pid: 0,
        };
        // SAFETY: `file` is open, and both commands that come here take a pointer to one `flock`,
        // which they use only until they return.
        if unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut lock) } == -1 {
            return Err(Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::NOLCK));
        }
        Ok(lock)
    }
}

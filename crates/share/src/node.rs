//! An inode on the host, held without being opened.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::{
    fs::{self, FileType, Mode, OFlags, Stat},
    io::Errno,
};

use crate::{
    Result,
    descriptor::{Descriptor, Slot},
    name::Name,
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

impl From<&Stat> for Inode {
    fn from(stat: &Stat) -> Self {
        Self { device: stat.st_dev, number: stat.st_ino }
    }
}

/// An `O_PATH` descriptor. It follows its inode through renames and unlinks, and an inode's kind
/// never changes, so nothing can be swapped in between a check of `kind` and the use of the node.
pub struct Node {
    fd: Descriptor,
    pub inode: Inode,
    pub kind: FileType,
    /// How far below the root it was found. A rename may have changed that since.
    pub depth: usize,
}

impl Node {
    pub fn new(fd: Descriptor, depth: usize) -> Result<Self> {
        let stat = fs::fstat(&fd)?;
        Ok(Self { fd, inode: Inode::from(&stat), kind: FileType::from_raw_mode(stat.st_mode), depth })
    }

    pub fn child(&self, name: Name, slot: Slot) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Self::new(slot.fill(fs::openat(self, name.bytes(), flags, Mode::empty())?), self.depth + 1)
    }

    pub fn open(&self, flags: OFlags) -> Result<Descriptor> {
        match self.kind {
            FileType::RegularFile | FileType::Directory => {
                Ok(Slot::take()?.fill(fs::open(self.path(), flags | OFlags::CLOEXEC, Mode::empty())?))
            }
            FileType::Symlink => Err(Errno::LOOP),
            _ => Err(Errno::ACCESS),
        }
    }

    pub fn is_device(&self) -> bool {
        matches!(self.kind, FileType::BlockDevice | FileType::CharacterDevice)
    }

    /// See [`Descriptor::path`].
    pub fn path(&self) -> String {
        self.fd.path()
    }
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

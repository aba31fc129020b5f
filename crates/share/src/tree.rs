//! The edge of the share: what is inside it, and what is not.

use std::{io, os::fd::AsFd, path::Path, sync::Arc};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags},
    io::Errno,
};

use crate::{
    Result,
    descriptor::Slot,
    name::Name,
    node::{Inode, Node},
};

/// Bounds the work of finding the root from a directory. As many `../` fit in `PATH_MAX`.
const MAX_DEPTH: usize = 1024;

/// File systems whose files are controls of the host's kernel, by their numbers in `linux/magic.h`.
/// They judge whoever opens them, which would be the server: `/proc/<pid>/mem` is a regular file.
const KERNEL_CONTROLS: [(u32, &str); 14] = [
    (0x0000_9fa0, "proc"),
    (0x6265_6572, "sysfs"),
    (0x0027_e0eb, "cgroup"),
    (0x6367_7270, "cgroup2"),
    (0x6462_6720, "debugfs"),
    (0x7472_6163, "tracefs"),
    (0x7363_6673, "securityfs"),
    (0x6265_6570, "configfs"),
    (0xcafe_4a11, "bpf"),
    (0xde5e_81e4, "efivarfs"),
    (0x4249_4e4d, "binfmt_misc"),
    (0xf97c_ff8c, "selinuxfs"),
    (0x6165_676c, "pstore"),
    (0x6e73_6673, "nsfs"),
];

pub struct Tree {
    pub root: Arc<Node>,
}

impl Tree {
    pub fn open(path: &Path) -> io::Result<Self> {
        let fd = Slot::take()?.fill(fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?);
        let root = Node::new(fd, 0)?;
        let what = match root.kind {
            FileType::Directory | FileType::RegularFile => match kernel_control(&root)? {
                None => return Ok(Self { root: Arc::new(root) }),
                Some(name) => format!("part of the host kernel's {name} file system"),
            },
            FileType::Socket => "a socket".into(),
            FileType::Fifo => "a FIFO".into(),
            _ => "a device".into(),
        };
        let message = format!("it is {what}, and only directories and regular files can be shared with a VM");
        Err(io::Error::new(io::ErrorKind::InvalidInput, message))
    }

    pub fn look_up(&self, directory: &Node, name: Name) -> Result<Node> {
        let node = directory.child(name, Slot::take()?)?;
        if node.inode.device != directory.inode.device && kernel_control(&node)?.is_some() {
            return Err(Errno::ACCESS);
        }
        Ok(node)
    }

    /// Refuses a directory that someone on the host has moved out of the share.
    pub fn check_inside(&self, node: &Node) -> Result<()> {
        if node.kind != FileType::Directory || node.inode == self.root.inode {
            return Ok(());
        }
        let where_root_was = fs::statat(node, "../".repeat(node.depth.min(MAX_DEPTH)), AtFlags::empty());
        if where_root_was.is_ok_and(|stat| Inode::from(&stat) == self.root.inode) {
            return Ok(());
        }
        let parent = |of: &dyn AsFd| fs::openat(of, "..", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        let (mut below, mut above) = (node.inode, parent(node)?);
        for _ in 0..MAX_DEPTH {
            match Inode::from(&fs::fstat(&above)?) {
                inode if inode == self.root.inode => return Ok(()),
                inode if inode == below => return Err(Errno::STALE),
                inode => (below, above) = (inode, parent(&above)?),
            }
        }
        Err(Errno::NAMETOOLONG)
    }

    /// Calls `act` with the directory that holds `node` now, and its name there. The kernel's path
    /// for the node is only a hint: it is walked from the root like one from the guest.
    pub fn with_entry(&self, node: &Node, act: impl FnOnce(&Node, Name) -> Result<()>) -> Result<()> {
        if node.inode == self.root.inode {
            return Err(Errno::BUSY);
        }
        let (root, path) = (fs::readlink(self.root.path(), [])?, fs::readlink(node.path(), [])?);
        let below = path.as_bytes().strip_prefix(root.as_bytes()).ok_or(Errno::NOENT)?;
        let mut names = below.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(Name::new);
        let last = names.next_back().ok_or(Errno::NOENT)??;
        let mut directory = self.root.clone();
        for name in names {
            directory = Arc::new(self.look_up(&directory, name?)?);
        }
        if self.look_up(&directory, last)?.inode != node.inode {
            return Err(Errno::NOENT);
        }
        act(&directory, last)
    }
}

fn kernel_control(node: &Node) -> Result<Option<&'static str>> {
    let magic = fs::fstatfs(node)?.f_type as u32;
    Ok(KERNEL_CONTROLS.iter().find(|(known, _)| *known == magic).map(|(_, name)| *name))
}

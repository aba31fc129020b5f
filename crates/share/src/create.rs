//! New directory entries.
//!
//! An inode is made private to the server, then handed to its owner and given its mode, so that
//! the umask has no say.

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid},
    io::Errno,
};

use crate::{
    Result,
    attributes::{Changes, set_id_mode},
    descriptor::{Descriptor, Slot},
    name::Name,
    node::Node,
};

/// Anything new but an open file.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    Directory(Mode),
    Symlink(&'a [u8]),
    Node(FileType, Mode),
}

/// A name that is yet to be made, and whose it will be.
pub struct Entry<'a> {
    pub directory: &'a Node,
    pub name: Name<'a>,
    pub uid: Option<Uid>,
    pub gid: Option<Gid>,
}

impl Entry<'_> {
    /// Never opens what is there already.
    pub fn create_open(&self, flags: OFlags, mode: Mode) -> Result<(Node, Descriptor)> {
        let (node_slot, file_slot) = (Slot::take()?, Slot::take()?);
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = file_slot.fill(fs::openat(self.directory, self.name.bytes(), flags, Mode::empty())?);
        let held = fs::open(file.path(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let node = Node::new(node_slot.fill(held), self.directory.depth + 1)?;
        Ok((self.hand_over(node, Some(mode))?, file))
    }

    pub fn create(&self, shape: Shape) -> Result<Node> {
        let (slot, directory, name) = (Slot::take()?, self.directory, self.name.bytes());
        let (kind, mode) = match shape {
            Shape::Directory(mode) => {
                fs::mkdirat(directory, name, Mode::empty())?;
                (FileType::Directory, Some(mode))
            }
            Shape::Symlink(target) => {
                fs::symlinkat(target, directory, name)?;
                (FileType::Symlink, None)
            }
            // `tar --xattrs` makes its regular files with `mknod`.
            Shape::Node(kind @ (FileType::Fifo | FileType::Socket | FileType::RegularFile), mode) => {
                fs::mknodat(directory, name, kind, Mode::empty(), 0)?;
                (kind, Some(mode))
            }
            Shape::Node(..) => return Err(Errno::PERM),
        };
        let node = directory.child(self.name, slot)?;
        if node.kind != kind {
            return Err(Errno::EXIST);
        }
        self.hand_over(node, mode)
    }

    fn hand_over(&self, node: Node, mode: Option<Mode>) -> Result<Node> {
        let owner = Changes { uid: self.uid, gid: self.gid, ..Changes::default() };
        for changes in [owner, Changes { mode, ..Changes::default() }] {
            match changes.apply(&node) {
                // FAT, and NFS that squashes root, decide these for themselves.
                Ok(()) | Err(Errno::PERM) => {}
                Err(error) => {
                    let _ = remove(self.directory, self.name, node.kind == FileType::Directory);
                    return Err(error);
                }
            }
        }
        Ok(node)
    }
}

/// Gives a device or a setuid file no second name, which would outlive its removal by the host.
pub fn link(node: &Node, directory: &Node, name: Name) -> Result<()> {
    if node.is_device() || set_id_mode(node)?.is_some() {
        return Err(Errno::PERM);
    }
    fs::linkat(CWD, node.path(), directory, name.bytes(), AtFlags::SYMLINK_FOLLOW)
}

pub fn remove(directory: &Node, name: Name, is_directory: bool) -> Result<()> {
    fs::unlinkat(directory, name.bytes(), if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() })
}

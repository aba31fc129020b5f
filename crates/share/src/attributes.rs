//! Changes of owner, mode, size and times, none of which leaves the host with a way to gain privilege.

use rustix::{
    fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Timespec, Timestamps, UTIME_OMIT, Uid},
    io::Errno,
};

use crate::{Result, node::Node};

const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

/// What is `None` stays as it is.
#[derive(Default)]
pub struct Changes {
    pub uid: Option<Uid>,
    pub gid: Option<Gid>,
    pub mode: Option<Mode>,
    pub size: Option<u64>,
    pub accessed: Option<Timespec>,
    pub modified: Option<Timespec>,
}

impl Changes {
    pub fn apply(&self, node: &Node) -> Result<()> {
        if node.is_device() {
            return Err(Errno::PERM);
        }
        if self.uid.is_some() || self.gid.is_some() {
            drop_set_id(node)?;
            fs::chownat(node, "", self.uid, self.gid, AtFlags::EMPTY_PATH)?;
        }
        if let Some(size) = self.size {
            let file = node.open(OFlags::WRONLY)?;
            drop_set_id(node)?;
            fs::ftruncate(file, size)?;
        }
        if let Some(mode) = self.mode {
            match node.kind {
                FileType::Symlink => return Err(Errno::OPNOTSUPP),
                FileType::Directory => fs::chmod(node.path(), mode)?,
                _ => fs::chmod(node.path(), mode - SET_ID)?,
            }
        }
        if self.accessed.is_some() || self.modified.is_some() {
            let unchanged = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };
            let times = Timestamps {
                last_access: self.accessed.unwrap_or(unchanged),
                last_modification: self.modified.unwrap_or(unchanged),
            };
            fs::utimensat(CWD, node.path(), &times, AtFlags::empty())?;
        }
        Ok(())
    }
}

/// The mode of `node`, if it is a setuid or setgid regular file.
pub fn set_id_mode(node: &Node) -> Result<Option<Mode>> {
    let mode = Mode::from_raw_mode(fs::fstat(node)?.st_mode);
    Ok((node.kind == FileType::RegularFile && mode.intersects(SET_ID)).then_some(mode))
}

/// Comes before every change of a file's contents: the kernel does not do this for root.
pub fn drop_set_id(node: &Node) -> Result<()> {
    set_id_mode(node)?.map_or(Ok(()), |mode| fs::chmod(node.path(), mode - SET_ID))
}

//! Tar files, as container images use them.
//!
//! The `tar` crate supplies the header layouts. Its own reader is not used, because it splits
//! PAX records at newlines, which file capabilities and ACLs may contain, and it does not
//! expand PAX sparse files.

mod pax;
mod read;
mod sparse;
mod write;

use std::collections::BTreeMap;

pub use read::Reader;
pub use sparse::Content;
pub use write::{END, Writer, header, member};

/// The size of a header, and the alignment of everything.
const RECORD: u64 = 512;

pub struct Entry {
    pub path: Vec<u8>,
    pub kind: Kind,
    pub metadata: Metadata,
    /// Only a regular file's has any bytes.
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    File { size: u64 },
    Directory,
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    Character { major: u32, minor: u32 },
    Block { major: u32, minor: u32 },
    Fifo,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metadata {
    /// The low 12 bits.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub seconds: u64,
    pub nanoseconds: u32,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Metadata {
    /// Owned by root, dated 1970.
    pub fn with_mode(mode: u32) -> Self {
        Self { mode, ..Self::default() }
    }
}

/// A path as messages quote it.
pub fn quoted(path: &[u8]) -> String {
    format!("\"{}\"", path.escape_ascii())
}

/// The parts of a path from the root, without `.` and `..`; `None` if it leaves the root.
pub fn components(path: &[u8]) -> Option<Vec<&[u8]>> {
    let mut parts = Vec::new();
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"" | b"." => {}
            b".." => drop(parts.pop()?),
            _ => parts.push(part),
        }
    }
    Some(parts)
}

fn padding(size: u64) -> &'static [u8] {
    &END[..(size.wrapping_neg() % RECORD) as usize]
}

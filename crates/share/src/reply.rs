//! The server's messages, encoded.

use bytes::BufMut;
use rustix::fs::{FileType, Stat, StatVfs};

use crate::{
    Result,
    qid::Qid,
    range_lock::{RangeLock, Strength},
};

/// Every message starts with its size, its kind and its tag.
pub const HEADER: usize = 4 + 1 + 2;
/// What precedes the bytes of [`Reply::Data`].
pub const DATA_HEADER: usize = HEADER + 4;

const ERROR: u8 = 7;
const QID: usize = 1 + 4 + 8;
const V9FS_MAGIC: u32 = 0x0102_1997;
/// The fields of `stat`: no birth time, generation or data version.
const BASIC_ATTRIBUTES: u64 = 0x7ff;

pub enum Reply {
    Done,
    Version { max_message: u32, dialect: &'static [u8] },
    Qid(Qid),
    Walked(Vec<Qid>),
    Opened(Qid),
    Data(Vec<u8>),
    Written(usize),
    Target(Vec<u8>),
    Attributes(Qid, Stat),
    FileSystem(StatVfs),
    Lock { granted: bool },
    Obstacle(RangeLock),
}

/// The answer to a request of this kind and tag.
pub fn encode(kind: u8, tag: u16, reply: Result<Reply>) -> Vec<u8> {
    let mut out = Vec::with_capacity(160);
    out.put_u32_le(0);
    out.put_u8(if reply.is_ok() { kind + 1 } else { ERROR });
    out.put_u16_le(tag);
    match reply {
        Ok(reply) => put_body(&mut out, reply),
        Err(error) => out.put_i32_le(error.raw_os_error()),
    }
    let size = out.len() as u32;
    out[..4].copy_from_slice(&size.to_le_bytes());
    out
}

/// Directory entries, as many as fit.
pub struct Listing {
    bytes: Vec<u8>,
    room: usize,
}

impl Listing {
    pub fn new(room: usize) -> Self {
        Self { bytes: Vec::new(), room }
    }

    /// Says whether the entry fitted. `next` is the cookie of the one after it.
    pub fn push(&mut self, qid: Qid, next: u64, name: &[u8]) -> bool {
        let fits = self.bytes.len() + QID + 8 + 1 + 2 + name.len() <= self.room;
        if fits {
            put_qid(&mut self.bytes, qid);
            self.bytes.put_u64_le(next);
            self.bytes.put_u8(match qid.kind {
                FileType::Unknown => libc::DT_UNKNOWN,
                kind => (kind.as_raw_mode() >> 12) as u8,
            });
            put_string(&mut self.bytes, name);
        }
        fits
    }

    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }
}

impl From<Listing> for Reply {
    fn from(listing: Listing) -> Self {
        Self::Data(listing.bytes)
    }
}

fn put_body(out: &mut Vec<u8>, reply: Reply) {
    match reply {
        Reply::Done => {}
        Reply::Version { max_message, dialect } => {
            out.put_u32_le(max_message);
            put_string(out, dialect);
        }
        Reply::Qid(qid) => put_qid(out, qid),
        Reply::Walked(qids) => {
            out.put_u16_le(qids.len() as u16);
            qids.into_iter().for_each(|qid| put_qid(out, qid));
        }
        Reply::Opened(qid) => {
            put_qid(out, qid);
            // No limit on a transfer but the size of a message.
            out.put_u32_le(0);
        }
        Reply::Data(data) => {
            out.put_u32_le(data.len() as u32);
            out.put_slice(&data);
        }
        Reply::Written(count) => out.put_u32_le(count as u32),
        Reply::Target(target) => put_string(out, &target),
        Reply::Attributes(qid, stat) => put_attributes(out, qid, &stat),
        Reply::FileSystem(stat) => {
            out.put_u32_le(V9FS_MAGIC);
            out.put_u32_le(stat.f_frsize as u32);
            for field in [stat.f_blocks, stat.f_bfree, stat.f_bavail, stat.f_files, stat.f_ffree, stat.f_fsid]
            {
                out.put_u64_le(field);
            }
            out.put_u32_le(stat.f_namemax as u32);
        }
        Reply::Lock { granted } => out.put_u8(if granted { 0 } else { 1 }),
        Reply::Obstacle(lock) => {
            out.put_u8(match lock.strength {
                Strength::Shared => 0,
                Strength::Exclusive => 1,
                Strength::Unlocked => 2,
            });
            out.put_u64_le(lock.range.start);
            out.put_u64_le(lock.length());
            // The guest is not told which process, on which machine, holds it.
            out.put_u32_le(0);
            put_string(out, b"");
        }
    }
}

fn put_attributes(out: &mut Vec<u8>, qid: Qid, stat: &Stat) {
    out.put_u64_le(BASIC_ATTRIBUTES);
    put_qid(out, qid);
    for field in [stat.st_mode, stat.st_uid, stat.st_gid] {
        out.put_u32_le(field);
    }
    out.put_u64_le(stat.st_nlink);
    out.put_u64_le(stat.st_rdev);
    for field in [stat.st_size, stat.st_blksize, stat.st_blocks] {
        out.put_i64_le(field);
    }
    for (seconds, nanos) in [
        (stat.st_atime, stat.st_atime_nsec),
        (stat.st_mtime, stat.st_mtime_nsec),
        (stat.st_ctime, stat.st_ctime_nsec),
    ] {
        out.put_i64_le(seconds);
        out.put_u64_le(nanos);
    }
    out.put_bytes(0, 4 * 8);
}

fn put_qid(out: &mut Vec<u8>, qid: Qid) {
    out.put_u8(match qid.kind {
        FileType::Directory => 0x80,
        FileType::Symlink => 0x02,
        _ => 0,
    });
    // At version 0 the guest's reads and writes bypass its cache, so each side sees the other's.
    out.put_u32_le(0);
    out.put_u64_le(qid.path);
}

fn put_string(out: &mut Vec<u8>, string: &[u8]) {
    out.put_u16_le(string.len() as u16);
    out.put_slice(string);
}

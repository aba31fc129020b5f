//! The guest's file locks, mirrored on the host.
//!
//! The guest's kernel settles conflicts between its own processes before it asks, and its messages
//! do not say whether a lock is `flock`'s or `fcntl`'s, so the server could not judge them again.
//! Towards the host the whole guest is one owner: one descriptor for each file holds the union of
//! the guest's claims on it. A claim ends when its process unlocks the range, through any fid, or
//! when the fid that made it is clunked.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use rustix::{
    fs::{FileType, OFlags},
    io::Errno,
};

use crate::{
    Result,
    descriptor::Descriptor,
    locked,
    node::{Inode, Node},
    range_lock::{RangeLock, Strength},
};

const MAX_CLAIMS: usize = 4096;

pub struct Locks {
    read_only: bool,
    next_holder: AtomicU64,
    files: Mutex<HashMap<Inode, LockedFile>>,
}

impl Locks {
    pub fn new(read_only: bool) -> Arc<Self> {
        Arc::new(Self { read_only, next_holder: AtomicU64::new(0), files: Mutex::default() })
    }

    pub fn holder(self: &Arc<Self>, node: Arc<Node>) -> Holder {
        Holder { locks: self.clone(), node, id: self.next_holder.fetch_add(1, Relaxed) }
    }
}

/// An open fid's part in the locks on its file.
pub struct Holder {
    locks: Arc<Locks>,
    node: Arc<Node>,
    id: u64,
}

impl Holder {
    /// Fails with `EAGAIN` if a lock from outside this guest is in the way.
    pub fn set(&self, process: u32, lock: &RangeLock) -> Result<()> {
        let mut files = locked(&self.locks.files);
        let mut file = match files.remove(&self.node.inode) {
            Some(file) => file,
            None if lock.strength == Strength::Unlocked => return Ok(()),
            None => LockedFile::open(&self.node, self.locks.read_only)?,
        };
        let claims = with_claim(&file.claims, Claim { process, holder: self.id, lock: lock.clone() });
        let elsewhere: usize = files.values().map(|other| other.claims.len()).sum();
        let result = if elsewhere + claims.len() > MAX_CLAIMS {
            Err(Errno::NOLCK)
        } else {
            file.change(claims, &lock.range)
        };
        if !file.claims.is_empty() {
            files.insert(self.node.inode, file);
        }
        result
    }

    /// A lock from outside this guest that is in the way of `lock`. `own` is the fid's descriptor.
    pub fn obstacle(&self, own: &Descriptor, lock: &RangeLock) -> Result<Option<RangeLock>> {
        lock.obstacle(locked(&self.locks.files).get(&self.node.inode).map_or(own, |file| &file.fd))
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let mut files = locked(&self.locks.files);
        let Some(file) = files.get_mut(&self.node.inode) else { return };
        let ended: Vec<_> = file.claims.extract_if(.., |claim| claim.holder == self.id).collect();
        let span = ended.into_iter().map(|claim| claim.lock.range).reduce(|a, b| hull(&a, &b));
        if let Some(span) = span {
            // Weakening a lock meets no obstacle.
            let _ = file.mirror(&file.claims, &span);
        }
        if file.claims.is_empty() {
            files.remove(&self.node.inode);
        }
    }
}

#[derive(Clone)]
struct Claim {
    process: u32,
    holder: u64,
    lock: RangeLock,
}

struct LockedFile {
    fd: Descriptor,
    /// The strongest lock that `fd` can take. `flock` allows an exclusive lock on a file that
    /// cannot be written; the host then holds a shared one, which keeps writers out.
    strongest: Strength,
    claims: Vec<Claim>,
}

impl LockedFile {
    fn open(node: &Node, read_only: bool) -> Result<Self> {
        if node.kind != FileType::RegularFile {
            return Err(Errno::INVAL);
        }
        let writable = if read_only { Err(Errno::ROFS) } else { node.open(OFlags::RDWR) };
        let (fd, strongest) = match writable {
            Err(Errno::ROFS | Errno::TXTBSY | Errno::PERM | Errno::ACCESS) => {
                (node.open(OFlags::RDONLY)?, Strength::Shared)
            }
            other => (other?, Strength::Exclusive),
        };
        Ok(Self { fd, strongest, claims: Vec::new() })
    }

    /// Adopts `claims`, which differ from the present ones only within `span`, or changes nothing.
    fn change(&mut self, claims: Vec<Claim>, span: &Range<u64>) -> Result<()> {
        if let Err(error) = self.mirror(&claims, span) {
            self.mirror(&self.claims, span)?;
            return Err(error);
        }
        self.claims = claims;
        Ok(())
    }

    /// Makes the host's locks within `span` the union of `claims`.
    fn mirror(&self, claims: &[Claim], span: &Range<u64>) -> Result<()> {
        let mut edges = vec![(span.end, Strength::Unlocked, 0)];
        for Claim { lock, .. } in claims {
            let clamp = |offset: u64| offset.clamp(span.start, span.end);
            edges.push((clamp(lock.range.start), lock.strength, 1));
            edges.push((clamp(lock.range.end), lock.strength, -1));
        }
        edges.sort_unstable_by_key(|&(offset, ..)| offset);

        let mut runs: Vec<RangeLock> = Vec::new();
        let (mut start, mut shared, mut exclusive) = (span.start, 0, 0);
        for (end, edge, step) in edges {
            let strength = match (exclusive, shared) {
                (1.., _) => self.strongest,
                (_, 1..) => Strength::Shared,
                _ => Strength::Unlocked,
            };
            match runs.last_mut() {
                _ if start == end => {}
                Some(last) if last.strength == strength => last.range.end = end,
                _ => runs.push(RangeLock { strength, range: start..end }),
            }
            start = end;
            *(if edge == Strength::Exclusive { &mut exclusive } else { &mut shared }) += step;
        }
        runs.iter().try_for_each(|run| run.set(&self.fd))
    }
}

/// As in POSIX, `new` replaces whatever its process held in its range, and joins its like.
fn with_claim(claims: &[Claim], mut new: Claim) -> Vec<Claim> {
    let cut = new.lock.range.clone();
    let mut result = Vec::with_capacity(claims.len() + 2);
    for old in claims {
        let RangeLock { strength, ref range } = old.lock;
        if old.process != new.process || range.end < cut.start || cut.end < range.start {
            result.push(old.clone());
        } else if (old.holder, strength) == (new.holder, new.lock.strength) {
            new.lock.range = hull(&new.lock.range, range);
        } else {
            let rest =
                [range.start..cut.start, cut.end..range.end].into_iter().filter(|range| !range.is_empty());
            result.extend(rest.map(|range| Claim { lock: RangeLock { strength, range }, ..*old }));
        }
    }
    if new.lock.strength != Strength::Unlocked {
        result.push(new);
    }
    result
}

fn hull(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.min(b.start)..a.end.max(b.end)
}

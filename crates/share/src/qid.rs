//! The guest's inode numbers: one space, for all the file systems under a share.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::Mutex,
};

use rustix::fs::FileType;

use crate::{locked, node::Inode};

const KEPT_BITS: u32 = 48;
const MAX_PREFIXES: usize = 4096;

#[derive(Clone, Copy)]
pub struct Qid {
    pub kind: FileType,
    pub path: u64,
}

/// Keeps the low bits of the host's number, under a prefix that stands for its device and its
/// high bits. A file system with random numbers uses the prefixes up, and then gets 63-bit hashes.
#[derive(Default)]
pub struct Qids {
    prefixes: Mutex<HashMap<(u64, u64), u64>>,
    hasher: RandomState,
}

impl Qids {
    pub fn of(&self, inode: Inode, kind: FileType) -> Qid {
        let mut prefixes = locked(&self.prefixes);
        let (key, next) = ((inode.device, inode.number >> KEPT_BITS), prefixes.len());
        if next >= MAX_PREFIXES && !prefixes.contains_key(&key) {
            return Qid { kind, path: 1 << 63 | self.hasher.hash_one(inode) };
        }
        let prefix = *prefixes.entry(key).or_insert(next as u64);
        Qid { kind, path: prefix << KEPT_BITS | inode.number & ((1 << KEPT_BITS) - 1) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn paths_are_distinct_and_stable_in_bounded_memory() {
        let qids = Qids::default();
        let inodes = (0..3).flat_map(|device| (0..3000).map(move |n| Inode { device, number: n << 50 | 7 }));
        let paths = || inodes.clone().map(|inode| qids.of(inode, FileType::Fifo).path).collect::<Vec<_>>();
        let first = paths();
        assert_eq!(first, paths());
        assert_eq!(first.iter().collect::<HashSet<_>>().len(), 9000);
        assert_eq!(locked(&qids.prefixes).len(), MAX_PREFIXES);
    }
}

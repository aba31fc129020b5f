//! Where each part of a layer's disk file lies.
//!
//! ```text
//! public:  | file system |                                      | hash tree of the file system |
//! sealed:  | ciphertext  | superblock, unused journal, tags, 0… | hash tree of the metadata    |
//!                        '------------- metadata ---------------'
//! ```

use std::ops::Range;

use tcx_pki::{Result, require};

use crate::Kind;

/// The size of every block: EROFS's, dm-crypt's, dm-integrity's and dm-verity's.
pub const BLOCK: u64 = 4096;

/// The largest file system, 4 TiB. It keeps all arithmetic here far from overflow.
pub const MAX_BLOCKS: u64 = 1 << 30;

/// The unit of device-mapper tables.
pub(crate) const SECTOR: u64 = 512;
pub(crate) const SECTORS_PER_BLOCK: u64 = BLOCK / SECTOR;

/// The size of a tag, and of a digest in the hash tree.
pub(crate) const TAG: u64 = 32;
const TAGS_PER_BLOCK: u64 = BLOCK / TAG;

/// dm-integrity's superblock and one journal section come before the tags.
const TAGS_START: u64 = 272 / SECTORS_PER_BLOCK;

/// dm-integrity reads tags in buffers of 64 KiB.
const BUFFER_BLOCKS: u64 = 16;

/// The layout of one disk file. Every range counts blocks from the start of the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    kind: Kind,
    blocks: u64,
}

/// One step in building a hash tree: the digests of the `source` blocks, packed and padded
/// with zeros, fill the `target` blocks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Level {
    pub source: Range<u64>,
    pub target: Range<u64>,
}

impl Geometry {
    /// The layout for a file system of `blocks` blocks.
    pub fn new(kind: Kind, blocks: u64) -> Result<Self> {
        require!(
            (1..=MAX_BLOCKS).contains(&blocks),
            BadLayer,
            "a layer has {blocks} blocks, and must have from 1 to {MAX_BLOCKS}"
        );
        Ok(Self { kind, blocks })
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The file system, encrypted or not.
    pub fn data(&self) -> Range<u64> {
        0..self.blocks
    }

    /// What the hash tree covers: a public layer's file system, or a sealed one's metadata.
    pub fn verified(&self) -> Range<u64> {
        match self.kind {
            Kind::Public => self.data(),
            Kind::Sealed => {
                // dm-integrity wants room for a tag for every block of its data device, which
                // is the whole file. Metadata and tree are under 1/64 of the data, plus a constant.
                let whole_file = self.blocks + self.blocks / 64 + 128;
                let tags = whole_file.div_ceil(TAGS_PER_BLOCK).next_multiple_of(BUFFER_BLOCKS);
                self.blocks..self.blocks + (TAGS_START + tags).next_multiple_of(BUFFER_BLOCKS)
            }
        }
    }

    /// The byte at which the tag of a sealed layer's `block` lies.
    pub fn tag_offset(&self, block: u64) -> u64 {
        (self.blocks + TAGS_START) * BLOCK + block * TAG
    }

    /// The hash tree from the leaves up; in the file, the top comes first. A single block has none.
    pub fn levels(&self) -> Vec<Level> {
        let mut source = self.verified();
        let mut end = self.disk_blocks();
        self.level_sizes()
            .map(|size| {
                let target = end - size..end;
                end = target.start;
                Level { source: std::mem::replace(&mut source, target.clone()), target }
            })
            .collect()
    }

    /// The block whose digest is the root hash.
    pub fn root_block(&self) -> u64 {
        self.levels().last().map_or(self.verified().start, |top| top.target.start)
    }

    pub fn disk_blocks(&self) -> u64 {
        self.verified().end + self.level_sizes().sum::<u64>()
    }

    fn level_sizes(&self) -> impl Iterator<Item = u64> {
        let Range { start, end } = self.verified();
        std::iter::successors(Some(end - start), |&below| (below > 1).then(|| below.div_ceil(TAGS_PER_BLOCK)))
            .skip(1)
    }
}

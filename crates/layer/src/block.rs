//! The bytes of a layer's disk, as dm-crypt, dm-integrity and dm-verity read them.
//!
//! Each function works on any run of whole blocks, so a caller can stream a large layer
//! through many cores. [`build`] shows the order of the steps.

use aes::{
    Aes256,
    cipher::{Array, KeyInit},
};
use ring::hmac;
use tcx_pki::{Digest, Result, Secret};
use xts_mode::Xts128;

use crate::{
    BLOCK, Geometry, Kind, Layer,
    geometry::{SECTORS_PER_BLOCK, TAG},
};

const BLOCK_BYTES: usize = BLOCK as usize;

/// The size of what [`Cipher::seal`] and [`digests`] return for each block.
pub const TAG_BYTES: u64 = TAG;

/// The kernel's `authenc(hmac(sha256),xts(aes))` with `plain64` IVs.
pub struct Cipher {
    xts: Xts128<Aes256>,
    mac: hmac::Key,
}

impl Cipher {
    pub fn new(key: &Secret<96>) -> Self {
        let key = key.expose();
        let aes = |half| Aes256::new_from_slice(half).expect("the half has 32 bytes");
        Self {
            xts: Xts128::new(aes(&key[..32]), aes(&key[32..64])),
            mac: hmac::Key::new(hmac::HMAC_SHA256, &key[64..]),
        }
    }

    /// Encrypts `blocks` in place, and returns their tags. The first is the layer's block `first`.
    ///
    /// # Panics
    /// If `blocks` ends in part of a block.
    pub fn seal(&self, first: u64, blocks: &mut [u8]) -> Vec<u8> {
        assert!(blocks.len().is_multiple_of(BLOCK_BYTES), "only whole blocks can be sealed");
        let mut tags = Vec::with_capacity(blocks.len() / BLOCK_BYTES * TAG as usize);
        for (index, block) in (first..).zip(blocks.chunks_exact_mut(BLOCK_BYTES)) {
            let sector = index * SECTORS_PER_BLOCK;
            let iv = u128::from(sector).to_le_bytes();
            self.xts.encrypt_sector(block, Array(iv));

            let mut mac = hmac::Context::with_key(&self.mac);
            mac.update(&sector.to_le_bytes());
            mac.update(&iv);
            mac.update(block);
            tags.extend_from_slice(mac.sign().as_ref());
        }
        tags
    }
}

/// The start of a sealed layer's metadata: `struct superblock` of Linux's `dm-integrity.c`.
pub fn superblock(geometry: Geometry) -> Vec<u8> {
    const VERSION: u8 = 2;
    const LOG2_INTERLEAVE_SECTORS: u8 = 0;
    const JOURNAL_SECTIONS: u32 = 1;
    const FLAGS: u32 = 0;
    [
        b"integrt\0".as_slice(),
        &[VERSION, LOG2_INTERLEAVE_SECTORS],
        &(TAG as u16).to_le_bytes(),
        &JOURNAL_SECTIONS.to_le_bytes(),
        &(geometry.data().end * SECTORS_PER_BLOCK).to_le_bytes(),
        &FLAGS.to_le_bytes(),
        &[SECTORS_PER_BLOCK.ilog2() as u8],
    ]
    .concat()
}

/// The digest of each block, as a hash tree holds them.
pub fn digests(blocks: &[u8]) -> Vec<u8> {
    blocks.chunks(BLOCK_BYTES).flat_map(|block| Digest::of(block).0).collect()
}

/// The whole disk of a file system that fits in memory: sealed with `key`, or else public.
pub fn build(file_system: &[u8], key: Option<&Secret<96>>) -> Result<(Layer, Vec<u8>)> {
    let kind = if key.is_some() { Kind::Sealed } else { Kind::Public };
    let geometry = Geometry::new(kind, (file_system.len() as u64).div_ceil(BLOCK))?;
    let at = |block: u64| (block * BLOCK) as usize;
    let put =
        |disk: &mut [u8], offset: usize, bytes: &[u8]| disk[offset..][..bytes.len()].copy_from_slice(bytes);

    let mut disk = vec![0; at(geometry.disk_blocks())];
    put(&mut disk, 0, file_system);
    if let Some(key) = key {
        let tags = Cipher::new(key).seal(0, &mut disk[..at(geometry.data().end)]);
        put(&mut disk, at(geometry.verified().start), &superblock(geometry));
        put(&mut disk, geometry.tag_offset(0) as usize, &tags);
    }
    for level in geometry.levels() {
        let digests = digests(&disk[at(level.source.start)..at(level.source.end)]);
        put(&mut disk, at(level.target.start), &digests);
    }
    let root = Digest::of(&disk[at(geometry.root_block())..][..BLOCK_BYTES]);
    Ok((Layer::new(geometry, root), disk))
}

//! The writable disk: encrypted under a random key, with its tags in guest memory.
//!
//! A block that was never written has no valid tag, and fails to read. So the guest uses a
//! snapshot of zeros, which reads from the encrypted store only what it has put there.
//!
//! The host's file holds that store, then room for the tags, and last the block of [`crate::Closed`].

use tcx_pki::Secret;

use crate::{
    BLOCK, Table,
    geometry::{SECTOR, SECTORS_PER_BLOCK},
    table::crypt_parameters,
};

/// The sizes that a writable disk may have.
pub const WRITABLE_SIZES_MIB: [u32; 5] = [64, 256, 1024, 4096, 16384];

/// The guest keeps a tag for each block that is written and a map entry for each chunk: 32 bytes a block.
pub const DISK_PER_MEMORY: u64 = 128;

/// The snapshot's unit, in bytes. A disk that was made with another has that in its header, and keeps it.
pub const WRITABLE_CHUNK: u64 = 8 * BLOCK;

/// GCM's tag, then its random nonce.
const TAG: u64 = 16 + 12;

const MIB: u64 = 1 << 20;

/// The devices to create, in order, for a disk of `bytes` that reads as zeros at first. The
/// last is called `name`. `disk` has [`writable_disk_bytes`]; `tags` is a RAM disk of at least
/// [`writable_tag_bytes`]. For a new disk it is zeroed, and the first chunk of the second device
/// must be zeroed before the others are made.
pub fn writable_tables(name: &str, disk: &str, tags: &str, bytes: u64, key: &Secret) -> Vec<Table> {
    let sectors = bytes / BLOCK * SECTORS_PER_BLOCK;
    let store_sectors = writable_store_bytes(bytes) / SECTOR;

    let parameters = format!("{disk} 0 {TAG} D 3 journal_sectors:256 meta_device:{tags} block_size:{BLOCK}");
    let integrity = Table::writable(format!("{name}-integrity"), store_sectors, "integrity", parameters);
    let parameters = crypt_parameters("capi:gcm(aes)-random", key.expose(), &integrity, TAG);
    let store = Table::writable(format!("{name}-store"), store_sectors, "crypt", parameters);
    let zero = Table::read_only(format!("{name}-zero"), sectors, "zero", String::new());
    let parameters = format!("{} {} P {}", zero.path(), store.path(), WRITABLE_CHUNK / SECTOR);
    vec![integrity, store, zero, Table::writable(name.into(), sectors, "snapshot", parameters)]
}

/// The size of the host's file.
pub fn writable_disk_bytes(bytes: u64) -> u64 {
    writable_store_bytes(bytes) + writable_tag_bytes(bytes) + BLOCK
}

/// The snapshot stores each block once, and at most one more for each 256 of them. So with this it cannot
/// overflow, and a full file system gives ENOSPC.
pub fn writable_store_bytes(bytes: u64) -> u64 {
    (bytes / MIB + bytes / 256 / MIB + 2).saturating_mul(MIB)
}

/// The least size of the RAM disk. It takes memory only for the blocks that are written.
pub fn writable_tag_bytes(bytes: u64) -> u64 {
    (writable_store_bytes(bytes) / BLOCK * TAG).next_multiple_of(MIB) + MIB
}

//! A persistent volume: two files of the host's, and the devices that open them. `docs/formats.md` has the layout.
//!
//! ```text
//! ext4 ─► crypt ─► integrity, journalled ─► the data file
//!                      └─ its journal and tags ─► guard ─► the tags file
//!                                                   └─ a digest of each block ─► guest memory
//! ```
//!
//! The tags vouch for the data, and the guard for the tags. So one digest of the tags file names a whole state.

use tcx_pki::{Result, Secret, refusal, require};

use crate::{
    BLOCK, Table,
    geometry::{SECTOR, SECTORS_PER_BLOCK},
    table::crypt_parameters,
};

pub const MIB: u64 = 1 << 20;
pub const MIN_BYTES: u64 = 64 * MIB;
pub const MAX_BYTES: u64 = 1 << 40;
/// The part of a RAM disk that a guard may need. It takes memory only for what is written.
pub const GUARD_BYTES: u64 = 128 * MIB;

const MAGIC: &[u8; 15] = b"tcx-volume-file";
const VERSION: u8 = 1;
/// HMAC-SHA256, then XTS's random IV.
const TAG: u64 = 32 + 16;
const JOURNAL_SECTORS: u64 = 8192;
/// As many as fit: each has 32 blocks, and one for their tags.
const JOURNAL_SECTIONS: u32 = 31;

/// The names of one volume's devices, and its size.
#[derive(Clone)]
pub struct Stack {
    pub name: String,
    pub bytes: u64,
}

pub fn check_size(bytes: u64) -> Result<()> {
    require!(
        (MIN_BYTES..=MAX_BYTES).contains(&bytes) && bytes.is_multiple_of(MIB),
        Malformed,
        "a volume has from 64M to 1T, in whole MiB"
    );
    Ok(())
}

/// Of dm-integrity's superblock, journal and tags. A whole number of MiB.
pub fn tag_bytes(bytes: u64) -> u64 {
    JOURNAL_SECTORS * SECTOR + (bytes / BLOCK * TAG).next_multiple_of(MIB) + MIB
}

/// Of the tags file, and of the data file.
pub fn file_bytes(bytes: u64) -> [u64; 2] {
    [BLOCK + tag_bytes(bytes), BLOCK + bytes]
}

/// The first block of each file. It never changes.
pub fn header(key: &Secret) -> Vec<u8> {
    let check = key.derive::<32>("tcx volume check 1", &[]);
    let mut block = [&MAGIC[..], &[VERSION], check.expose()].concat();
    block.resize(BLOCK as usize, 0);
    block
}

/// Only a new volume may be blank.
pub fn check_header(block: &[u8], key: &Secret, is_new: bool) -> Result<()> {
    match block.strip_prefix(MAGIC) {
        _ if block == header(key) || (is_new && block.iter().all(|&byte| byte == 0)) => Ok(()),
        Some([VERSION, ..]) => Err(refusal!(
            BadVolume,
            "its key does not open these files, which are another volume's; put its own in their place"
        )),
        Some([version, ..]) => Err(refusal!(
            UnsupportedVersion,
            "its files have version {version}, and this release reads {VERSION}; upgrade tcx"
        )),
        _ => Err(refusal!(BadVolume, "its files are blank or overwritten; restore them from a copy")),
    }
}

/// After a crash nothing vouches for dm-integrity's superblock, and the kernel would format a blank one.
pub fn check_superblock(block: &[u8]) -> Result<()> {
    let geometry = [&b"integrt\0"[..], &[2, 0, TAG as u8, 0], &JOURNAL_SECTIONS.to_le_bytes()].concat();
    // The size comes between these, and the kernel takes that from the device.
    let no_flags_and_blocks = [0, 0, 0, 0, SECTORS_PER_BLOCK.ilog2() as u8];
    require!(
        block.starts_with(&geometry) && block.get(24..29) == Some(&no_flags_and_blocks[..]),
        BadVolume,
        "its tags are blank or overwritten; restore its files from a copy"
    );
    Ok(())
}

impl Stack {
    /// The tags as the host has them, and the guard's memory, which begins `offset` bytes into `ram`.
    pub fn below_guard(&self, tags_disk: &str, ram: &str, offset: u64) -> [Table; 2] {
        [
            self.table("host", tag_bytes(self.bytes), "linear", format!("{tags_disk} {SECTORS_PER_BLOCK}")),
            self.table("ram", GUARD_BYTES, "linear", format!("{ram} {}", offset / SECTOR)),
        ]
    }

    /// A guard over nothing. It remembers what is written to it, and the host sees no write.
    pub fn blind_guard(&self) -> [Table; 2] {
        [self.table("zero", tag_bytes(self.bytes), "zero", String::new()), self.guard_over("zero")]
    }

    /// It fails to read any block but the one that it last wrote.
    pub fn guard(&self) -> Table {
        self.guard_over("host")
    }

    /// The last is the one to mount. Unless `writable`, the journal is left alone, and nothing is written.
    pub fn above_guard(&self, data_disk: &str, key: &Secret, writable: bool) -> [Table; 3] {
        let data = self.table("data", self.bytes, "linear", format!("{data_disk} {SECTORS_PER_BLOCK}"));
        let parameters = format!(
            "{} 0 {TAG} {} 3 journal_sectors:{JOURNAL_SECTORS} meta_device:{} block_size:{BLOCK}",
            data.path(),
            if writable { "J" } else { "R" },
            self.guard().path()
        );
        let integrity = self.table("integrity", self.bytes, "integrity", parameters);
        let key = key.derive::<96>("tcx volume data 1", &[]);
        let cipher = "capi:authenc(hmac(sha256),xts(aes))-random";
        let crypt =
            self.table("plain", self.bytes, "crypt", crypt_parameters(cipher, key.expose(), &integrity, TAG));
        [data, integrity, crypt].map(|table| Table { read_only: !writable, ..table })
    }

    fn guard_over(&self, part: &str) -> Table {
        let path = |part| self.table(part, 0, "", String::new()).path();
        let parameters = format!(
            "{} 0 32 D 4 journal_sectors:256 meta_device:{} block_size:{BLOCK} internal_hash:sha256",
            path(part),
            path("ram")
        );
        self.table("guard", tag_bytes(self.bytes), "integrity", parameters)
    }

    fn table(&self, part: &str, bytes: u64, target: &'static str, parameters: String) -> Table {
        Table::writable(format!("{}-{part}", self.name), bytes / SECTOR, target, parameters)
    }
}

#[cfg(test)]
mod tests {
    use tcx_pki::{Code, Digest};

    use super::*;

    #[test]
    fn a_header_is_its_keys_alone_and_blank_only_when_new() {
        let (key, other) = (Secret::from_slice(&[7; 32]).unwrap(), Secret::random());
        let (own, blank) = (header(&key), [0; BLOCK as usize]);
        assert!(check_header(&own, &key, false).is_ok() && check_header(&blank, &key, true).is_ok());
        for (block, key, is_new) in
            [(&own[..], &other, true), (&blank, &key, false), (&[1; 4096], &key, true)]
        {
            assert_eq!(check_header(block, key, is_new).unwrap_err().code, Code::BadVolume);
        }
        let later = [&MAGIC[..], &[2; 99]].concat();
        assert_eq!(check_header(&later, &key, true).unwrap_err().code, Code::UnsupportedVersion);
    }

    #[test]
    fn the_first_format_stays() {
        let key = Secret::from_slice(&[7; 32]).unwrap();
        assert_eq!(Digest::of(&header(&key)).short(), "211b2a3e5ad2");
        let [_, integrity, crypt] = Stack { name: "v".into(), bytes: MIN_BYTES }.above_guard("d", &key, true);
        assert!(integrity.parameters.contains(" 0 48 J 3 journal_sectors:8192 "));
        assert!(crypt.parameters.starts_with("capi:authenc(hmac(sha256),xts(aes))-random 12c5814d4a670f60"));
        assert_eq!([MIN_BYTES, MAX_BYTES].map(tag_bytes), [6 * MIB, 12_293 * MIB]);
        assert!(tag_bytes(MAX_BYTES) / BLOCK * 32 + MIB <= GUARD_BYTES);
    }

    #[test]
    fn only_the_superblock_that_the_kernel_wrote_passes() {
        let block = b"integrt\0\x02\0\x30\0\x1f\0\0\0SIZESIZE\0\0\0\0\x03";
        assert!(check_superblock(block).is_ok() && check_superblock(&[0; 4096]).is_err());
        for at in (0..16).chain(24..29) {
            let mut changed = *block;
            changed[at] ^= 1;
            assert!(check_superblock(&changed).is_err() && check_superblock(&block[..at]).is_err());
        }
    }
}

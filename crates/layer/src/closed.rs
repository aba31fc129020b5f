//! The last block of a writable disk that was closed cleanly. `docs/formats.md` has its layout.

use tcx_pki::{Digest, Result, Secret, encoding::fixed, random, refusal, require};
use zeroize::Zeroizing;

use crate::BLOCK;

const MAGIC: &[u8; 15] = b"tcx-closed-disk";
const VERSION: u8 = 1;
const CLEAR: usize = MAGIC.len() + 1 + 32;
const SEALED: usize = 32 + 32 + 8 + 16;

/// All that the next VM needs, besides the disk itself.
pub struct Closed {
    pub key: Secret,
    pub tags: Digest,
    pub tag_bytes: u64,
}

impl Closed {
    /// The block, for a disk of `bytes`. `secret` is that of the VM whose key is `vm`.
    pub fn seal(&self, bytes: u64, vm: Digest, secret: &Secret) -> Vec<u8> {
        let clear = [&MAGIC[..], &[VERSION], &vm.0].concat();
        let contents =
            Zeroizing::new([self.key.expose(), &self.tags.0, &self.tag_bytes.to_be_bytes()].concat());
        let nonce = random();
        let sealed = secret.encrypt(nonce, &associated(&clear, bytes), &contents);
        let mut block = [&clear[..], &nonce, &sealed].concat();
        block.resize(BLOCK as usize, 0);
        block
    }

    /// The key of the VM that the block claims to be from, or `None` if the disk was not closed.
    pub fn by(block: &[u8]) -> Result<Option<Digest>> {
        let Some([version, rest @ ..]) = block.strip_prefix(MAGIC) else { return Ok(None) };
        require!(
            *version == VERSION,
            UnsupportedVersion,
            "the container's disk has version {version}, and this release reads {VERSION}; upgrade tcx"
        );
        Ok(rest.first_chunk().copied().map(Digest))
    }

    pub fn open(block: &[u8], bytes: u64, secret: &Secret) -> Result<Self> {
        let open = || {
            let (clear, rest) = block.split_at_checked(CLEAR)?;
            let (nonce, rest) = rest.split_first_chunk()?;
            secret.decrypt(*nonce, &associated(clear, bytes), rest.get(..SEALED)?).ok()
        };
        let contents =
            open().ok_or_else(|| refusal!(BadDisk, "the end of the container's disk was changed"))?;
        Ok(Self {
            key: Secret::from_slice(&contents[..32])?,
            tags: Digest::from_slice(&contents[32..64])?,
            tag_bytes: u64::from_be_bytes(fixed(&contents[64..], "a length")?),
        })
    }
}

fn associated(clear: &[u8], bytes: u64) -> Vec<u8> {
    [clear, &bytes.to_be_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_only_unchanged_at_its_size_and_with_its_secret() {
        let (secret, vm) = (Secret::random(), Digest([9; 32]));
        let closed = Closed { key: Secret::random(), tags: Digest([3; 32]), tag_bytes: 77 };
        let block = closed.seal(64, vm, &secret);
        let opened = Closed::open(&block, 64, &secret).unwrap();
        assert_eq!(
            (opened.key.expose(), opened.tags, opened.tag_bytes),
            (closed.key.expose(), closed.tags, 77)
        );
        assert_eq!(Closed::by(&block).unwrap(), Some(vm));
        assert!(block.windows(32).all(|bytes| bytes != closed.key.expose()));

        assert!(
            Closed::open(&block, 65, &secret).is_err()
                && Closed::open(&block, 64, &Secret::random()).is_err()
        );
        for at in 0..CLEAR + 12 + SEALED {
            let mut changed = block.clone();
            changed[at] ^= 1;
            assert!(
                Closed::open(&changed, 64, &secret).is_err()
                    && Closed::open(&block[..at], 64, &secret).is_err()
            );
        }
    }

    #[test]
    fn an_open_disk_and_a_later_version_are_told_apart() {
        assert_eq!(Closed::by(&[0; 4096]).unwrap(), None);
        assert!(Closed::by(&[&MAGIC[..], &[2; 99]].concat()).unwrap_err().message.contains("upgrade"));
    }
}

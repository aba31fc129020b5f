//! What a sealed image was made from, on its sealer's word. It travels beside the manifest, encrypted.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tcx_pki::{
    Digest, Result, Secret,
    encoding::{fixed, from_versioned, to_json},
    refusal,
};

/// Relative to a sealed image's root.
pub const ORIGIN_PATH: &str = ".tcx/origin";
const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    version: u32,
    /// Of an image's configuration, which Docker calls its id; or of a directory's `sha256sum` listing.
    pub source: Digest,
    /// The `source` of each sealed directory that it mounts, by path.
    pub directories: BTreeMap<String, Digest>,
}

impl Origin {
    pub fn new(source: Digest, directories: BTreeMap<String, Digest>) -> Self {
        Self { version: VERSION, source, directories }
    }

    /// A nonce, then the ciphertext. Equal arguments give equal bytes.
    pub fn seal(&self, image_key: &Secret) -> Result<Vec<u8>> {
        let json = to_json(self)?;
        let nonce = fixed(&key(image_key, "nonce").mac(&json).0[..12], "a nonce")?;
        Ok([&nonce[..], &key(image_key, "text").encrypt(nonce, &[], &json)].concat())
    }

    pub fn open(sealed: &[u8], image_key: &Secret) -> Result<Self> {
        let changed = || refusal!(WrongImage, "the image's {ORIGIN_PATH} was changed; seal the image again");
        let (nonce, text) = sealed.split_first_chunk().ok_or_else(changed)?;
        let json = key(image_key, "text").decrypt(*nonce, &[], text).map_err(|_| changed())?;
        from_versioned(&json, "the image's origin", VERSION)
    }
}

fn key(image_key: &Secret, purpose: &str) -> Secret {
    image_key.derive("tcx v1 origin", &[purpose.as_bytes()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_opens_only_whole_and_for_its_image() {
        let (origin, key) =
            (Origin::new(Digest([1; 32]), [("/m".into(), Digest([2; 32]))].into()), Secret::random());
        let sealed = origin.seal(&key).unwrap();
        assert_eq!(
            (Origin::open(&sealed, &key).unwrap(), &sealed),
            (origin.clone(), &origin.seal(&key).unwrap())
        );
        assert!(Origin::open(&sealed, &Secret::random()).is_err());
        assert!((0..sealed.len()).all(|length| Origin::open(&sealed[..length], &key).is_err()));
    }
}

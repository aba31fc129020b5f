//! Symmetric keys.

use std::fmt;

use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hkdf, hmac,
    rand::{SecureRandom, SystemRandom},
};
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::{Digest, Result, encoding::fixed, refusal};

/// Bytes from the system's random source.
///
/// # Panics
/// If the kernel has no `getrandom`: nothing in tcx can safely go on without it.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system's random source failed");
    bytes
}

/// `N` secret bytes. They cannot be printed or serialised, and are wiped on drop. They live
/// on the heap, so that moving a `Secret` leaves no copy behind.
#[derive(Clone, ZeroizeOnDrop)]
pub struct Secret<const N: usize = 32>(Box<[u8]>);

impl<const N: usize> Secret<N> {
    pub fn random() -> Self {
        Self(Zeroizing::new(random::<N>()).as_slice().into())
    }

    pub fn from_slice(bytes: &[u8]) -> Result<Self> {
        Ok(Self(Zeroizing::new(fixed::<N>(bytes, "a key")?).as_slice().into()))
    }

    /// The bytes themselves. Every use is a place to audit.
    pub fn expose(&self) -> &[u8] {
        &self.0
    }
}

impl Secret {
    /// HKDF-SHA256, with `label` as the salt. The info is each part of `context` after its
    /// length (a big-endian u64), so that two different lists never give the same key.
    pub fn derive<const M: usize>(&self, label: &str, context: &[&[u8]]) -> Secret<M> {
        struct Length(usize);
        impl hkdf::KeyType for Length {
            fn len(&self) -> usize {
                self.0
            }
        }
        const { assert!(M <= 255 * 32) };
        let info: Vec<u8> =
            context.iter().flat_map(|part| [&(part.len() as u64).to_be_bytes(), *part].concat()).collect();
        let mut out = Secret(vec![0; M].into());
        hkdf::Salt::new(hkdf::HKDF_SHA256, label.as_bytes())
            .extract(&self.0)
            .expand(&[&info], Length(M))
            .and_then(|key| key.fill(&mut out.0))
            .expect("the length is within HKDF's limit");
        out
    }

    /// HMAC-SHA256.
    pub fn mac(&self, message: &[u8]) -> Digest {
        let mut out = [0; 32];
        out.copy_from_slice(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.0), message).as_ref());
        Digest(out)
    }

    /// AES-256-GCM. The caller never uses one `nonce` for two plaintexts under one key.
    pub fn encrypt(&self, nonce: [u8; 12], associated: &[u8], plaintext: &[u8]) -> Vec<u8> {
        let mut buffer = Vec::with_capacity(plaintext.len() + AES_256_GCM.tag_len());
        buffer.extend_from_slice(plaintext);
        self.gcm()
            .seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(associated), &mut buffer)
            .expect("what fits in memory is within GCM's limit");
        buffer
    }

    pub fn decrypt(
        &self,
        nonce: [u8; 12],
        associated: &[u8],
        ciphertext: &[u8],
    ) -> Result<Zeroizing<Vec<u8>>> {
        let mut buffer = Zeroizing::new(ciphertext.to_vec());
        let length = self
            .gcm()
            .open_in_place(Nonce::assume_unique_for_key(nonce), Aad::from(associated), &mut buffer)
            .map_err(|_| refusal!(BadSignature, "the data was changed, or the key is not its key"))?
            .len();
        buffer.truncate(length);
        Ok(buffer)
    }

    fn gcm(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &self.0).expect("a secret has 32 bytes"))
    }
}

impl<const N: usize> fmt::Debug for Secret<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derivation_separates_labels_and_boundaries() {
        let key = Secret::random();
        let derive = |label, context: &[&[u8]]| key.derive::<32>(label, context).expose().to_vec();
        assert_eq!(derive("a", &[b"xy", b"z"]), derive("a", &[b"xy", b"z"]));
        assert_ne!(derive("a", &[b"xy", b"z"]), derive("a", &[b"x", b"yz"]));
        assert_ne!(derive("a", &[b"x"]), derive("b", &[b"x"]));
    }

    #[test]
    fn decryption_needs_the_key_nonce_and_associated_data() {
        let key = Secret::random();
        let sealed = key.encrypt([1; 12], b"ad", b"text");
        assert_eq!(**key.decrypt([1; 12], b"ad", &sealed).unwrap(), *b"text");
        assert!(key.decrypt([2; 12], b"ad", &sealed).is_err());
        assert!(key.decrypt([1; 12], b"da", &sealed).is_err());
        assert!(Secret::random().decrypt([1; 12], b"ad", &sealed).is_err());
        assert_eq!(format!("{key:?}"), "Secret(..)");
    }
}

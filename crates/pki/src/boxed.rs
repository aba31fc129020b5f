//! Encryption to a public key: HPKE (RFC 9180) with X25519, HKDF-SHA256 and ChaCha20-Poly1305.

use hpke::{
    Deserializable, Kem, OpModeR, OpModeS, Serializable, aead::ChaCha20Poly1305, kdf::HkdfSha256,
    kem::X25519HkdfSha256,
};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Result, Secret, refusal};

type X25519 = X25519HkdfSha256;

/// The key that opens boxes.
pub struct BoxKey {
    private: <X25519 as Kem>::PrivateKey,
    public: BoxPublic,
}

/// The key that boxes are made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BoxPublic(#[serde(with = "hex")] pub [u8; 32]);

impl BoxKey {
    pub fn from_seed(seed: &Secret) -> Self {
        let (private, public) = X25519::derive_keypair(seed.expose());
        Self { private, public: BoxPublic(public.to_bytes().into()) }
    }

    pub fn public(&self) -> BoxPublic {
        self.public
    }

    pub fn open(&self, context: &[u8], boxed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let failed = || refusal!(BadSignature, "the data was changed, or was encrypted to another key");
        let (encapsulated, ciphertext) = boxed.split_at_checked(32).ok_or_else(failed)?;
        let encapsulated = <X25519 as Kem>::EncappedKey::from_bytes(encapsulated).map_err(|_| failed())?;
        hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, X25519>(
            &OpModeR::Base,
            &self.private,
            &encapsulated,
            context,
            ciphertext,
            &[],
        )
        .map(Zeroizing::new)
        .map_err(|_| failed())
    }
}

impl BoxPublic {
    /// The encapsulated key, then the ciphertext. It opens only with the same `context`.
    pub fn seal(&self, context: &[u8], plaintext: &[u8]) -> Result<Vec<u8>> {
        let failed = |e| refusal!(Malformed, "cannot encrypt to this public key: {e}");
        let public = <X25519 as Kem>::PublicKey::from_bytes(&self.0).map_err(failed)?;
        let (encapsulated, ciphertext) = hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, X25519>(
            &OpModeS::Base,
            &public,
            context,
            plaintext,
            &[],
        )
        .map_err(failed)?;
        Ok([encapsulated.to_bytes().as_slice(), &ciphertext].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_box_opens_only_for_its_key_and_context() {
        let key = BoxKey::from_seed(&Secret::random());
        let boxed = key.public().seal(b"here", b"text").unwrap();
        assert_eq!(**key.open(b"here", &boxed).unwrap(), *b"text");
        assert!(key.open(b"there", &boxed).is_err());
        assert!(key.open(b"here", &boxed[..20]).is_err());
        assert!(BoxKey::from_seed(&Secret::random()).open(b"here", &boxed).is_err());
    }
}

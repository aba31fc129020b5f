//! Signing keys. They are all Ed25519, whose signatures are deterministic: sealing the same
//! image twice gives the same bytes.

use std::sync::Arc;

use ring::signature::{Ed25519KeyPair, KeyPair};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{BoxPublic, Digest, Result, Secret, remembered, require};

/// What precedes the seed in a PKCS#8 Ed25519 key (RFC 8410, section 7).
const PKCS8_PREFIX: [u8; 16] = [0x30, 0x2e, 2, 1, 0, 0x30, 5, 6, 3, 0x2b, 0x65, 0x70, 4, 0x22, 4, 0x20];

#[derive(Clone)]
pub struct SigningKey {
    seed: Secret,
    pair: Arc<Ed25519KeyPair>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey(#[serde(with = "hex")] pub [u8; 32]);

/// The public keys that a guest makes at boot, and that its evidence vouches for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GuestKey {
    pub signing: PublicKey,
    pub encryption: BoxPublic,
}

impl SigningKey {
    pub fn generate() -> Self {
        Self::from_seed(Secret::random())
    }

    pub fn from_seed(seed: Secret) -> Self {
        let pair = Ed25519KeyPair::from_seed_unchecked(seed.expose()).expect("a secret has 32 bytes");
        Self { seed, pair: Arc::new(pair) }
    }

    pub fn seed(&self) -> &Secret {
        &self.seed
    }

    pub fn public(&self) -> PublicKey {
        let mut key = [0; 32];
        key.copy_from_slice(self.pair.public_key().as_ref());
        PublicKey(key)
    }

    /// The key as TLS libraries take it.
    pub fn pkcs8(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new([&PKCS8_PREFIX, self.seed.expose()].concat())
    }

    /// Signs `message` as a thing of this `kind`; the signature is good for no other kind,
    /// and is never a certificate's or a TLS handshake's.
    pub fn sign(&self, kind: &str, message: &[u8]) -> Vec<u8> {
        self.pair.sign(&labelled(kind, message)).as_ref().to_vec()
    }
}

impl PublicKey {
    pub fn id(&self) -> Digest {
        Digest::of(&self.0)
    }

    pub fn verify(&self, kind: &str, message: &[u8], signature: &[u8]) -> Result<()> {
        let is_good = remembered::is_good(self, &labelled(kind, message), signature);
        require!(is_good, BadSignature, "the signature on the {kind} is wrong");
        Ok(())
    }
}

fn labelled(kind: &str, message: &[u8]) -> Vec<u8> {
    [b"tcx v1\0", kind.as_bytes(), b"\0", message].concat()
}

impl rcgen::PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

impl rcgen::PublicKeyData for SigningKey {
    fn der_bytes(&self) -> &[u8] {
        self.pair.public_key().as_ref()
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}

impl rcgen::SigningKey for SigningKey {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        Ok(self.pair.sign(message).as_ref().to_vec())
    }
}

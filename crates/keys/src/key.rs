//! One key, and what it can do.

use p256::{
    PublicKey, SecretKey,
    ecdsa::{Signature, SigningKey, signature::hazmat::PrehashSigner},
    pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePublicKey, LineEnding},
};
use tcx_pki::{Name, Result, Secret, encoding::fixed, refusal, require};
use zeroize::Zeroizing;

#[derive(Clone, Copy)]
pub enum Kind {
    P256,
    Aes,
}

pub enum Key {
    P256(SigningKey),
    Aes(Secret),
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::P256 => "p256",
            Self::Aes => "aes256",
        }
    }
}

impl Key {
    /// The same seed and name always give the same key.
    pub fn derive(kind: Kind, seed: &Secret, name: &Name) -> Self {
        let mut attempt = 0u32;
        loop {
            let context = [kind.name().as_bytes(), name.as_str().as_bytes(), &attempt.to_be_bytes()];
            let bytes: Secret = seed.derive("tcx derived key 1", &context);
            match kind {
                Kind::Aes => return Self::Aes(bytes),
                // One in four billion is not below the group's order.
                Kind::P256 => match SigningKey::from_slice(bytes.expose()) {
                    Ok(key) => return Self::P256(key),
                    Err(_) => attempt += 1,
                },
            }
        }
    }

    /// A P-256 key in PEM, among other blocks or not, or an AES key as 32 bytes or 64 hex digits.
    pub fn parse(secret: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(secret);
        let text = Zeroizing::new(text.replace('\r', ""));
        let block = |label: &str| {
            let (begin, end) = (format!("-----BEGIN {label}-----"), format!("-----END {label}-----"));
            text.get(text.find(&begin)?..text.find(&end)? + end.len())
        };
        let p256 = block("PRIVATE KEY").and_then(|pem| SecretKey::from_pkcs8_pem(pem).ok());
        let p256 = p256.or_else(|| SecretKey::from_sec1_pem(block("EC PRIVATE KEY")?).ok());
        // Half as many hex digits are a key of 128 bits, and not 32 bytes of one.
        let digits = hex::decode(text.trim()).map(Zeroizing::new);
        let aes = || Secret::from_slice(digits.as_ref().map_or(secret, |bytes| bytes.as_slice())).ok();
        p256.map(|key| Self::P256(key.into())).or_else(|| aes().map(Self::Aes)).ok_or_else(|| {
            refusal!(
                Malformed,
                "its secret is neither an unencrypted P-256 key in PEM nor an AES key of 32 bytes or 64 hex digits; RSA is not supported"
            )
        })
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::P256(_) => Kind::P256,
            Self::Aes(_) => Kind::Aes,
        }
    }

    /// Its public half, uncompressed.
    pub fn point(&self) -> Option<Vec<u8>> {
        Some(self.p256().ok()?.verifying_key().to_encoded_point(false).as_bytes().into())
    }

    pub fn public_pem(&self) -> Result<String> {
        let pem = PublicKey::from(self.p256()?.verifying_key()).to_public_key_pem(LineEnding::LF);
        pem.map_err(|e| refusal!(Internal, "cannot encode the public key: {e}"))
    }

    /// ECDSA, with RFC 6979's nonces.
    pub fn sign(&self, digest: &[u8], is_raw: bool) -> Result<Vec<u8>> {
        require!((20..=64).contains(&digest.len()), Malformed, "a digest has from 20 to 64 bytes");
        let signature: Signature =
            self.p256()?.sign_prehash(digest).map_err(|e| refusal!(Internal, "cannot sign: {e}"))?;
        Ok(if is_raw { signature.to_vec() } else { signature.to_der().as_bytes().into() })
    }

    /// The shared point's x. The peer's key is checked to be on the curve.
    pub fn agree(&self, peer: &[u8]) -> Result<Vec<u8>> {
        let pem = || PublicKey::from_public_key_pem(str::from_utf8(peer).ok()?.trim()).ok();
        let peer = PublicKey::from_sec1_bytes(peer)
            .ok()
            .or_else(|| PublicKey::from_public_key_der(peer).ok())
            .or_else(pem);
        let peer = peer.ok_or_else(|| {
            refusal!(Malformed, "the body is not a P-256 public key in PEM or DER, or as a point; with curl, use --data-binary")
        })?;
        Ok(p256::ecdh::diffie_hellman(self.p256()?.as_nonzero_scalar(), peer.as_affine())
            .raw_secret_bytes()
            .to_vec())
    }

    /// AES-256-GCM: the nonce, the ciphertext and the tag.
    pub fn encrypt(&self, nonce: &[u8], associated: &[u8], plaintext: &[u8]) -> Result<Vec<u8>> {
        Ok([nonce, &self.aes()?.encrypt(fixed(nonce, "the nonce")?, associated, plaintext)].concat())
    }

    pub fn decrypt(&self, associated: &[u8], encrypted: &[u8]) -> Result<Vec<u8>> {
        let short = || refusal!(BadSignature, "the data was cut short");
        let (nonce, rest) = encrypted.split_first_chunk().ok_or_else(short)?;
        Ok(self.aes()?.decrypt(*nonce, associated, rest)?.to_vec())
    }

    fn p256(&self) -> Result<&SigningKey> {
        let Self::P256(key) = self else {
            return Err(refusal!(
                Unsupported,
                "an AES key only encrypts and decrypts, and has no public half"
            ));
        };
        Ok(key)
    }

    fn aes(&self) -> Result<&Secret> {
        let Self::Aes(key) = self else {
            return Err(refusal!(Unsupported, "a P-256 key does not encrypt; make a key with type=aes256"));
        };
        Ok(key)
    }
}

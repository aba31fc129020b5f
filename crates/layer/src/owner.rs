//! The owner's secret, and every key that comes from it.

use tcx_pki::{Digest, Secret};

/// All that decides how a layer's bytes are encrypted. A format that differs in any way
/// changes this text, and so gets other keys.
const LAYER_FORMAT: &[u8] = b"erofs aes-256-xts-plain64 hmac-sha256 4096";

/// The root of an owner's image keys. The epoch counts the times that it was replaced.
#[derive(Clone, Debug)]
pub struct OwnerSecret {
    pub epoch: u32,
    pub secret: Secret,
}

impl OwnerSecret {
    /// Set in the epoch of what credentials seal.
    pub const DELEGATED: u32 = 1 << 31;

    /// What the owner's credentials seal with. It opens nothing that this one sealed, and no log.
    #[must_use]
    pub fn delegated(&self) -> Self {
        let secret = self.secret.derive("tcx v1 credentials", &[&self.epoch.to_be_bytes()]);
        Self { epoch: self.epoch | Self::DELEGATED, secret }
    }

    /// The key for the file system whose bytes, in whole blocks, have the digest `contents`:
    /// 64 bytes for AES-XTS, then 32 for the HMAC.
    pub fn layer_key(&self, contents: Digest) -> Secret<96> {
        self.secret.derive("tcx v1 layer key", &[&self.epoch.to_be_bytes(), LAYER_FORMAT, &contents.0])
    }

    /// Names a manifest's clear fields and body, and tells nothing of the body.
    pub(crate) fn key_id(&self, clear: &[u8], body: &[u8]) -> Digest {
        let key: Secret = self.secret.derive("tcx v1 image key id", &[&self.epoch.to_be_bytes(), clear]);
        key.mac(body)
    }

    pub(crate) fn image_key(&self, key_id: Digest) -> Secret {
        self.secret.derive("tcx v1 image key", &[&self.epoch.to_be_bytes(), &key_id.0])
    }
}

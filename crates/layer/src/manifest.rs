//! The signed description of an image, with its configuration and keys encrypted inside.

use serde::{Deserialize, Serialize};
use tcx_pki::{
    Digest, Document, Name, Result, Role, Secret,
    encoding::{base64, to_json},
    refusal, require,
};
use zeroize::Zeroizing;

use crate::{ImageConfig, Layer, OwnerSecret};

/// The most layers that an image may have.
pub const MAX_LAYERS: usize = 256;

/// No signed manifest is larger: read no more than this.
pub const MAX_MANIFEST_BYTES: u64 = 1 << 20;

const MAX_BODY: usize = 384 << 10;

/// The body is padded to a multiple of this, to blur the length of the configuration.
const BODY_PADDING: usize = 1024;

/// Each image key encrypts one body, because the key depends on it.
const NONCE: [u8; 12] = [0; 12];

const LAYER_KEY: usize = 96;

/// An image. Its id is the digest of the payload of the envelope that holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub version: u32,
    pub domain: Digest,
    pub owner: Name,
    pub epoch: u32,
    /// Lowest first.
    pub layers: Vec<Layer>,
    key_id: Digest,
    #[serde(with = "base64")]
    body: Vec<u8>,
}

/// What the image key reveals.
#[derive(Clone, Debug)]
pub struct Contents {
    pub config: ImageConfig,
    /// One for each layer; `None` for a public one.
    pub layer_keys: Vec<Option<Secret<LAYER_KEY>>>,
}

impl Document for Manifest {
    const KIND: &'static str = "image manifest";
    const SIGNER: Role = Role::Owner;
}

impl Manifest {
    /// Encrypts `contents`. Equal arguments give an equal manifest.
    pub fn seal(
        domain: Digest,
        owner: Name,
        secret: &OwnerSecret,
        layers: Vec<Layer>,
        contents: &Contents,
    ) -> Result<Self> {
        require!(
            layers.iter().map(Layer::is_sealed).eq(contents.layer_keys.iter().map(Option::is_some)),
            BadLayer,
            "each sealed layer needs one key, and a public layer none"
        );
        let mut manifest = Self {
            version: Self::VERSION,
            domain,
            owner,
            epoch: secret.epoch,
            layers,
            key_id: Digest([0; 32]),
            body: Vec::new(),
        };
        let (clear, body) = (manifest.clear_fields()?, contents.encode()?);
        manifest.key_id = secret.key_id(&clear, &body);
        manifest.body = secret.image_key(manifest.key_id).encrypt(NONCE, &clear, &body);
        manifest.validate()?;
        Ok(manifest)
    }

    /// The image key, which a grant carries. It is checked to open this manifest.
    pub fn key(&self, secret: &OwnerSecret) -> Result<Secret> {
        self.validate()?;
        require!(
            secret.epoch == self.epoch,
            WrongOwner,
            "the image was sealed with the owner's secret of epoch {}, and this one is of epoch {}; use the latest identity, or seal it again",
            self.epoch,
            secret.epoch
        );
        let key = secret.image_key(self.key_id);
        require!(
            self.open(&key).is_ok(),
            WrongOwner,
            "the image was sealed by owner {} with another secret than yours; use that identity, or seal the image yourself",
            self.owner
        );
        Ok(key)
    }

    pub fn open(&self, key: &Secret) -> Result<Contents> {
        self.validate()?;
        let body = key.decrypt(NONCE, &self.clear_fields()?, &self.body).map_err(|_| {
            refusal!(
                WrongImage,
                "the key does not open this image: it is another image's, or the manifest was changed"
            )
        })?;
        Contents::decode(&body, &self.layers)
    }

    /// Checks the limits. [`Self::key`] and [`Self::open`] do so themselves, and each
    /// [`Layer`] is checked when it is parsed.
    pub fn validate(&self) -> Result<()> {
        require!(
            self.version == Self::VERSION,
            UnsupportedVersion,
            "the image has format version {}; upgrade tcx",
            self.version
        );
        require!(
            self.layers.len() <= MAX_LAYERS,
            BadLayer,
            "the image has {} layers, and the limit is {MAX_LAYERS}; merge some",
            self.layers.len()
        );
        require!(
            self.body.len() <= MAX_BODY,
            Malformed,
            "the image's configuration is larger than {} KiB; move data into files",
            MAX_BODY >> 10
        );
        Ok(())
    }

    fn clear_fields(&self) -> Result<Vec<u8>> {
        to_json(&(self.version, self.domain, &self.owner, self.epoch, &self.layers))
    }
}

impl Contents {
    /// The sealed layers' keys, then the configuration as JSON, then spaces.
    fn encode(&self) -> Result<Zeroizing<Vec<u8>>> {
        let config = Zeroizing::new(to_json(&self.config)?);
        let keys = self.layer_keys.iter().flatten();
        let length = (keys.clone().count() * LAYER_KEY + config.len()).next_multiple_of(BODY_PADDING);
        let mut body = Zeroizing::new(Vec::with_capacity(length));
        keys.for_each(|key| body.extend_from_slice(key.expose()));
        body.extend_from_slice(&config);
        body.resize(length, b' ');
        Ok(body)
    }

    fn decode(mut body: &[u8], layers: &[Layer]) -> Result<Self> {
        // The parser's own message could quote the configuration.
        let malformed = || {
            refusal!(
                Malformed,
                "the encrypted part of the image's manifest is malformed; seal the image again"
            )
        };
        let mut next_key = || Secret::from_slice(body.split_off(..LAYER_KEY).ok_or_else(malformed)?);
        let layer_keys = layers
            .iter()
            .map(|layer| layer.is_sealed().then(&mut next_key).transpose())
            .collect::<Result<_>>()?;
        Ok(Self { config: serde_json::from_slice(body).map_err(|_| malformed())?, layer_keys })
    }
}

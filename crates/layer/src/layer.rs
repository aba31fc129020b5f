//! One layer of an image, as a manifest describes it.

use serde::{Deserialize, Serialize};
use tcx_pki::{Digest, Refusal, Result, require};

use crate::{BLOCK, Geometry, LAYERS_PATH};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// Encrypted and authenticated.
    Sealed,
    /// Authenticated only.
    Public,
}

/// Everything but the key that is needed to open a layer's disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct Layer {
    /// Names the disk file. It is the digest of the other fields, which fix every readable byte.
    pub digest: Digest,
    geometry: Geometry,
    root: Digest,
}

impl Layer {
    /// The layer whose hash tree has this `root`.
    pub fn new(geometry: Geometry, root: Digest) -> Self {
        let kind: &[u8] = match geometry.kind() {
            Kind::Sealed => b"tcx v1 sealed layer\0",
            Kind::Public => b"tcx v1 public layer\0",
        };
        Self {
            digest: Digest::of(&[kind, &geometry.data().end.to_be_bytes(), &root.0].concat()),
            geometry,
            root,
        }
    }

    /// The disk file, relative to a sealed image's root.
    pub fn path(&self) -> String {
        format!("{LAYERS_PATH}/{}", self.digest)
    }

    /// The size of the disk file.
    pub fn disk_bytes(&self) -> u64 {
        self.geometry.disk_blocks() * BLOCK
    }

    pub fn is_sealed(&self) -> bool {
        self.geometry.kind() == Kind::Sealed
    }

    pub fn geometry(&self) -> Geometry {
        self.geometry
    }

    /// dm-verity's root hash.
    pub fn root(&self) -> Digest {
        self.root
    }
}

/// A layer in JSON, not yet checked.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    digest: Digest,
    kind: Kind,
    blocks: u64,
    root: Digest,
}

impl TryFrom<Stored> for Layer {
    type Error = Refusal;

    fn try_from(stored: Stored) -> Result<Self> {
        let layer = Self::new(Geometry::new(stored.kind, stored.blocks)?, stored.root);
        require!(
            layer.digest == stored.digest,
            BadLayer,
            "layer {} does not match its own description",
            stored.digest.short()
        );
        Ok(layer)
    }
}

impl From<Layer> for Stored {
    fn from(Layer { digest, geometry, root }: Layer) -> Self {
        Self { digest, kind: geometry.kind(), blocks: geometry.data().end, root }
    }
}

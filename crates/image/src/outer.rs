//! The ordinary OCI image that carries a sealed one.

use anyhow::{Context, Result};
use serde_json::json;
use tcx_layer::{MANIFEST_PATH, MAX_MANIFEST_BYTES};

use crate::{
    oci::{self, BlobId, Descriptor, Process},
    progress::Meter,
    region::{Hashing, Rope, read_limited},
    source::Image,
    tarfile::{self, Kind, Metadata, Reader},
};

#[derive(Clone)]
pub struct Blob {
    pub descriptor: Descriptor,
    pub bytes: Rope,
}

pub struct Outer {
    /// One for each distinct disk, then the one that holds the signed manifest.
    pub layers: Vec<Blob>,
    pub config: Blob,
    pub manifest: Blob,
}

impl Blob {
    /// An uncompressed tar layer that holds one file, and the directories above it.
    pub fn layer(path: &str, content: Rope, meter: &Meter) -> Result<Self> {
        let mut tar = Rope::default();
        for (slash, _) in path.match_indices('/') {
            tar.append(tarfile::header(
                &path.as_bytes()[..=slash],
                &Kind::Directory,
                &Metadata::with_mode(0o755),
            )?);
        }
        tar.append(tarfile::member(path, content)?);
        tar.append(tarfile::END.to_vec());
        Self::new(oci::LAYER, tar, meter)
    }

    pub fn id(&self) -> BlobId {
        self.descriptor.digest
    }

    fn json(media_type: &str, value: serde_json::Value) -> Result<Self> {
        Self::new(media_type, oci::canonical(value).into(), &Meter::silent())
    }

    fn new(media_type: &str, bytes: Rope, meter: &Meter) -> Result<Self> {
        let (digest, size) = Hashing::new(meter.over(bytes.size()).reader(bytes.clone())).finish()?;
        let descriptor = Descriptor {
            media_type: media_type.into(),
            digest: BlobId(digest),
            size,
            platform: None,
            annotations: Default::default(),
        };
        Ok(Self { descriptor, bytes })
    }
}

impl Outer {
    pub fn new(mut layers: Vec<Blob>, signed_manifest: Vec<u8>, process: &Process) -> Result<Self> {
        layers.push(Blob::layer(MANIFEST_PATH, signed_manifest.into(), &Meter::silent())?);
        let config = json!({
            "architecture": oci::ARCHITECTURE,
            "os": oci::OS,
            "created": "1970-01-01T00:00:00Z",
            "config": process.visible(),
            "rootfs": { "type": "layers", "diff_ids": layers.iter().map(Blob::id).collect::<Vec<_>>() },
        });
        let config = Blob::json(oci::CONFIG, config)?;
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": oci::MANIFEST,
            "config": config.descriptor,
            "layers": layers.iter().map(|layer| &layer.descriptor).collect::<Vec<_>>(),
        });
        Ok(Self { layers, config, manifest: Blob::json(oci::MANIFEST, manifest)? })
    }

    /// The layers that hold disks.
    pub fn disks(&self) -> &[Blob] {
        &self.layers[..self.layers.len() - 1]
    }

    pub fn size(&self) -> u64 {
        self.layers.iter().chain([&self.config, &self.manifest]).map(|blob| blob.descriptor.size).sum()
    }
}

/// The signed manifest in the top layer, or `None` if the image is not sealed.
pub fn signed_manifest(image: &Image) -> Result<Option<Vec<u8>>> {
    let Some(top) = image.layers.last().filter(|_| image.process.is_sealed()) else { return Ok(None) };
    let found = top.with_tar(&Meter::silent(), |tar| {
        let mut reader = Reader::new(tar);
        while let Some(entry) = reader.next()? {
            if tarfile::components(&entry.path) == tarfile::components(MANIFEST_PATH.as_bytes()) {
                return read_limited(entry.content.stored, MAX_MANIFEST_BYTES, "the signed manifest")
                    .map(Some);
            }
        }
        Ok(None)
    })?;
    found.context("layers were added to the image after it was sealed; add them to the original, and run `tcx image seal` again").map(Some)
}

//! The ordinary OCI image that carries a sealed one.

use anyhow::{Context, Result, bail};
use oci_client::Reference;
use serde_json::json;
use tcx_layer::{Layer, MANIFEST_PATH, MAX_MANIFEST_BYTES, ORIGIN_PATH};

use crate::{
    oci::{self, BlobId, Descriptor, Process},
    progress::Meter,
    region::{Hashing, Rope, read_limited},
    source::{Image, SourceLayer},
    tarfile::{self, Kind, Metadata, Reader},
};

#[derive(Clone)]
pub struct Blob {
    pub descriptor: Descriptor,
    pub bytes: Rope,
    /// A repository that has it already.
    pub lender: Option<Reference>,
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
        Self::new(oci::LAYER, tar_of(path, content, None)?, meter)
    }

    /// The layer of another sealed image, which holds this disk. It is read only if a destination lacks it.
    pub fn borrowed(disk: &Layer, source: SourceLayer, lender: Option<Reference>) -> Result<Self> {
        let unread = Rope::later(disk.disk_bytes(), || bail!("only its size is needed"));
        let (digest, size) = (source.diff_id, tar_of(&disk.path(), unread, None)?.size());
        let bytes = Rope::later(size, move || source.with_tar(&Meter::silent(), Ok));
        Ok(Self { lender, ..Self::described(oci::LAYER, digest, bytes) })
    }

    pub fn id(&self) -> BlobId {
        self.descriptor.digest
    }

    fn json(media_type: &str, value: serde_json::Value) -> Result<Self> {
        Self::new(media_type, oci::canonical(value).into(), &Meter::silent())
    }

    fn new(media_type: &str, bytes: Rope, meter: &Meter) -> Result<Self> {
        let (digest, _) = Hashing::new(meter.over(bytes.size()).reader(bytes.clone())).finish()?;
        Ok(Self::described(media_type, BlobId(digest), bytes))
    }

    fn described(media_type: &str, digest: BlobId, bytes: Rope) -> Self {
        let (media_type, size) = (media_type.into(), bytes.size());
        let descriptor =
            Descriptor { media_type, digest, size, platform: None, annotations: Default::default() };
        Self { descriptor, bytes, lender: None }
    }
}

/// With the directories above `path`, and then `more`.
fn tar_of(path: &str, content: Rope, more: Option<Rope>) -> Result<Rope> {
    let mut tar = Rope::default();
    for (slash, _) in path.match_indices('/') {
        tar.append(tarfile::header(
            &path.as_bytes()[..=slash],
            &Kind::Directory,
            &Metadata::with_mode(0o755),
        )?);
    }
    tar.append(tarfile::member(path, content)?);
    tar.append(more.unwrap_or_default());
    tar.append(tarfile::END.to_vec());
    Ok(tar)
}

impl Outer {
    pub fn new(
        mut layers: Vec<Blob>,
        signed_manifest: Vec<u8>,
        origin: Option<Vec<u8>>,
        process: &Process,
    ) -> Result<Self> {
        let origin = origin.map(|origin| tarfile::member(ORIGIN_PATH, origin.into())).transpose()?;
        layers.push(Blob::new(
            oci::LAYER,
            tar_of(MANIFEST_PATH, signed_manifest.into(), origin)?,
            &Meter::silent(),
        )?);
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
    if image.layers.is_empty() || !image.process.is_sealed() {
        return Ok(None);
    }
    top_file(image, MANIFEST_PATH)?.context("layers were added to the image after it was sealed; add them to the original, and run `tcx image seal` again").map(Some)
}

/// A small file of the top layer.
pub fn top_file(image: &Image, path: &str) -> Result<Option<Vec<u8>>> {
    let Some(top) = image.layers.last() else { return Ok(None) };
    top.with_tar(&Meter::silent(), |tar| {
        let mut reader = Reader::new(tar);
        while let Some(entry) = reader.next()? {
            if tarfile::components(&entry.path) == tarfile::components(path.as_bytes()) {
                return read_limited(entry.content.stored, MAX_MANIFEST_BYTES, "the signed manifest")
                    .map(Some);
            }
        }
        Ok(None)
    })
}

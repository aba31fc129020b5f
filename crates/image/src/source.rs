//! An image that is being read, wherever it is.

use std::{io::Read, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use tcx_pki::Digest;

use crate::{
    oci::{self, BlobId, Config, Descriptor, Listing, MAX_DOCUMENT, Platform, Process},
    region::{Region, read_limited},
};

/// How many indexes may lie inside one another.
const MAX_NESTING: usize = 4;

/// An image whose configuration has been checked, and whose layers have not been read.
pub struct Image {
    /// The digest of its configuration.
    pub id: Digest,
    pub process: Process,
    /// Lowest first.
    pub layers: Vec<SourceLayer>,
}

pub struct SourceLayer {
    /// The digest of the uncompressed tar file.
    pub diff_id: BlobId,
    pub blob: SourceBlob,
}

pub struct SourceBlob {
    /// An archive from an old Docker records none.
    pub id: Option<BlobId>,
    pub size: u64,
    pub open: Box<dyn Fn() -> Result<Opened> + Send + Sync>,
}

/// Bytes that nothing has checked yet.
pub enum Opened {
    File(Region),
    Stream(Box<dyn Read>),
}

/// A store that finds things by digest.
pub trait Blobs: Send + Sync + 'static {
    fn blob(&self, id: BlobId) -> Result<Opened>;

    /// An index or a manifest.
    fn listing(&self, id: BlobId) -> Result<Opened> {
        self.blob(id)
    }
}

impl Image {
    pub fn new(config: &[u8], blobs: Vec<SourceBlob>) -> Result<Self> {
        let id = Digest::of(config);
        let Config { platform, config, rootfs } = oci::parse(config, "the image's configuration")?;
        ensure!(
            platform.is_supported(),
            "the image is for {platform}, and tcx runs only linux/amd64; build it for that platform"
        );
        let diff_ids = rootfs.diff_ids.unwrap_or_default();
        ensure!(
            diff_ids.len() == blobs.len(),
            "the image has {} layers, and its configuration lists {}",
            blobs.len(),
            diff_ids.len()
        );
        let layers =
            diff_ids.into_iter().zip(blobs).map(|(diff_id, blob)| SourceLayer { diff_id, blob }).collect();
        Ok(Self { id, process: config.unwrap_or_default(), layers })
    }

    /// Follows an index or a manifest to the image for linux/amd64.
    pub fn resolve(store: Arc<dyn Blobs>, mut listing: Listing) -> Result<Self> {
        for _ in 0..=MAX_NESTING {
            let Some(manifests) = &listing.manifests else { return Self::from_manifest(&store, listing) };
            let id = choose(manifests)?.digest;
            listing = oci::parse(
                &store.listing(id)?.document(Some(id), "the image's manifest")?,
                "the image's manifest",
            )?;
        }
        bail!("the image's indexes are nested more than {MAX_NESTING} deep")
    }

    fn from_manifest(store: &Arc<dyn Blobs>, manifest: Listing) -> Result<Self> {
        let id = manifest
            .config
            .context("the manifest is not that of an OCI or Docker (schema 2) image; push the image again")?
            .digest;
        let blobs =
            manifest.layers.unwrap_or_default().into_iter().map(|Descriptor { digest, size, .. }| {
                let store = store.clone();
                SourceBlob { id: Some(digest), size, open: Box::new(move || store.blob(digest)) }
            });
        Self::new(&store.blob(id)?.document(Some(id), "the image's configuration")?, blobs.collect())
    }
}

impl Opened {
    pub fn reader(self) -> Box<dyn Read> {
        match self {
            Self::File(region) => Box::new(region),
            Self::Stream(stream) => stream,
        }
    }

    /// Reads a JSON document, and checks its digest if there is one.
    pub fn document(self, id: Option<BlobId>, what: &str) -> Result<Vec<u8>> {
        let bytes = read_limited(self.reader(), MAX_DOCUMENT, what)?;
        id.map_or(Ok(()), |id| id.check(Digest::of(&bytes), what)).map(|()| bytes)
    }
}

/// The entry for linux/amd64 that asks least of the CPU, or else one that names no platform.
fn choose(manifests: &[Descriptor]) -> Result<&Descriptor> {
    let supported = manifests.iter().filter_map(|entry| {
        Some((entry.platform.as_ref().filter(|platform| platform.is_supported())?, entry))
    });
    let best = supported.min_by_key(|(platform, _)| &platform.variant).map(|(_, entry)| entry);
    best.or_else(|| manifests.iter().find(|entry| entry.platform.is_none())).with_context(|| {
        let platforms: Vec<String> =
            manifests.iter().flat_map(|entry| &entry.platform).map(Platform::to_string).collect();
        format!(
            "the index has no image for linux/amd64, only for [{}]; build it for that platform",
            platforms.join(", ")
        )
    })
}

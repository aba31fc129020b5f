//! A sealed directory, as part of another image. Its disk is neither sealed again, nor as a rule fetched.

use anyhow::{Context, Result, bail, ensure};
use tcx_layer::{Contents, ImageConfig, Layer, Manifest, ORIGIN_PATH, Origin};
use tcx_pki::{Digest, Envelope, Secret};

use crate::{
    Location,
    outer::{self, Blob},
    source::Image,
    store,
};

pub struct SealedDirectory {
    /// Signed, and not yet verified.
    pub manifest: Vec<u8>,
    origin: Option<Vec<u8>>,
    image: Image,
    location: Location,
}

#[derive(Clone)]
pub struct Mounted {
    pub(crate) path: String,
    pub(crate) layer: Layer,
    pub(crate) key: Option<Secret<96>>,
    pub(crate) source: Digest,
    pub(crate) blob: Blob,
}

impl SealedDirectory {
    pub async fn find(location: &Location) -> Result<Self> {
        let own = location.clone();
        let found = tokio::task::spawn_blocking(move || {
            let image = store::read(&own)?;
            let manifest =
                outer::signed_manifest(&image)?.context("it is not sealed; use `tcx image seal-dir`")?;
            anyhow::Ok(Self { manifest, origin: outer::top_file(&image, ORIGIN_PATH)?, image, location: own })
        });
        found.await?.with_context(|| format!("cannot read {location}"))
    }

    /// `key` is that of its manifest, which the caller has verified.
    pub fn at(self, path: &str, key: &Secret) -> Result<Mounted> {
        let manifest: Manifest = Envelope::parse(&self.manifest)?.unverified()?;
        let Contents { config, mut layer_keys } = manifest.open(key)?;
        let other =
            || format!("{} is a sealed image, and no directory; use `tcx image seal-dir`", self.location);
        ensure!(config == ImageConfig::default(), other());
        let ([layer], Some(origin), Some(disk)) =
            (&manifest.layers[..], &self.origin, self.image.layers.into_iter().next())
        else {
            bail!(other());
        };
        let lender = match &self.location {
            Location::Registry { reference, .. } => Some(reference.clone()),
            _ => None,
        };
        Ok(Mounted {
            path: path.into(),
            layer: layer.clone(),
            key: layer_keys.pop().flatten(),
            source: Origin::open(origin, key)?.source,
            blob: Blob::borrowed(layer, disk, lender)?,
        })
    }
}

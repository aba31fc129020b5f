//! All of a sealed image but its signature.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Result, ensure};
use tcx_layer::{Contents, ImageConfig, Layer, Origin};
use tcx_pki::{Digest, Secret};

use crate::{Mounted, outer::Blob};

pub struct Built {
    pub layer: Layer,
    pub key: Option<Secret<96>>,
    pub blob: Blob,
}

pub struct Parts {
    pub layers: Vec<Layer>,
    pub contents: Contents,
    pub blobs: Vec<Blob>,
    pub origin: Origin,
}

impl Parts {
    /// `stack` has the index in `built` of the layer at each height.
    pub fn new(built: Vec<Built>, stack: &[usize], config: ImageConfig, source: Digest) -> Self {
        let (layers, layer_keys) =
            stack.iter().map(|&at| (built[at].layer.clone(), built[at].key.clone())).unzip();
        let blobs = built.into_iter().map(|built| built.blob).collect();
        Self {
            layers,
            contents: Contents { config, layer_keys },
            blobs,
            origin: Origin::new(source, BTreeMap::new()),
        }
    }

    pub fn mounting(mut self, mut mounts: Vec<Mounted>) -> Result<Self> {
        mounts.sort_by(|one, other| one.path.cmp(&other.path));
        for (place, Mounted { path, layer, key, source, blob }) in mounts.into_iter().enumerate() {
            let config = &mut self.contents.config;
            let volumes = config.volumes.iter().filter(|volume| Path::new(volume).starts_with(&path));
            let mut taken =
                config.directories.keys().filter(|other| Path::new(&path).starts_with(other)).chain(volumes);
            ensure!(
                taken.next().is_none(),
                "another mount or a VOLUME overlaps the directory at {path}; move one"
            );
            config.directories.insert(path.clone(), self.layers.len());
            self.origin.directories.insert(path, source);
            self.layers.push(layer);
            self.contents.layer_keys.push(key);
            // A node unpacks a layer again whenever one below it changes, so these are the lowest.
            self.blobs.insert(place, blob);
        }
        Ok(self)
    }
}

//! Layers from directories, for running an ordinary image. Everything here blocks, and
//! needs the right to read every file and its `trusted.` attributes.

mod cache;
mod walk;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use cache::Cache;
use tcx_layer::{Layer, OwnerSecret};
use tcx_pki::Secret;

use crate::{disk, erofs::Mkfs, progress::Meter, store::Staged};

pub struct Converted {
    pub layer: Layer,
    /// Unless it is public.
    pub key: Option<Secret<96>>,
    pub disk: PathBuf,
}

/// Writes the disk of a public layer to `out`, whole or not at all. `dir` is one lower
/// directory of an overlay mount, or a whole root.
pub fn directory(dir: &Path, out: &Path) -> Result<Layer> {
    Ok(sealing(dir, out, None)?.layer)
}

/// As [`directory`], and with a `secret`, sealed.
pub fn sealing(dir: &Path, out: &Path, secret: Option<&OwnerSecret>) -> Result<Converted> {
    let convert = || {
        let staged = Staged::new(out)?;
        Mkfs::find()?.build(staged.file(), |writer| walk::write(dir, writer))?;
        let (layer, key) = match secret {
            Some(secret) => {
                disk::seal(staged.file(), secret, &Meter::silent()).map(|(layer, key)| (layer, Some(key)))?
            }
            None => (disk::publish(staged.file(), &Meter::silent())?, None),
        };
        staged.commit().map(|()| Converted { layer, key, disk: out.into() })
    };
    convert().with_context(|| format!("cannot convert {} to a layer", dir.display()))
}

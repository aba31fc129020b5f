//! Public layers from directories, for running an ordinary image. Everything here blocks, and
//! needs the right to read every file and its `trusted.` attributes.

mod cache;
mod walk;

use std::path::Path;

use anyhow::{Context, Result};
pub use cache::Cache;
use tcx_layer::Layer;

use crate::{disk, erofs::Mkfs, progress::Meter, store::Staged};

/// Writes the disk of a public layer to `out`, whole or not at all. `dir` is one lower
/// directory of an overlay mount, or a whole root.
pub fn directory(dir: &Path, out: &Path) -> Result<Layer> {
    let convert = || {
        let staged = Staged::new(out)?;
        Mkfs::find()?.build(staged.file(), |writer| walk::write(dir, writer))?;
        let layer = disk::publish(staged.file(), &Meter::silent())?;
        staged.commit().map(|()| layer)
    };
    convert().with_context(|| format!("cannot convert {} to a layer", dir.display()))
}

//! Registries, archives and sealing.
//!
//! ```text
//! store ─► source ─► unpack ─► tree ─┐                  ┌► outer ─► store      (seal)
//!                                    ├► erofs ─► disk ──┤
//!                        directory ──┘                  └► a file              (convert)
//! ```
//!
//! Plaintext is only ever written to files that have no name.

pub mod convert;
mod directory;
mod disk;
mod erofs;
mod location;
mod mounted;
mod oci;
mod outer;
mod progress;
mod pulled;
mod region;
mod seal;
mod source;
mod store;
mod tarfile;
mod tree;
mod unpack;

use anyhow::{Context, Result};
pub use location::Location;
pub use mounted::{Mounted, SealedDirectory};
pub use progress::{Progress, Stage};
pub use pulled::{Converted, Found, Pulled};
pub use seal::{Public, Sealed, Sealer};
use tcx_layer::Origin;
use tcx_pki::Secret;

/// The signed manifest of a sealed image, not yet verified. No other layer is fetched.
pub async fn read_manifest(source: &Location) -> Result<Vec<u8>> {
    let location = source.clone();
    let manifest = tokio::task::spawn_blocking(move || store::signed_manifest(&location)).await?;
    manifest.with_context(|| format!("cannot read {source}"))?.with_context(|| {
        format!("{source} is not a sealed image; make one with `tcx image seal {source} DEST`")
    })
}

/// What the sealed image with this key was made from, if it says; and in a registry, its digest there.
pub async fn read_origin(source: &Location, key: &Secret) -> Result<(Option<Origin>, Option<String>)> {
    let location = source.clone();
    let found = tokio::task::spawn_blocking(move || store::origin(&location)).await?;
    let (sealed, digest) = found.with_context(|| format!("cannot read {source}"))?;
    Ok((sealed.map(|sealed| Origin::open(&sealed, key)).transpose()?, digest))
}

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
mod disk;
mod erofs;
mod location;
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
pub use progress::{Progress, Stage};
pub use pulled::{Converted, Found, Pulled};
pub use seal::{Public, Sealed, Sealer};

/// The signed manifest of a sealed image, not yet verified. No other layer is fetched.
pub async fn read_manifest(source: &Location) -> Result<Vec<u8>> {
    let location = source.clone();
    let manifest = tokio::task::spawn_blocking(move || store::signed_manifest(&location)).await?;
    manifest.with_context(|| format!("cannot read {source}"))?.with_context(|| {
        format!("{source} is not a sealed image; make one with `tcx image seal {source} DEST`")
    })
}

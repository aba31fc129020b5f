//! The sealed manifest, the block format and device-mapper tables.
//!
//! Nothing here does I/O. `docs/images.md` specifies the formats.
#![forbid(unsafe_code)]

pub mod block;
mod closed;
mod config;
mod geometry;
mod layer;
mod manifest;
mod origin;
mod owner;
mod table;
pub mod volume;
mod writable;

pub use closed::Closed;
pub use config::ImageConfig;
pub use geometry::{BLOCK, Geometry, Level, MAX_BLOCKS};
pub use layer::{Kind, Layer};
pub use manifest::{Contents, MAX_LAYERS, MAX_MANIFEST_BYTES, Manifest};
pub use origin::{ORIGIN_PATH, Origin};
pub use owner::OwnerSecret;
pub use table::Table;
pub use writable::{
    DISK_PER_MEMORY, WRITABLE_CHUNK, WRITABLE_SIZES_MIB, writable_disk_bytes, writable_store_bytes,
    writable_tables, writable_tag_bytes,
};

/// Where the signed manifest lies, relative to a sealed image's root on the host.
pub const MANIFEST_PATH: &str = ".tcx/manifest";

/// The directory of the layers' disk files, relative to the same root.
pub const LAYERS_PATH: &str = ".tcx/layers";

/// The command of a sealed image's outer configuration. No such file exists, so another runtime
/// shows this name in its error.
pub const PLACEHOLDER_COMMAND: &str = "/.tcx/sealed-image--run-it-with--runtime-tcx";

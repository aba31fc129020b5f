//! The four places where an image can be. Everything here blocks, and those that use the
//! network must be opened on a blocking thread of a tokio runtime.

mod advice;
mod archive;
mod authorities;
mod credentials;
mod daemon;
mod http;
mod layout;
mod registry;
mod staged;

use std::{collections::HashSet, path::PathBuf};

use anyhow::{Result, ensure};
use daemon::Daemon;
use oci_client::{Reference, RegistryOperation};
use registry::Registry;
pub use staged::Staged;
use tcx_layer::{MANIFEST_PATH, ORIGIN_PATH};

use crate::{
    Location,
    location::repository_and_tag,
    oci::BlobId,
    outer::{self, Outer},
    progress::Meter,
    region::Region,
    source::Image,
};

/// The tag that Docker assumes.
const DEFAULT_TAG: &str = "latest";

pub fn read(location: &Location) -> Result<Image> {
    match location {
        Location::Registry { reference, plain_http } => pull(reference, *plain_http).map(|(image, _)| image),
        Location::Daemon(name) => archive::read(Daemon::connect()?.save(name)?, None),
        Location::Layout { path, tag } => layout::read(path, tag.as_deref()),
        Location::Archive { path, name } => archive::read(Region::open(path)?, name.as_deref()),
    }
}

/// A registry's image, and the digest that pins it.
pub fn pull(reference: &Reference, plain_http: bool) -> Result<(Image, BlobId)> {
    Registry::connect(reference, plain_http, RegistryOperation::Pull)?.read()
}

/// `None` if the image is not sealed.
pub fn signed_manifest(location: &Location) -> Result<Option<Vec<u8>>> {
    match location {
        Location::Daemon(name) => Daemon::connect()?.sealed_file(name, MANIFEST_PATH),
        _ => outer::signed_manifest(&read(location)?),
    }
}

/// A sealed image's encrypted origin, if it has one, and in a registry its digest.
pub fn origin(location: &Location) -> Result<(Option<Vec<u8>>, Option<String>)> {
    Ok(match location {
        // Docker has one error for every failure to copy.
        Location::Daemon(name) => {
            (Daemon::connect()?.sealed_file(name, ORIGIN_PATH).unwrap_or_default(), None)
        }
        Location::Registry { reference, plain_http } => {
            let (image, digest) = pull(reference, *plain_http)?;
            (outer::top_file(&image, ORIGIN_PATH)?, Some(digest.to_string()))
        }
        _ => (outer::top_file(&read(location)?, ORIGIN_PATH)?, None),
    })
}

/// A place that looks able to take an image.
pub enum Destination {
    Registry(Box<Registry>),
    Daemon(Daemon, String),
    Layout(PathBuf, String),
    Archive(PathBuf, Option<String>),
}

impl Destination {
    /// Finds the mistakes that can be found before the long work, and changes nothing.
    pub fn open(location: &Location) -> Result<Self> {
        let tagged =
            |name: &str| repository_and_tag(name).map(|(repository, tag)| format!("{repository}:{tag}"));
        Ok(match location {
            Location::Registry { reference, plain_http } => {
                tagged(&reference.whole())?;
                Self::Registry(Box::new(Registry::connect(reference, *plain_http, RegistryOperation::Push)?))
            }
            Location::Daemon(name) => Self::Daemon(Daemon::connect()?, tagged(name)?),
            Location::Layout { path, tag } => {
                layout::check_writable(path)?;
                Self::Layout(path.clone(), tag.as_deref().unwrap_or(DEFAULT_TAG).into())
            }
            Location::Archive { path, name } => {
                let replaceable = path.symlink_metadata().ok().is_none_or(|existing| existing.is_file());
                ensure!(replaceable, "{} is not a regular file; choose another name", path.display());
                drop(Staged::new(path)?);
                Self::Archive(path.clone(), name.as_deref().map(tagged).transpose()?)
            }
        })
    }

    /// Stores the image, naming it last. Returns the blobs that were there already.
    pub fn write(&self, image: &Outer, meter: &Meter) -> Result<HashSet<BlobId>> {
        match self {
            Self::Registry(registry) => registry.write(image, meter),
            Self::Daemon(daemon, name) => daemon.load(image, name, meter),
            Self::Layout(path, tag) => layout::write(path, tag, image, meter),
            Self::Archive(path, name) => {
                Staged::write(path, meter.reader(archive::build(image, name.as_deref(), 0)?))
                    .map(|()| HashSet::new())
            }
        }
    }
}

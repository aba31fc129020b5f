//! The archives of `docker save` and `docker load`.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::layout;
use crate::{
    location::{reference, repository_and_tag},
    oci::{self, BlobId},
    outer::Outer,
    region::{Region, Rope},
    source::{Image, Opened, SourceBlob},
    tarfile::{self, Kind, Reader},
    unpack::decompressed,
};

const MANIFEST: &str = "manifest.json";

/// containerd takes an image's whole name from this annotation.
const NAME: &str = "io.containerd.image.name";

const MAX_LINKS: usize = 8;

/// An element of `manifest.json`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

/// Reads the image called `name`, or the only one.
pub fn read(archive: Region, name: Option<&str>) -> Result<Image> {
    let members = Members::list(decompressed(archive)?)?;
    let manifest = members.get(MANIFEST).context("it was not made by `docker save`")?;
    let saved = choose(oci::parse(&Opened::File(manifest).document(None, MANIFEST)?, MANIFEST)?, name)?;

    let config = Opened::File(members.get(&saved.config)?)
        .document(named_digest(&saved.config), "the image's configuration")?;
    let blobs = saved.layers.iter().flatten().map(|path| {
        let region = members.get(path)?;
        // Elsewhere, a layer's name is not its digest.
        let id = named_digest(path).filter(|id| id.path() == *path);
        Ok(SourceBlob { id, size: region.size(), open: Box::new(move || Ok(Opened::File(region.clone()))) })
    });
    Image::new(&config, blobs.collect::<Result<_>>()?)
}

/// An archive that is also an OCI layout, without the lowest `omit` layers.
pub fn build(image: &Outer, name: Option<&str>, omit: usize) -> Result<Rope> {
    let saved = Saved {
        config: image.config.id().path(),
        repo_tags: name.map(|name| vec![name.into()]),
        layers: Some(image.layers.iter().map(|layer| layer.id().path()).collect()),
    };
    let mut descriptor = image.manifest.descriptor.clone();
    if let Some(name) = name {
        descriptor.annotations =
            [(NAME.into(), reference(name)?.whole()), (oci::TAG.into(), repository_and_tag(name)?.1.into())]
                .into();
    }

    let mut archive = tarfile::member(MANIFEST, serde_json::to_vec(&[saved])?.into())?;
    archive.append(tarfile::member(layout::MARKER, layout::MARKER_TEXT.to_vec().into())?);
    archive.append(tarfile::member(layout::INDEX, oci::canonical(layout::index(&[descriptor])).into())?);
    for blob in [&image.manifest, &image.config].into_iter().chain(image.layers.iter().skip(omit)) {
        archive.append(tarfile::member(&blob.id().path(), blob.bytes.clone())?);
    }
    archive.append(tarfile::END.to_vec());
    Ok(archive)
}

fn choose(mut images: Vec<Saved>, name: Option<&str>) -> Result<Saved> {
    let names = images
        .iter()
        .flat_map(|image| image.repo_tags.iter().flatten())
        .cloned()
        .collect::<Vec<_>>()
        .join(", ");
    if let Some(wanted) = name.map(reference).transpose()? {
        images.retain(|image| {
            image.repo_tags.iter().flatten().any(|tag| reference(tag).is_ok_and(|tag| tag == wanted))
        });
    }
    let count = images.len();
    images.pop().filter(|_| count == 1).with_context(|| {
        format!("{count} images of the archive match; name one of [{names}] as docker-archive:FILE:NAME")
    })
}

/// The digest in a name such as `HEX.json`, `sha256:HEX` or `blobs/sha256/HEX`.
fn named_digest(path: &str) -> Option<BlobId> {
    path.trim_end_matches(".json").rsplit(['/', ':']).next()?.parse().ok().map(BlobId)
}

enum Member {
    File(Region),
    /// Old versions of Docker save a repeated layer as a link.
    Link(Vec<u8>),
}

struct Members(HashMap<Vec<u8>, Member>);

impl Members {
    fn list(archive: Region) -> Result<Self> {
        let (mut members, mut reader) = (HashMap::new(), Reader::new(archive));
        while let Some(entry) = reader.next()? {
            let member = match entry.kind {
                Kind::File { .. } => Member::File(entry.content.stored),
                Kind::Symlink(target) => Member::Link([&entry.path[..], b"/../", &target].concat()),
                Kind::HardLink(target) => Member::Link(target),
                _ => continue,
            };
            members.insert(clean(&entry.path)?, member);
        }
        reader.require_end_marker().map(|()| Self(members))
    }

    fn get(&self, name: &str) -> Result<Region> {
        let mut path = name.as_bytes();
        for _ in 0..MAX_LINKS {
            match self.0.get(&clean(path)?).with_context(|| format!("the archive has no {name:?}"))? {
                Member::File(region) => return Ok(region.clone()),
                Member::Link(target) => path = target,
            }
        }
        bail!("{name:?} is a loop of links")
    }
}

fn clean(path: &[u8]) -> Result<Vec<u8>> {
    let parts = tarfile::components(path)
        .with_context(|| format!("the path {} leaves the root of the archive", tarfile::quoted(path)))?;
    Ok(parts.join(&b'/'))
}

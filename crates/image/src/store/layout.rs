//! OCI layout directories.

use std::{
    collections::HashSet,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{DEFAULT_TAG, Staged};
use crate::{
    oci::{self, BlobId, Descriptor, Listing},
    outer::{Blob, Outer},
    progress::Meter,
    region::{Hashing, Region},
    source::{Blobs, Image, Opened},
};

pub const INDEX: &str = "index.json";
pub const MARKER: &str = "oci-layout";
pub const MARKER_TEXT: &[u8] = br#"{"imageLayoutVersion":"1.0.0"}"#;

struct Layout(PathBuf);

impl Blobs for Layout {
    fn blob(&self, id: BlobId) -> Result<Opened> {
        Region::open(&self.0.join(id.path())).map(Opened::File)
    }
}

pub fn read(dir: &Path, tag: Option<&str>) -> Result<Image> {
    let mut manifests = read_index::<Listing>(dir)?.manifests.unwrap_or_default();
    let tag_of = |entry: &Descriptor| entry.annotations.get(oci::TAG).cloned();
    let tags: Vec<String> = manifests.iter().filter_map(tag_of).collect();
    // Entries that differ only in platform are one image.
    let is_one_image = manifests.len() == 1
        || manifests.iter().all(|entry| entry.platform.is_some() && tag_of(entry) == tag_of(&manifests[0]));
    if tag.is_some() || !is_one_image {
        manifests.retain(|entry| tag_of(entry).as_deref() == tag.or(Some(DEFAULT_TAG)));
    }
    ensure!(
        !manifests.is_empty(),
        "the layout has no image tagged {}; name one of [{}] as oci:DIRECTORY:TAG",
        tag.unwrap_or(DEFAULT_TAG),
        tags.join(", ")
    );
    Image::resolve(
        Arc::new(Layout(dir.into())),
        Listing { manifests: Some(manifests), config: None, layers: None },
    )
}

pub fn check_writable(dir: &Path) -> Result<()> {
    if !dir.exists() {
        return Staged::new(dir).map(drop);
    }
    let is_empty =
        fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))?.next().is_none();
    ensure!(
        is_empty || dir.join(MARKER).exists(),
        "{} is neither empty nor an OCI layout; choose another directory",
        dir.display()
    );
    Ok(())
}

/// Adds the image, in place of any that has its tag. A failure takes back what was added.
pub fn write(dir: &Path, tag: &str, image: &Outer, meter: &Meter) -> Result<HashSet<BlobId>> {
    let mut added = Added::default();
    added.directory(dir.into())?;
    let lock = File::open(dir)?;
    lock.lock().context("cannot lock the layout")?;
    // Declared after the lock, so that it is undone while the lock is held.
    let mut added = added;

    if !dir.join(MARKER).exists() {
        Staged::write(&dir.join(MARKER), MARKER_TEXT)?;
        added.0.push(dir.join(MARKER));
    }
    added.directory(dir.join("blobs"))?;
    added.directory(dir.join("blobs/sha256"))?;
    let mut present = HashSet::new();
    for blob in image.layers.iter().chain([&image.config, &image.manifest]) {
        let path = dir.join(blob.id().path());
        if holds(&path, blob) {
            meter.advance(blob.descriptor.size);
            present.insert(blob.id());
        } else {
            Staged::write(&path, meter.reader(blob.bytes.clone()))?;
            added.0.push(path);
        }
    }

    let mut index = if dir.join(INDEX).exists() { read_index(dir)? } else { index(&[]) };
    let manifests = index
        .get_mut("manifests")
        .and_then(Value::as_array_mut)
        .context("the layout's index.json has no list of manifests")?;
    manifests.retain(|entry| entry["annotations"][oci::TAG] != tag);
    manifests.push(json!(Descriptor {
        annotations: [(oci::TAG.into(), tag.into())].into(),
        ..image.manifest.descriptor.clone()
    }));
    Staged::write(&dir.join(INDEX), &oci::canonical(index)[..])?;
    added.0.clear();
    Ok(present)
}

pub fn index(manifests: &[Descriptor]) -> Value {
    json!({ "schemaVersion": 2, "mediaType": oci::INDEX, "manifests": manifests })
}

fn read_index<T: serde::de::DeserializeOwned>(dir: &Path) -> Result<T> {
    let index =
        Region::open(&dir.join(INDEX)).with_context(|| format!("{} is not an OCI layout", dir.display()))?;
    oci::parse(&Opened::File(index).document(None, INDEX)?, INDEX)
}

fn holds(path: &Path, blob: &Blob) -> bool {
    Region::open(path)
        .and_then(|file| Hashing::new(file).finish())
        .is_ok_and(|(digest, _)| digest == blob.id().0)
}

/// New files and directories, which are removed on drop.
#[derive(Default)]
struct Added(Vec<PathBuf>);

impl Added {
    fn directory(&mut self, path: PathBuf) -> Result<()> {
        match fs::create_dir(&path) {
            Ok(()) => self.0.push(path),
            Err(_) if path.is_dir() => {}
            Err(error) => return Err(error).with_context(|| format!("cannot make {}", path.display())),
        }
        Ok(())
    }
}

impl Drop for Added {
    fn drop(&mut self) {
        for path in self.0.iter().rev() {
            // The error that led here is the one to report.
            let _ = fs::remove_file(path).or_else(|_| fs::remove_dir(path));
        }
    }
}

//! Converted layers, shared by all the shims of a host.
//!
//! An entry is a directory named after its source's identity. Whoever fills or removes it holds
//! its `flock`. It is complete once it has a record, which is written last.

use std::{
    fs::{self, DirBuilder, File},
    io::ErrorKind,
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tcx_layer::{Layer, OwnerSecret};
use tcx_pki::{Digest, Secret};

use super::Converted;
use crate::store::Staged;

const DISK: &str = "disk";
const RECORD: &str = "record.json";

pub struct Cache {
    dir: PathBuf,
    secret: Option<OwnerSecret>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    #[serde(with = "hex")]
    source: Vec<u8>,
    layer: Layer,
    /// It opens no more than the source shows, to the same readers.
    #[serde(default, with = "hex", skip_serializing_if = "Vec::is_empty")]
    key: Vec<u8>,
}

impl Cache {
    /// Makes `dir` if it is missing, readable by its owner alone.
    pub fn open(dir: &Path) -> Result<Self> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir)
            .with_context(|| format!("cannot make the layer cache {}", dir.display()))?;
        Ok(Self { dir: dir.into(), secret: None })
    }

    /// With a `secret`, the cache within `dir` whose layers are sealed under it.
    pub fn sealing(dir: &Path, secret: Option<OwnerSecret>) -> Result<Self> {
        let Some(secret) = secret else { return Self::open(dir) };
        let id = secret.secret.derive::<32>("tcx v1 layer cache", &[&secret.epoch.to_be_bytes()]).mac(b"");
        Ok(Self { secret: Some(secret), ..Self::open(&dir.join(format!("sealed-{id}")))? })
    }

    /// The layer of `lower`, and its disk file. Only the first call for a directory converts
    /// it, so its files must never change, as a snapshotter's lower directories do not.
    pub fn layer(&self, lower: &Path) -> Result<(Layer, PathBuf)> {
        self.convert(lower).map(|converted| (converted.layer, converted.disk))
    }

    /// As [`Self::layer`], with its key.
    pub fn convert(&self, lower: &Path) -> Result<Converted> {
        let source =
            lower.canonicalize().with_context(|| format!("cannot find the layer {}", lower.display()))?;
        let entry = self.entry(&source)?;
        let _lock = lock(&entry).with_context(|| format!("cannot lock {}", entry.display()))?;
        let disk = entry.join(DISK);
        if let Some(record) = complete(&entry) {
            let key = record.layer.is_sealed().then(|| Secret::from_slice(&record.key)).transpose()?;
            return Ok(Converted { layer: record.layer, key, disk });
        }
        let converted = super::sealing(&source, &disk, self.secret.as_ref())?;
        let key = converted.key.as_ref().map(|key| key.expose().into()).unwrap_or_default();
        let record =
            Record { layer: converted.layer.clone(), key, source: source.into_os_string().into_vec() };
        Staged::write(&entry.join(RECORD), &serde_json::to_vec(&record)?[..])?;
        Ok(converted)
    }

    /// Drops the entries whose source is gone, and those that a crash left half done.
    pub fn prune(&self) -> Result<()> {
        for entry in fs::read_dir(&self.dir).with_context(|| format!("cannot list {}", self.dir.display()))? {
            let entry = entry?.path();
            let is_entry = entry
                .file_name()
                .and_then(|name| name.to_str())
                .is_some_and(|name| name.parse::<Digest>().is_ok());
            let Some(lock) = File::open(&entry).ok().filter(|_| is_entry) else { continue };
            if lock.try_lock().is_err() || !is_at(&lock, &entry) {
                continue;
            }
            let source =
                complete(&entry).map(|record| PathBuf::from(std::ffi::OsString::from_vec(record.source)));
            if !source.is_some_and(|source| self.entry(&source).is_ok_and(|current| current == entry)) {
                fs::remove_dir_all(&entry).with_context(|| format!("cannot remove {}", entry.display()))?;
            }
        }
        Ok(())
    }

    /// A directory that is made again at the same path gets another entry, even if it gets the same inode.
    fn entry(&self, source: &Path) -> Result<PathBuf> {
        let stat =
            fs::metadata(source).with_context(|| format!("cannot find the layer {}", source.display()))?;
        let born = stat
            .created()
            .ok()
            .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok())
            .unwrap_or_default();
        let identity =
            format!("v1 {} {} {}.{} ", stat.ino(), born.as_nanos(), stat.ctime(), stat.ctime_nsec());
        Ok(self
            .dir
            .join(Digest::of(&[identity.as_bytes(), source.as_os_str().as_bytes()].concat()).to_string()))
    }
}

/// Makes and locks an entry, again if a prune removes it in between.
fn lock(entry: &Path) -> Result<File> {
    loop {
        match fs::create_dir(entry) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            _ => {}
        }
        let lock = match File::open(entry) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            lock => lock?,
        };
        lock.lock()?;
        if is_at(&lock, entry) {
            return Ok(lock);
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    matches!((file.metadata(), fs::metadata(path)), (Ok(open), Ok(named)) if open.ino() == named.ino())
}

fn complete(entry: &Path) -> Option<Record> {
    let record: Record = serde_json::from_slice(&fs::read(entry.join(RECORD)).ok()?).ok()?;
    (fs::metadata(entry.join(DISK)).ok()?.len() == record.layer.disk_bytes()).then_some(record)
}

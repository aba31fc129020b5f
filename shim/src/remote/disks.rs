//! This machine's side of the disks that a remote host keeps for its stopped containers.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    os::unix::fs::symlink,
    path::Path,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tcx_pki::{
    Digest, Name,
    encoding::{from_versioned, to_json},
};
use tcx_proto::host::DiskName;
use tcx_transport::ask;

use super::Remote;
use crate::config::Config;

const VERSION: u32 = 1;

/// What lies in Docker's directory in place of the disk.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Marker {
    version: u32,
    pub host: Name,
    /// The VM that closed it, unless one has it open or has crashed.
    pub closed_by: Option<Digest>,
}

impl Marker {
    pub fn read(path: &Path) -> Result<Option<Self>> {
        match fs::read(path) {
            Err(e) if e.kind() == ErrorKind::NotFound => Ok(None),
            bytes => Ok(Some(from_versioned(&bytes?, &path.display().to_string(), VERSION)?)),
        }
    }

    pub fn write(path: &Path, host: &Name, closed_by: Option<Digest>) -> Result<()> {
        let (json, draft) = (
            to_json(&Self { version: VERSION, host: host.clone(), closed_by })?,
            path.with_extension("draft"),
        );
        let write = || {
            let mut file = File::create(&draft)?;
            file.write_all(&json).and_then(|()| file.sync_all()).and_then(|()| fs::rename(&draft, path))
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}

impl Remote {
    /// Docker tells no shim that it removes a stopped container. So each start links its disk's name to
    /// Docker's directory, and has the host discard the disks whose directories have gone.
    pub async fn sweep_disks(&self, config: &Config, own: Option<(&str, &Path)>) -> Result<()> {
        // Another owner's discard would succeed, and do nothing.
        let links =
            config.state_dir.join("remote-disks").join(self.owner.name.as_str()).join(self.name.as_str());
        fs::create_dir_all(&links).with_context(|| format!("cannot make {}", links.display()))?;
        let mut client =
            self.host.tenancy().await.with_context(|| format!("cannot use host {}", self.name))?;
        if let Some((name, directory)) = own.filter(|(name, _)| !links.join(name).is_symlink()) {
            symlink(directory, links.join(name)).context("cannot note the container's disk")?;
        }
        for link in fs::read_dir(&links)?.flatten() {
            let Ok(directory) = fs::read_link(link.path()) else { continue };
            // Docker's whole data directory may only be unmounted.
            let is_removed =
                matches!(directory.try_exists(), Ok(false)) && directory.parent().is_some_and(Path::is_dir);
            let name = link.file_name().to_string_lossy().into();
            if is_removed && ask("the Host Service", client.discard(DiskName { name })).await.is_ok() {
                let _ = fs::remove_file(link.path());
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_marker_of_version_1_opens_whole() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/samples/host/tcx-remote-disk");
        let marker = Marker::read(path.as_ref()).unwrap().unwrap();
        assert_eq!((marker.host.as_str(), marker.closed_by), ("rack1", Some(Digest([7; 32]))));
    }
}

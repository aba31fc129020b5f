//! Opening and mounting an image's layers.

use std::{fs, io};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use tcx_layer::{Layer, Table};
use tcx_pki::{Result, refusal};

use super::{blocking, disks, dm};
use crate::Image;

/// The layers that are mounted, each at `/run/layers/INDEX`. Containers share them.
/// With each are its devices' names.
#[derive(Default)]
pub struct Layers(Vec<(Layer, Vec<String>)>);

impl Layers {
    /// Mounts what is not mounted yet, and gives the directory of each of the image's layers.
    pub async fn open(&mut self, image: &Image<'_>) -> Result<Vec<String>> {
        let mut directories = Vec::new();
        for (position, ((layer, key), lun)) in image.layers.iter().zip(image.keys).zip(image.luns).enumerate()
        {
            let index = self.0.iter().position(|(open, _)| open == layer).unwrap_or(self.0.len());
            let directory = directory(index);
            if index == self.0.len() {
                let tables =
                    layer.tables(&format!("layer{index}"), &disks::find(*lun).await?, key.as_ref())?;
                let (at, digest) = (directory.clone(), layer.digest.short());
                let devices = blocking(move || {
                    mount_layer(&tables, &at).map(|()| dm::names(&tables)).map_err(|e| {
                        refusal!(
                            BadLayer,
                            "the host's disk for layer {} ({digest}) is not that layer: it was changed, or the layers were reordered ({e}); pull the image again",
                            position + 1
                        )
                    })
                })
                .await?;
                self.0.push((layer.clone(), devices));
            }
            directories.push(directory);
        }
        Ok(directories)
    }

    /// No container may be using them.
    pub fn dismantle(self) -> io::Result<()> {
        self.0.iter().enumerate().try_for_each(|(index, (_, devices))| {
            unmount(directory(index), UnmountFlags::empty())?;
            dm::remove(devices)
        })
    }
}

fn directory(index: usize) -> String {
    format!("/run/layers/{index}")
}

fn mount_layer(tables: &[Table], directory: &str) -> io::Result<()> {
    let device = tables.last().ok_or(io::ErrorKind::InvalidInput)?.path();
    fs::create_dir_all(directory)?;
    dm::create(tables)?;
    Ok(mount(device, directory, "erofs", MountFlags::RDONLY, None)
        .inspect_err(|_| drop(dm::remove(&dm::names(tables))))?)
}

//! Attaching disks and a network to a running VM.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
};

use tcx_layer::{BLOCK, Geometry, Kind, WRITABLE_SIZES_MIB, writable_disk_bytes};
use tcx_pki::{Digest, Result, refusal, require};
use tcx_proto::{
    host::{AttachDisksRequest, Disks, VolumeLuns, attach_disks_request::Layer},
    ports::{REHEARSAL_BLOCKS, REHEARSAL_LUNS, REHEARSAL_MIB},
};

use super::{Vm, launch::QMP_SOCKET};
use crate::{
    error::During,
    qemu::{Access, Qmp},
    tap, volumes,
};

const WRITABLE: &str = "writable.img";
/// A guest numbers higher LUNs differently from QEMU.
const MAX_DISKS: usize = 256;

impl Vm {
    /// A disk that is attached already keeps its LUN.
    pub async fn attach_disks(&self, request: &AttachDisksRequest) -> Result<Disks> {
        let AttachDisksRequest { layers, writable_mib, writable_path, .. } = request;
        let _turn = self.attaching.lock().await;
        let record = self.record();
        let mut new = BTreeMap::new();
        for layer in layers {
            layer.digest.parse::<Digest>()?;
            if !record.luns.contains_key(&layer.digest) && !new.contains_key(&layer.digest) {
                new.insert(layer.digest.clone(), (open_layer(layer)?, Access::ReadOnly));
            }
        }
        if !record.luns.contains_key(WRITABLE) {
            new.insert(WRITABLE.into(), (self.open_writable(*writable_mib, writable_path)?, Access::Scratch));
        }
        let luns = self.plug(new).await?;
        Ok(Disks {
            layer_luns: layers.iter().map(|layer| luns[&layer.digest]).collect(),
            writable_lun: luns[WRITABLE],
        })
    }

    /// The first two disks of a VM of the pool. They have no names, and go with it.
    pub async fn attach_for_rehearsal(&self) -> Result<()> {
        let _turn = self.attaching.lock().await;
        if self.record().next_lun != REHEARSAL_LUNS[0] {
            return Ok(());
        }
        let mut new = BTreeMap::new();
        let layer_bytes = Geometry::new(Kind::Sealed, REHEARSAL_BLOCKS)?.disk_blocks() * BLOCK;
        for (lun, bytes) in
            REHEARSAL_LUNS.into_iter().zip([writable_disk_bytes(u64::from(REHEARSAL_MIB) << 20), layer_bytes])
        {
            let disk = self.create_disk(bytes)?;
            fs::remove_file(self.dir.join(WRITABLE)).during("make a scratch disk")?;
            new.insert(format!("rehearsal-{lun}"), (disk, Access::Scratch));
        }
        self.plug(new).await.map(drop)
    }

    /// `files` is awaited only if the volume is not attached yet.
    pub async fn attach_volume(
        &self,
        id: &str,
        files: impl Future<Output = Result<[File; 2]>>,
    ) -> Result<VolumeLuns> {
        let (names, _turn) = (volumes::NAMES.map(|name| format!("{id}.{name}")), self.attaching.lock().await);
        let mut luns = self.record().luns;
        if !luns.contains_key(&names[0]) {
            let files = files.await?.map(|file| (file, Access::Lasting));
            luns = self.plug(names.iter().cloned().zip(files).collect()).await?;
        }
        Ok(VolumeLuns { tags: luns[&names[0]], data: luns[&names[1]] })
    }

    /// Gives the LUNs of all its disks.
    async fn plug(&self, new: BTreeMap<String, (File, Access)>) -> Result<BTreeMap<String, u32>> {
        let record = self.record();
        require!(
            record.next_lun as usize + new.len() <= MAX_DISKS,
            Unsupported,
            "a VM can have {MAX_DISKS} disks; merge some of the image's layers"
        );

        self.update(|record| record.next_lun += new.len() as u32)?;
        let mut qmp = Qmp::connect(&self.dir.join(QMP_SOCKET)).await?;
        let mut luns = record.luns;
        for (lun, (name, (file, access))) in (record.next_lun..).zip(new) {
            if record.cgroup.is_some() && access != Access::ReadOnly {
                bypass_page_cache(&file);
            }
            qmp.plug_disk(lun, &file, access).await?;
            luns.insert(name, lun);
        }
        self.update(|record| record.luns.clone_from(&luns)).map(|()| luns)
    }

    /// Moves the tap into the network namespace at `path`, and gives its name.
    pub async fn attach_network(&self, path: &str) -> Result<String> {
        let _turn = self.attaching.lock().await;
        let record = self.record();
        let name = record.tap.ok_or_else(|| refusal!(Unsupported, "this VM has no network card"))?;
        let namespace = open(path).during(format_args!("open the network namespace {path}"))?;
        let inode = namespace.metadata().during("identify the network namespace")?.ino();
        match record.tap_namespace {
            Some(present) => {
                require!(present == inode, OutOfOrder, "the VM is attached to another network namespace")
            }
            None => {
                tap::move_to(&name, &namespace).await?;
                self.update(|record| record.tap_namespace = Some(inode))?;
            }
        }
        Ok(name)
    }

    fn open_writable(&self, mib: u32, path: &str) -> Result<File> {
        require!(
            WRITABLE_SIZES_MIB.contains(&mib),
            Unsupported,
            "a writable disk has one of {WRITABLE_SIZES_MIB:?} MiB, not {mib}"
        );
        if !path.is_empty() {
            return File::options().read(true).write(true).open(path).during(format_args!("open {path}"));
        }
        self.create_disk(writable_disk_bytes(u64::from(mib) << 20))
    }

    fn create_disk(&self, bytes: u64) -> Result<File> {
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.dir.join(WRITABLE));
        file.and_then(|file| file.set_len(bytes).map(|()| file)).during("create the writable disk")
    }
}

/// The host's dirty pages would count against a pod's limit, and cgroup v1 does not slow their writer.
fn bypass_page_cache(disk: &File) {
    if let Err(e) = rustix::fs::fcntl_setfl(disk, rustix::fs::OFlags::DIRECT) {
        tracing::warn!("a writable disk takes no direct I/O ({e}), so it is cached in its pod's memory");
    }
}

fn open_layer(layer: &Layer) -> Result<File> {
    let file = open(&layer.path).map_err(|e| {
        refusal!(BadLayer, "the Host Service cannot open layer {} at {}: {e}", layer.digest, layer.path)
    })?;
    require!(
        file.metadata().is_ok_and(|metadata| metadata.is_file()),
        BadLayer,
        "layer {} is not a regular file",
        layer.digest
    );
    Ok(file)
}

/// Does not wait, whatever is at `path`.
fn open(path: &str) -> std::io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

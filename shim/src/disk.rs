//! The sandbox's writable disk, on the host.
//!
//! Under Docker it lies in Docker's own directory for the container, so it lasts exactly as long as
//! the container does. It gets its name when the container first runs. A disk with that name and no
//! closing block is what a crash leaves. In remote mode the host has the disk, and a [`Marker`] stands for it.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use tcx_client::remote::LOCAL;
use tcx_layer::{BLOCK, Closed, writable_disk_bytes, writable_tag_bytes};
use tcx_pki::{Code, Digest, Name, Refusal};
use tcx_proto::{
    agent::request::Call,
    common::{Empty, selector::KeptDisk},
    host::AttachDisksRequest,
};

use crate::{
    remote::Marker,
    spec::{DISPOSABLE, Plan},
    vm::Vm,
};

const KEPT: &str = "tcx-disk";
const MARKER: &str = "tcx-remote-disk";
const NEW: &str = "tcx-disk.new";
/// Left free on the host, besides room for the tags.
const MARGIN: u64 = 16 << 20;
const ROOM_POLL: Duration = Duration::from_secs(1);

pub struct Disk {
    /// On the file system that holds it.
    directory: PathBuf,
    bytes: u64,
    is_dockers: bool,
    /// The host that has it, if not this machine.
    remote: Option<Name>,
    is_disposable: bool,
    closed_by: Option<Digest>,
    /// Whether the VM has it open, and can close it.
    is_open: AtomicBool,
    is_bounded: AtomicBool,
}

/// The host that has the files of the container in this directory of Docker's, if any has.
pub fn host_of(directory: &Path) -> Result<Option<Name>> {
    if directory.join(KEPT).exists() {
        return Ok(Some(LOCAL.parse()?));
    }
    Ok(Marker::read(&directory.join(MARKER))?.map(|marker| marker.host))
}

impl Disk {
    /// `otherwise` is where the Host Service puts a disk that is not kept.
    pub fn prepare(plan: &Plan, otherwise: &Path, remote: Option<&Name>) -> Result<Self> {
        let mut disk = Self {
            directory: plan.dockers_directory.as_deref().unwrap_or(otherwise).into(),
            bytes: u64::from(plan.sizes.disk_mib) << 20,
            is_dockers: plan.dockers_directory.is_some(),
            remote: remote.cloned(),
            is_disposable: plan.is_disposable,
            closed_by: None,
            is_open: false.into(),
            is_bounded: false.into(),
        };
        if disk.is_dockers {
            disk.closed_by = disk.find_kept()?;
            if disk.closed_by.is_none() && remote.is_none() {
                let file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(true)
                    .mode(0o600)
                    .open(disk.directory.join(NEW));
                file.and_then(|file| file.set_len(writable_disk_bytes(disk.bytes)))
                    .context("cannot create the container's disk")?;
            }
        }
        Ok(disk)
    }

    /// Its part of the request to the Host Service, for the VM `id`.
    pub fn request(&self, id: &str) -> AttachDisksRequest {
        let (none, is_resumed) = (AttachDisksRequest::default(), self.closed_by.is_some());
        match (self.is_dockers, &self.remote) {
            (false, _) => none,
            (true, Some(_)) => AttachDisksRequest { kept_as: id.into(), is_resumed, ..none },
            (true, None) => {
                let path = self.directory.join(if is_resumed { KEPT } else { NEW });
                AttachDisksRequest { writable_path: path.display().to_string(), ..none }
            }
        }
    }

    fn kept(&self) -> PathBuf {
        self.directory.join(if self.remote.is_some() { MARKER } else { KEPT })
    }

    pub fn selector(&self) -> Option<KeptDisk> {
        self.is_dockers
            .then(|| KeptDisk { closed_by: self.closed_by.map(|vm| vm.0.into()).unwrap_or_default() })
    }

    pub fn opened(&self, can_close: bool) -> Result<()> {
        self.is_open.store(can_close, Relaxed);
        let resumed_on = self.remote.as_ref().filter(|_| self.closed_by.is_some());
        resumed_on.map_or(Ok(()), |host| Marker::write(&self.kept(), host, None))
    }

    /// From now on it has something to lose.
    pub fn started(&self) -> Result<()> {
        if !self.is_open.load(Relaxed) || self.closed_by.is_some() {
            return Ok(());
        }
        match &self.remote {
            Some(host) => Marker::write(&self.kept(), host, None),
            None => {
                fs::rename(self.directory.join(NEW), self.kept()).context("cannot keep the container's disk")
            }
        }
    }

    /// Adds the cure to a refusal of the kept disk.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        match error.downcast_ref::<Refusal>().filter(|refusal| refusal.code == Code::BadDisk) {
            Some(refusal) if self.is_disposable && fs::remove_file(self.kept()).is_ok() => {
                let message = format!(
                    "{}; it was disposable and is gone, so start the container again",
                    refusal.message
                );
                Refusal::new(Code::BadDisk, message).into()
            }
            Some(refusal) => self.refusal(&refusal.message),
            None => error,
        }
    }

    pub async fn close(&self, vm: &Vm) -> Result<()> {
        if self.is_open.swap(false, Relaxed) && self.kept().exists() {
            let close = Call::CloseWritable(Empty {});
            match &self.remote {
                None => drop(vm.call(close).await?),
                Some(host) => {
                    vm.call_patiently(close).await?;
                    Marker::write(&self.kept(), host, Some(vm.key().await?))?;
                }
            }
        }
        Ok(())
    }

    /// Tells the guest if the host has less space than the disk could take.
    pub async fn bound(&self, vm: &Vm) -> Result<()> {
        // A remote host has set its whole size aside.
        if self.remote.is_some() {
            return Ok(());
        }
        let space =
            rustix::fs::statvfs(&self.directory).context("cannot tell how much space the host has")?;
        let room = space
            .f_bavail
            .saturating_mul(space.f_frsize)
            .saturating_sub(MARGIN + writable_tag_bytes(self.bytes));
        if room < self.bytes || self.is_bounded.load(Relaxed) {
            vm.call(Call::Room(room)).await?;
            self.is_bounded.store(room < self.bytes, Relaxed);
        }
        Ok(())
    }

    pub async fn keep_bounded(&self, vm: &Vm) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(ROOM_POLL).await;
            // Without the bound, a full host is still an error in the container, and no corruption.
            let _ = self.bound(vm).await;
        }
    }

    fn find_kept(&self) -> Result<Option<Digest>> {
        let path = self.kept();
        let found = match self.remote {
            Some(_) => Marker::read(&path)?.map(|marker| marker.closed_by),
            None => self.read_last_block(&path)?,
        };
        let Some(closed_by) = found else { return Ok(None) };
        if closed_by.is_none() {
            ensure!(
                self.is_disposable,
                self.refusal(
                    "the container's VM did not stop cleanly, so the files that it wrote cannot be trusted"
                )
            );
            fs::remove_file(&path).context("cannot discard the container's disk")?;
        }
        Ok(closed_by)
    }

    /// If there is a disk: the VM that closed it, if any did.
    fn read_last_block(&self, path: &Path) -> Result<Option<Option<Digest>>> {
        let file = match File::open(path) {
            Err(e) if e.kind() == ErrorKind::NotFound => return Ok(None),
            file => file.context("cannot open the container's disk")?,
        };
        let mut block = vec![0; BLOCK as usize];
        match file.read_exact_at(&mut block, writable_disk_bytes(self.bytes) - BLOCK) {
            Err(e) if e.kind() == ErrorKind::UnexpectedEof => Ok(Some(None)),
            Err(e) => Err(anyhow!("cannot read the container's disk: {e}")),
            Ok(()) => Ok(Some(Closed::by(&block)?)),
        }
    }

    fn refusal(&self, cause: &str) -> anyhow::Error {
        let cure = format!(
            "to start from the image again, remove the container and make another, or delete {}; a container with the annotation {DISPOSABLE}=true does so by itself",
            self.kept().display()
        );
        Refusal::new(Code::BadDisk, format!("{cause}; {cure}")).into()
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if self.is_dockers {
            let _ = fs::remove_file(self.directory.join(NEW));
        }
    }
}

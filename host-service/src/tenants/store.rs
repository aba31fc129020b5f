//! One owner's files on this host, within its quota.
//!
//! ```text
//! layers/DIGEST    layers/DIGEST.SIZE, while it arrives    disks/NAME    volumes/ID
//! ```
//!
//! A layer's bytes are not checked here. Only its owner's guests read them, and they check every block.

use std::{
    fs::{self, File, Metadata},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use tcx_layer::{WRITABLE_SIZES_MIB, writable_disk_bytes};
use tcx_pki::{Digest, Result, refusal, require};
use tcx_proto::{
    agent::VolumeFiles,
    host::{AttachDisksRequest, Piece},
};

use crate::{
    error::During,
    fleet::check_id,
    host::private_directory,
    vm::{Disk, Record, Vm},
    volumes::Shelf,
};

/// The least that a file counts for, which bounds their number.
const LEAST_COST: u64 = 1 << 20;
/// A layer that was asked about this lately may be on its way into a VM.
const FRESH: Duration = Duration::from_secs(600);

pub struct Store {
    layers: PathBuf,
    disks: PathBuf,
    volumes: Shelf,
    quota: u64,
    /// Held from judging the room to taking it.
    turn: Mutex<()>,
}

impl Store {
    pub fn open(dir: PathBuf, quota: u64) -> Result<Self> {
        let store = Self {
            layers: dir.join("layers"),
            disks: dir.join("disks"),
            volumes: Shelf(dir.join("volumes")),
            quota,
            turn: Mutex::default(),
        };
        private_directory(&store.layers)?;
        private_directory(&store.disks)?;
        // After a loss of power, a part may be longer than what was written.
        for (name, _) in list(&store.layers)?.iter().filter(|(name, _)| name.contains('.')) {
            remove(&store.layers.join(name))?;
        }
        Ok(store)
    }

    /// Adds the piece if it follows on from what is here, and gives how many bytes of its layer are. Two shims
    /// may send one layer at once.
    pub fn put(
        &self,
        Piece { digest, size, offset, data }: &Piece,
        vms: impl Fn() -> Vec<Record>,
    ) -> Result<u64> {
        let (digest, _turn) = (digest.parse::<Digest>()?, self.turn());
        let end = offset.checked_add(data.len() as u64).filter(|end| end <= size);
        let end = end.ok_or_else(|| refusal!(Malformed, "a piece lies beyond the end of its layer"))?;
        let (whole, part) =
            (self.layers.join(digest.to_string()), self.layers.join(format!("{digest}.{size}")));
        if touch(&whole).is_ok() {
            return Ok(*size);
        }
        if !part.exists() {
            self.make_room(*size, &vms())?;
        }
        let write = || {
            let file = File::options().write(true).create(true).truncate(false).open(&part)?;
            let mut length = file.metadata()?.len();
            if *offset <= length && end > length {
                file.write_all_at(data, *offset)?;
                length = end;
            }
            if length == *size {
                file.sync_all().and_then(|()| fs::rename(&part, &whole))?;
            }
            io::Result::Ok(length)
        };
        write().during(format_args!("store layer {}", digest.short()))
    }

    pub fn layer(&self, digest: Digest) -> Result<PathBuf> {
        let path = self.layers.join(digest.to_string());
        let absent = |_| {
            refusal!(
                BadLayer,
                "this host has no layer {} of yours; start the container again",
                digest.short()
            )
        };
        touch(&path).map(|()| path).map_err(absent)
    }

    /// Charges `vm`'s writable disk to the quota. Gives its path if it is one to keep. A repeat must ask for
    /// the disk that was charged.
    pub fn open_disk(
        &self,
        request: &AttachDisksRequest,
        vm: &Vm,
        vms: impl Fn() -> Vec<Record>,
    ) -> Result<Option<PathBuf>> {
        let AttachDisksRequest { writable_mib: mib, kept_as: name, is_resumed, .. } = request;
        require!(
            WRITABLE_SIZES_MIB.contains(mib),
            Unsupported,
            "a writable disk has one of {WRITABLE_SIZES_MIB:?} MiB, not {mib}"
        );
        let (_turn, bytes) = (self.turn(), writable_disk_bytes(u64::from(*mib) << 20));
        let (vms, path) = (vms(), (!name.is_empty()).then(|| self.disk(name)).transpose()?);
        if let Some(charged) = vm.record().disk {
            require!(
                (&charged.kept_as, charged.bytes) == (name, bytes),
                OutOfOrder,
                "the VM has another disk"
            );
            return Ok(path);
        }
        require_unused(name, &vms)?;
        let present = path.as_ref().and_then(|path| fs::metadata(path).ok());
        require!(
            !is_resumed || present.as_ref().is_some_and(|file| file.len() == bytes),
            BadDisk,
            "the host no longer has the container's disk"
        );
        self.make_room(bytes.saturating_sub(present.as_ref().map_or(0, allocated)), &vms)?;
        if let (Some(path), false) = (&path, is_resumed) {
            File::create(path).and_then(|file| file.set_len(bytes)).during("create the writable disk")?;
        }
        vm.update(|record| record.disk = Some(Disk { kept_as: name.clone(), bytes })).map(|()| path)
    }

    pub fn open_volume(&self, volume: &VolumeFiles, vms: impl Fn() -> Vec<Record>) -> Result<[File; 2]> {
        let _turn = self.turn();
        self.volumes.open(volume, |bytes| self.make_room(bytes, &vms()))
    }

    pub fn discard(&self, name: &str, vms: impl Fn() -> Vec<Record>) -> Result<()> {
        let (path, _turn) = (self.disk(name)?, self.turn());
        require_unused(name, &vms())?;
        remove(&path)
    }

    /// A layer counts in full from its first byte, and so does a disk while a VM may fill it.
    pub fn used(&self, vms: &[Record]) -> Result<u64> {
        let declared = |(name, file): &(String, Metadata)| {
            name.split_once('.').and_then(|(_, size)| size.parse().ok()).unwrap_or(file.len()).max(LEAST_COST)
        };
        let (layers, disks) = (list(&self.layers)?, list(&self.disks)?);
        let stopped = disks
            .iter()
            .filter(|(name, _)| require_unused(name, vms).is_ok())
            .map(|(_, file)| allocated(file));
        let open = vms.iter().filter_map(|vm| Some(vm.disk.as_ref()?.bytes));
        Ok(layers
            .iter()
            .map(declared)
            .chain(stopped)
            .chain(open)
            .fold(self.volumes.used(), u64::saturating_add))
    }

    /// Removes the layers that nothing has used for `keep`.
    pub fn collect(&self, keep: Duration, vms: &[Record]) -> Result<()> {
        let _turn = self.turn();
        for name in vms.iter().flat_map(|vm| vm.luns.keys()) {
            let _ = touch(&self.layers.join(name));
        }
        self.idle(keep, vms)?.iter().try_for_each(|path| remove(path))
    }

    fn make_room(&self, bytes: u64, vms: &[Record]) -> Result<()> {
        let wanted = bytes.max(LEAST_COST);
        let mut idle = self.idle(FRESH, vms)?.into_iter().filter(|_| wanted <= self.quota);
        loop {
            let used = self.used(vms)?;
            if used.saturating_add(wanted) <= self.quota {
                return Ok(());
            }
            remove(&idle.next().ok_or_else(|| {
                refusal!(
                    OverQuota,
                    "this needs {} MiB of disk, and you have {} of your {} on this host; remove containers or volumes, lower io.tcx.disk-mib, or ask the host's operator for more",
                    wanted.div_ceil(1 << 20),
                    used.div_ceil(1 << 20),
                    self.quota >> 20
                )
            })?)?;
        }
    }

    /// The layers that no VM has had for `age`, oldest first.
    fn idle(&self, age: Duration, vms: &[Record]) -> Result<Vec<PathBuf>> {
        let mut layers = list(&self.layers)?;
        layers.retain(|(name, file)| {
            file.modified().is_ok_and(|time| time.elapsed().is_ok_and(|since| since >= age))
                && vms.iter().all(|vm| !vm.luns.contains_key(name))
        });
        layers.sort_by_key(|(_, file)| file.modified().ok());
        Ok(layers.iter().map(|(name, _)| self.layers.join(name)).collect())
    }

    fn disk(&self, name: &str) -> Result<PathBuf> {
        check_id(name).map(|()| self.disks.join(name))
    }

    fn turn(&self) -> MutexGuard<'_, ()> {
        self.turn.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn require_unused(name: &str, vms: &[Record]) -> Result<()> {
    let is_open =
        !name.is_empty() && vms.iter().filter_map(|vm| vm.disk.as_ref()).any(|disk| disk.kept_as == name);
    require!(!is_open, OutOfOrder, "a VM has this disk open; stop its container first");
    Ok(())
}

fn allocated(file: &Metadata) -> u64 {
    (file.blocks() * 512).max(LEAST_COST)
}

fn list(dir: &Path) -> Result<Vec<(String, Metadata)>> {
    let entries = fs::read_dir(dir).during(format_args!("list {}", dir.display()))?.flatten();
    Ok(entries
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.metadata().ok()?)))
        .collect())
}

fn touch(path: &Path) -> io::Result<()> {
    File::open(path)?.set_modified(SystemTime::now())
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(e) if e.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.during(format_args!("remove {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use tcx_pki::Code;

    use super::*;

    const MIB: u64 = 1 << 20;

    fn put(store: &Store, name: &str, size: u64, offset: u64, data: &'static str) -> Result<u64> {
        store.put(
            &Piece { digest: Digest::of(name.as_bytes()).to_string(), size, offset, data: data.into() },
            Vec::new,
        )
    }

    #[test]
    fn a_layer_arrives_in_order_whoever_repeats_or_skips() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path().into(), MIB).unwrap();
        for (offset, data, stored) in [(0, "", 0), (0, "ab", 2), (4, "ef", 2), (0, "a", 2), (1, "bcd", 4)] {
            assert_eq!(put(&store, "a", 6, offset, data).unwrap(), stored);
            assert!(store.layer(Digest::of(b"a")).is_err());
        }
        assert_eq!(
            [(4, "efg"), (u64::MAX, "e")].map(|(at, data)| put(&store, "a", 6, at, data).unwrap_err().code),
            [Code::Malformed; 2]
        );
        assert_eq!([put(&store, "a", 6, 4, "ef").unwrap(), put(&store, "a", 6, 0, "x").unwrap()], [6, 6]);
        assert_eq!(fs::read(store.layer(Digest::of(b"a")).unwrap()).unwrap(), b"abcdef");
    }

    #[test]
    fn a_layer_counts_from_its_first_byte_and_only_an_idle_one_gives_way() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path().into(), 4 * MIB).unwrap();
        put(&store, "old", 1, 0, "x").unwrap();
        put(&store, "part", 3 * MIB, 0, "").unwrap();
        assert_eq!(put(&store, "new", 1, 0, "x").unwrap_err().code, Code::OverQuota);

        let old = store.layer(Digest::of(b"old")).unwrap();
        File::open(&old).unwrap().set_modified(SystemTime::now() - 2 * FRESH).unwrap();
        assert!(put(&store, "huge", u64::MAX, 0, "").is_err() && old.exists());
        assert!(put(&store, "new", 1, 0, "x").is_ok() && !old.exists());
        assert_eq!(Store::open(dir.path().into(), 0).unwrap().used(&[]).unwrap(), MIB);
    }

    #[test]
    fn no_name_leads_out_of_the_store() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path().join("owner"), MIB).unwrap();
        fs::write(dir.path().join("others"), "").unwrap();
        assert!(store.discard("../../others", Vec::new).is_err());
        assert!(store.put(&Piece { digest: "../../others".into(), ..Piece::default() }, Vec::new).is_err());
        assert!(dir.path().join("others").exists());
    }
}

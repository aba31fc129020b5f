//! A persistent volume's devices: checking what the host has, and closing it so that it can be checked again.

mod ext4;

use std::{
    fs::File,
    io::{self, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use rustix::fs::{Advice, fadvise};
use tcx_layer::{
    BLOCK, Table,
    volume::{GUARD_BYTES, MIB, Stack, check_header, check_superblock, file_bytes, header, tag_bytes},
};
use tcx_pki::{
    Digest, Result, refusal, require,
    volume::{Closed, State},
};

pub use self::ext4::{bind, directory};
use super::{
    Doing, blocking, dm,
    writable::{TAGS as RAM, extend, open},
};
use crate::machine::VolumeDisks;

/// Beyond the tags of the largest writable disk.
const FIRST_GUARD: u64 = 256 * MIB;
const BLANK: [u8; BLOCK as usize] = [0; BLOCK as usize];

pub struct Checked(Arc<Devices>);

struct Devices {
    given: VolumeDisks,
    stack: Stack,
    below: [Table; 2],
    above: [Table; 3],
    /// Open since the mount, so that it hears of every failed write.
    root: OnceLock<File>,
}

impl Checked {
    /// Only a new volume is written to.
    pub fn new(given: VolumeDisks, [tags, data]: [&str; 2]) -> Result<Self> {
        let (is_new, bytes) = (given.expected == State::New, given.bytes);
        for (disk, wanted) in [tags, data].into_iter().zip(file_bytes(bytes)) {
            let size = File::open(disk)
                .and_then(|mut disk| disk.seek(SeekFrom::End(0)))
                .doing("measure a volume")?;
            require!(size >= wanted, BadVolume, "its files are too short; start its container in a new VM");
            let mut first = BLANK;
            File::open(disk).and_then(|disk| disk.read_exact_at(&mut first, 0)).doing("read a volume")?;
            check_header(&first, &given.key, is_new)?;
        }

        let stack = Stack { name: format!("volume{}", given.slot), bytes };
        let below = stack.below_guard(tags, RAM, FIRST_GUARD + given.slot as u64 * GUARD_BYTES);
        let above = stack.above_guard(data, &given.key, true);
        // From here on, a failure removes every device.
        let devices = Devices { given, stack, below, above, root: OnceLock::new() };
        devices.load()?;
        match devices.given.expected {
            State::New => devices.format([tags, data]).doing("format a volume")?,
            State::Clean(closed) => devices.try_out(data, closed.bytes).map_err(|e| {
                refusal!(
                    BadVolume,
                    "its data was changed, or is an older copy ({e}); put its latest files back"
                )
            })?,
            State::Dirty => {}
        }
        Ok(Self(Arc::new(devices)))
    }
}

#[async_trait]
impl crate::Volume for Checked {
    async fn mount(&self) -> Result<()> {
        let devices = self.0.clone();
        let damaged = |e| {
            refusal!(
                BadVolume,
                "it is damaged, or a mixture of copies ({e}); restore its files from one copy"
            )
        };
        blocking(move || devices.mount().map_err(damaged)).await
    }

    fn directory(&self) -> PathBuf {
        directory(&self.0.given.name)
    }

    async fn close(&self) -> Result<Closed> {
        let devices = self.0.clone();
        blocking(move || devices.close().doing("write it out")).await
    }

    async fn cut_off(&self) {
        let devices = self.0.clone();
        // It fails only if the file system is gone.
        let _ =
            blocking(move || devices.root.get().map(ext4::shut_down).transpose().doing("cut a volume off"))
                .await;
    }
}

impl Devices {
    /// Reads the tags once. The guard then holds the host to those bytes, which the kernel has not parsed yet.
    fn load(&self) -> Result<()> {
        let blind = self.stack.blind_guard();
        let recorded =
            if let State::Clean(closed) = self.given.expected { tag_bytes(closed.bytes) } else { 0 };
        let mut superblock = Vec::new();
        let mut read = || {
            dm::create(&self.below)?;
            write_first_block(&self.below[1].path(), &BLANK)?;
            dm::create(&blind)?;
            let guard = open(&blind[1].path())?;
            let digest = self.read_tags(&self.below[0], recorded, |chunk, offset| {
                if offset == 0 {
                    superblock = chunk[..BLOCK as usize].into();
                }
                guard.write_all_at(chunk, offset)
            })?;
            guard.sync_all().map(|()| digest)
        };
        let found = read();
        let _ = dm::remove(&dm::names(&blind));
        let found = found.doing("read a volume's tags")?;
        match self.given.expected {
            State::New => {}
            State::Dirty => check_superblock(&superblock)?,
            State::Clean(closed) => require!(
                found == closed.tags,
                BadVolume,
                "its files are an older copy, or were changed; put the latest back, or to restore a snapshot, run `tcx volume accept-rollback NAME`"
            ),
        }
        dm::create(&[self.stack.guard()]).doing("guard a volume's tags")
    }

    /// Shows all of them to `each`, and gives the digest of the first `counted` bytes.
    fn read_tags(
        &self,
        device: &Table,
        counted: u64,
        mut each: impl FnMut(&[u8], u64) -> io::Result<()>,
    ) -> io::Result<Digest> {
        let device = File::open(device.path())?;
        // The device mapper writes behind the cache.
        fadvise(&device, 0, None, Advice::DontNeed)?;
        let (mut digest, mut chunk) = (Digest([0; 32]), vec![0; MIB as usize]);
        for offset in (0..tag_bytes(self.stack.bytes)).step_by(chunk.len()) {
            device.read_exact_at(&mut chunk, offset)?;
            each(&chunk, offset)?;
            if offset < counted {
                digest = extend(digest, &chunk);
            }
        }
        Ok(digest)
    }

    fn format(&self, disks: [&str; 2]) -> io::Result<()> {
        disks.iter().try_for_each(|disk| write_first_block(disk, &header(&self.given.key)))?;
        write_first_block(&self.stack.guard().path(), &BLANK)?;
        dm::create(&self.above)?;
        ext4::format(&self.above[2].path())?;
        let root = ext4::mount(&self.above[2].path(), &self.given.name)?;
        let root = self.root.get_or_init(|| root);
        ext4::finish_format(&self.given.name)?;
        ext4::grow(root, &self.above[2].path(), self.stack.bytes)?;
        rustix::fs::syncfs(root).map_err(Into::into)
    }

    /// So that data which cannot even be mounted is refused with nothing written.
    fn try_out(&self, data_disk: &str, bytes: u64) -> io::Result<()> {
        let tables = Stack { bytes, ..self.stack.clone() }.above_guard(data_disk, &self.given.key, false);
        dm::create(&tables)?;
        let tried = ext4::try_out(&tables[2].path(), &self.given.name);
        let _ = dm::remove(&dm::names(&tables));
        tried
    }

    fn mount(&self) -> io::Result<()> {
        if self.root.get().is_some() {
            return Ok(());
        }
        dm::create(&self.above)?;
        let root = ext4::mount(&self.above[2].path(), &self.given.name)?;
        match ext4::grow(self.root.get_or_init(|| root), &self.above[2].path(), self.stack.bytes) {
            // ext4 does not grow once it has met an error, and its files must stay within reach.
            Err(e) if e.kind() == io::ErrorKind::PermissionDenied => Ok(()),
            grown => grown,
        }
    }

    /// It fails if any write ever did: the host could otherwise have an earlier state recorded.
    fn close(&self) -> io::Result<Closed> {
        super::writable::freeze(self.root.get().ok_or(io::ErrorKind::NotFound)?)?;
        dm::drain(&self.above[1])?;
        File::open(self.above[1].path())?.sync_all()?;
        let tags = self.read_tags(&self.stack.guard(), u64::MAX, |_, _| Ok(()))?;
        Ok(Closed { tags, bytes: self.stack.bytes })
    }
}

/// What a container still has mounted stays.
impl Drop for Devices {
    fn drop(&mut self) {
        if self.root.take().is_some() {
            ext4::unmount(&self.given.name);
        }
        let _ = dm::remove(&dm::names(&self.above));
        let _ = dm::remove(&dm::names(&[self.stack.guard()]));
        let _ = dm::remove(&dm::names(&self.below));
    }
}

fn write_first_block(device: &str, block: &[u8]) -> io::Result<()> {
    let device = open(device)?;
    device.write_all_at(block, 0).and_then(|()| device.sync_all())
}

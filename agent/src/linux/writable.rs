//! The sandbox's writable disk: opening it, bounding it, and closing it for a later VM.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::FileExt},
};

use rustix::{
    fs::{Advice, FallocateFlags, StatVfsMountFlags, fadvise, fallocate, fstatvfs, syncfs},
    mount::{MountFlags, UnmountFlags, unmount},
};
use tcx_layer::{
    BLOCK, Closed, Table, WRITABLE_CHUNK, WRITABLE_SIZES_MIB, writable_disk_bytes, writable_store_bytes,
    writable_tables, writable_tag_bytes,
};
use tcx_pki::{Digest, Result, Secret, refusal, require};

use super::{Doing, cgroup::memory_figure, checked, dm};

pub const DIRECTORY: &str = "/run/writable";
/// It takes the space that the host lacks, and is never written, so it takes none of the host's.
const FILLER: &str = "/run/writable/filler";

/// The tags live here, out of the host's reach, so an old block does not pass for the current one.
pub const TAGS: &str = "/dev/ram0";
const TAG_CHUNK: usize = 64 * 1024;
/// _IOWR('X', 119, int)
const FIFREEZE: libc::c_ulong = 0xc004_5877;
/// _IOWR('X', 120, int)
const FITHAW: libc::c_ulong = 0xc004_5878;
/// _IO(0x12, 119)
const BLKDISCARD: libc::c_ulong = 0x1277;

pub struct Writable {
    /// The host's bytes.
    disk: File,
    pub bytes: u64,
    key: Secret,
    /// Their names, lowest first.
    devices: Vec<String>,
    /// Open since the mount, so that it hears of every failed write.
    root: File,
}

impl Writable {
    /// A new one, or with the secret of the VM that closed it, the one that is on `path`.
    pub fn open(path: &str, size_mib: u32, earlier: Option<&Secret>) -> Result<Self> {
        require!(
            WRITABLE_SIZES_MIB.contains(&size_mib),
            Unsupported,
            "a writable disk has one of {WRITABLE_SIZES_MIB:?} MiB, not {size_mib}"
        );
        let bytes = u64::from(size_mib) << 20;
        let disk = open(path).doing("open its writable disk")?;
        let key = earlier.map_or_else(|| Ok(Secret::random()), |secret| reopen(&disk, bytes, secret))?;
        let tables = writable_tables("writable", path, TAGS, bytes, &key);
        let mounted = mount(&tables, earlier.is_none().then_some(size_mib));
        let root = match earlier {
            Some(_) => mounted.map_err(|e| {
                refusal!(BadDisk, "the container's disk was changed, or is in part an older copy: {e}")
            }),
            None => mounted.doing("set up its writable disk"),
        }?;
        Ok(Self { disk, bytes, key, devices: dm::names(&tables), root })
    }

    /// A write that the host fails would cost the whole disk. With this, the file system refuses it first.
    pub fn bound(&self, room: u64) -> io::Result<()> {
        let filler = File::options().append(true).create(true).open(FILLER)?;
        let (space, filled) = (fstatvfs(&self.root)?, filler.metadata()?.len());
        let room = room.saturating_sub(memory_figure("Dirty:") + memory_figure("Writeback:"));
        let wanted = (space.f_bavail * space.f_frsize + filled).saturating_sub(room);
        if wanted <= filled {
            return filler.set_len(wanted);
        }
        match fallocate(&filler, FallocateFlags::empty(), filled, wanted - filled) {
            // It has taken all that there is.
            Err(rustix::io::Errno::NOSPC) => Ok(()),
            result => Ok(result?),
        }
    }

    /// After this nothing can write to the disk. It fails if any write ever did.
    pub fn close(&self, vm: Digest, secret: &Secret) -> io::Result<()> {
        freeze(&self.root)?;
        File::open(Table::path_of(&self.devices[0]))?.sync_all()?;
        let (tags, tag_bytes) = self.save_tags()?;
        let block = Closed { key: self.key.clone(), tags, tag_bytes }.seal(self.bytes, vm, secret);
        write_last_block(&self.disk, self.bytes, &block)
    }

    /// Removes all that the guest has of a closed disk, so that another can be opened.
    pub fn dismantle(self) -> io::Result<()> {
        // SAFETY: FITHAW ignores its argument.
        checked(unsafe { libc::ioctl(self.root.as_raw_fd(), FITHAW, 0) })?;
        drop(self.root);
        unmount(DIRECTORY, UnmountFlags::empty())?;
        fs::remove_dir(DIRECTORY)?;
        dm::remove(&self.devices)?;
        let (tags, range) = (open(TAGS)?, [0, writable_tag_bytes(self.bytes)]);
        // SAFETY: BLKDISCARD reads two u64s, which outlive the call.
        checked(unsafe { libc::ioctl(tags.as_raw_fd(), BLKDISCARD, &raw const range) })
    }

    /// The store is filled from its beginning, so the tags end where the zeros begin.
    fn save_tags(&self) -> io::Result<(Digest, u64)> {
        let tags = File::open(TAGS)?;
        // The device mapper wrote them behind the cache.
        fadvise(&tags, 0, None, Advice::DontNeed)?;
        let (mut digest, mut length, mut chunk) = (Digest([0; 32]), 0, vec![0; TAG_CHUNK]);
        while length < writable_tag_bytes(self.bytes) {
            tags.read_exact_at(&mut chunk, length)?;
            if chunk.iter().all(|&byte| byte == 0) {
                break;
            }
            self.disk.write_all_at(&chunk, writable_store_bytes(self.bytes) + length)?;
            (digest, length) = (extend(digest, &chunk), length + TAG_CHUNK as u64);
        }
        self.disk.sync_all()?;
        Ok((digest, length))
    }
}

/// Writes a file system out, and stops it for good. It fails if any write has since `root` was opened.
pub fn freeze(root: &File) -> io::Result<()> {
    syncfs(root)?;
    if fstatvfs(root)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return Err(rustix::io::Errno::ROFS.into());
    }
    // SAFETY: FIFREEZE ignores its argument.
    checked(unsafe { libc::ioctl(root.as_raw_fd(), FIFREEZE, 0) })
}

/// Loads the saved tags, and gives the key if they are the right ones. The kernel has not seen them yet.
fn reopen(disk: &File, bytes: u64, secret: &Secret) -> Result<Secret> {
    let mut block = vec![0; BLOCK as usize];
    disk.read_exact_at(&mut block, writable_disk_bytes(bytes) - BLOCK).doing("read its writable disk")?;
    let closed = Closed::open(&block, bytes, secret)?;
    let load = || -> io::Result<Digest> {
        let (tags, mut digest, mut chunk) = (open(TAGS)?, Digest([0; 32]), vec![0; TAG_CHUNK]);
        for offset in (0..closed.tag_bytes).step_by(TAG_CHUNK) {
            disk.read_exact_at(&mut chunk, writable_store_bytes(bytes) + offset)?;
            tags.write_all_at(&chunk, offset)?;
            digest = extend(digest, &chunk);
        }
        tags.sync_all()?;
        // So that the host can tell a crash from a clean stop.
        write_last_block(disk, bytes, &[0; BLOCK as usize]).map(|()| digest)
    };
    require!(
        load().doing("read its writable disk")? == closed.tags,
        BadDisk,
        "the tags of the container's disk were changed, or are an older copy"
    );
    Ok(closed.key)
}

/// With a size, the disk is formatted first.
fn mount(tables: &[Table], new_mib: Option<u32>) -> io::Result<File> {
    let [_, store, _, device] = tables else { return Err(io::ErrorKind::InvalidInput.into()) };
    dm::create(&tables[..2])?;
    if new_mib.is_some() {
        let store = open(&store.path())?;
        store.write_all_at(&[0; WRITABLE_CHUNK as usize], 0).and_then(|()| store.sync_all())?;
    }
    dm::create(&tables[2..])?;
    new_mib.map(|size_mib| format(&device.path(), &size_mib.to_string())).transpose()?;
    fs::create_dir(DIRECTORY)?;
    // After an error, a file system whose metadata the host has broken takes no more writes.
    rustix::mount::mount(
        device.path(),
        DIRECTORY,
        "ext4",
        MountFlags::NOATIME,
        c"noinit_itable,errors=remount-ro",
    )?;
    // There is one only if the last VM ended with the host short of space.
    let _ = fs::remove_file(FILLER);
    File::open(DIRECTORY)
}

/// Writes the few blocks of an empty ext4 that are not zeros. They come from the verified root.
pub fn format(device: &str, blank: &str) -> io::Result<()> {
    let blank = fs::read(format!("/usr/share/tcx/blank/{blank}"))?;
    let device = open(device)?;
    for record in blank.chunks(8 + BLOCK as usize) {
        let (number, block) = record.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
        device.write_all_at(block, u64::from_le_bytes(*number) * BLOCK)?;
    }
    device.sync_all()
}

fn write_last_block(disk: &File, bytes: u64, block: &[u8]) -> io::Result<()> {
    disk.write_all_at(block, writable_disk_bytes(bytes) - BLOCK)?;
    disk.sync_all()
}

pub fn extend(digest: Digest, chunk: &[u8]) -> Digest {
    Digest::of(&[digest.0, Digest::of(chunk).0].concat())
}

pub fn open(device: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(device)
}

//! The two files of a persistent volume: in a claim's directory, or here as `owners/OWNER/volumes/ID`.
//!
//! Whoever has the tags file open holds a lock on it, and QEMU takes that over with the descriptor.

use std::{
    fs::{self, File, TryLockError},
    io::ErrorKind,
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{FallocateFlags, fallocate},
    io::Errno,
};
use tcx_layer::volume::{check_size, file_bytes};
use tcx_pki::{Digest, Name, Result, refusal, require};
use tcx_proto::agent::VolumeFiles;

use crate::{domains::Membership, error::During, host::private_directory};

pub const NAMES: [&str; 2] = ["tcx-volume.tags", "tcx-volume.data"];

/// One owner's, but for those on claims.
pub struct Shelf(pub PathBuf);

impl Shelf {
    pub fn of(domain: &Membership, owner: &Name) -> Self {
        Self(domain.dir.join("owners").join(owner.as_str()).join("volumes"))
    }

    /// `make_room` is asked for what the files will grow by.
    pub fn open(&self, volume: &VolumeFiles, make_room: impl FnOnce(u64) -> Result<()>) -> Result<[File; 2]> {
        check_size(volume.bytes)?;
        let directory = self.directory(&volume.id)?;
        let growth = file_bytes(volume.bytes).iter().sum::<u64>().saturating_sub(size_of(&directory));
        if growth > 0 {
            make_room(growth)?;
        }
        if volume.is_new {
            private_directory(&directory)?;
        }
        open_in(&directory, volume)
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        let directory = self.directory(id)?;
        let _lock = File::open(directory.join(NAMES[0])).ok().map(lock).transpose()?;
        match fs::remove_dir_all(&directory) {
            Err(e) if e.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.during("remove a volume"),
        }
    }

    pub fn used(&self) -> u64 {
        fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| size_of(&entry.path())).sum()
    }

    fn directory(&self, id: &str) -> Result<PathBuf> {
        Ok(self.0.join(id.parse::<Digest>()?.to_string()))
    }
}

/// Only a new volume's files are made, and none is ever cut short. A claim's other users may have left anything there.
pub fn open_in(directory: &Path, volume: &VolumeFiles) -> Result<[File; 2]> {
    check_size(volume.bytes)?;
    let open = |name| {
        let path = directory.join(name);
        let mut options = File::options();
        options.read(true).write(true).create(volume.is_new).mode(0o600);
        let file = match options
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY)
            .open(&path)
        {
            Err(e) if e.kind() == ErrorKind::NotFound => {
                return Err(refusal!(
                    BadVolume,
                    "there is no {}; run on the host that `tcx volume ls` shows, or bring the volume's files here",
                    path.display()
                ));
            }
            file => file.during(format_args!("open {}", path.display()))?,
        };
        require!(
            file.metadata().is_ok_and(|found| found.is_file()),
            BadVolume,
            "{} is not a regular file",
            path.display()
        );
        Ok(file)
    };
    let files = [lock(open(NAMES[0])?)?, open(NAMES[1])?];
    for (file, bytes) in files.iter().zip(file_bytes(volume.bytes)) {
        extend(file, bytes).during(format_args!("set {} MiB aside for a volume", volume.bytes >> 20))?;
    }
    File::open(directory).and_then(|directory| directory.sync_all()).during("keep a volume's files")?;
    Ok(files)
}

/// A write that the host fails later would cost the volume its clean close.
fn extend(file: &File, bytes: u64) -> std::io::Result<()> {
    let present = file.metadata()?.len();
    if present >= bytes {
        return Ok(());
    }
    match fallocate(file, FallocateFlags::empty(), present, bytes - present) {
        Ok(()) => file.sync_all(),
        Err(Errno::OPNOTSUPP) => file.set_len(bytes),
        Err(e) => file.set_len(present).and(Err(e.into())),
    }
}

fn lock(file: File) -> Result<File> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            Err(refusal!(VolumeInUse, "another VM has the volume's files open; stop its container"))
        }
        locked => locked.during("lock a volume").map(|()| file),
    }
}

fn size_of(directory: &Path) -> u64 {
    NAMES.iter().filter_map(|name| fs::metadata(directory.join(name)).ok()).map(|file| file.len()).sum()
}

#[cfg(test)]
mod tests {
    use tcx_layer::volume::MIN_BYTES;
    use tcx_pki::Code;

    use super::*;

    fn volume(is_new: bool) -> VolumeFiles {
        VolumeFiles { id: Digest::of(b"").to_string(), bytes: MIN_BYTES, is_new }
    }

    #[test]
    fn files_are_made_only_when_new_within_the_quota_and_have_one_user() {
        let dir = tempfile::tempdir().unwrap();
        let shelf = Shelf(dir.path().join("volumes"));
        assert_eq!(shelf.open(&volume(false), |_| Ok(())).unwrap_err().code, Code::BadVolume);
        assert!(shelf.open(&volume(true), |_| Err(refusal!(OverQuota, ""))).is_err() && !shelf.0.exists());

        let files = shelf.open(&volume(true), |_| Ok(())).unwrap();
        assert_eq!(shelf.used(), file_bytes(MIN_BYTES).iter().sum::<u64>());
        assert_eq!(
            shelf.open(&volume(false), |_| panic!("it is charged")).unwrap_err().code,
            Code::VolumeInUse
        );
        assert_eq!(shelf.remove(&volume(false).id).unwrap_err().code, Code::VolumeInUse);
        // A child that another test has forked may share the descriptor for a moment.
        files[0].unlock().unwrap();
        assert!(shelf.remove("..").is_err());
        shelf.remove(&volume(false).id).unwrap();
        assert_eq!(shelf.used(), 0);
    }

    #[test]
    fn nothing_on_a_claim_leads_to_the_hosts_files() {
        let dir = tempfile::tempdir().unwrap();
        let (hosts, planted) = (dir.path().join("hosts"), dir.path().join(NAMES[1]));
        fs::write(&hosts, "own").unwrap();
        std::os::unix::fs::symlink(&hosts, &planted).unwrap();
        assert!(open_in(dir.path(), &volume(true)).is_err());
        assert_eq!(fs::read(hosts).unwrap(), b"own");
    }
}

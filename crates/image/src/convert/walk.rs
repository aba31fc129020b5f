//! A directory tree as tar entries.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{
        ffi::{OsStrExt, OsStringExt},
        fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{FileType, Mode, OFlags, lgetxattr, llistxattr, major, minor},
    io::Errno,
};

use crate::{
    erofs::is_kept,
    tarfile::{Kind, Metadata, Writer},
};

/// Linux's limit on an attribute's value, and on a file's list of names.
const MAX_XATTR: usize = 64 << 10;

/// Writes all of `root`, parents first and in the order of their names. Sockets are left out.
pub fn write(root: &Path, out: &mut Writer<impl Write>) -> Result<()> {
    let mut walk = Walk { first_names: HashMap::new(), buffer: vec![0; MAX_XATTR] };
    let mut pending = vec![PathBuf::from(".")];
    while let Some(name) = pending.pop() {
        let path = root.join(&name);
        let mut children = walk
            .visit(&path, name.as_os_str().as_bytes(), out)
            .with_context(|| format!("cannot read {}", path.display()))?;
        children.sort_unstable();
        pending.extend(children.iter().rev().map(|child| name.join(child)));
    }
    Ok(())
}

struct Walk {
    /// By device and inode, for files that have several.
    first_names: HashMap<(u64, u64), Vec<u8>>,
    buffer: Vec<u8>,
}

impl Walk {
    /// Writes one entry, and returns the names in it.
    fn visit(&mut self, path: &Path, name: &[u8], out: &mut Writer<impl Write>) -> Result<Vec<PathBuf>> {
        let stat = fs::symlink_metadata(path)?;
        let (major, minor) = (major(stat.rdev()), minor(stat.rdev()));
        let mut kind = match FileType::from_raw_mode(stat.mode()) {
            FileType::RegularFile => Kind::File { size: stat.len() },
            FileType::Directory => Kind::Directory,
            FileType::Symlink => Kind::Symlink(fs::read_link(path)?.into_os_string().into_vec()),
            FileType::CharacterDevice => Kind::Character { major, minor },
            FileType::BlockDevice => Kind::Block { major, minor },
            FileType::Fifo => Kind::Fifo,
            FileType::Socket | FileType::Unknown => return Ok(Vec::new()),
        };
        let metadata = Metadata {
            mode: stat.mode() & 0o7777,
            uid: stat.uid(),
            gid: stat.gid(),
            seconds: stat.mtime().try_into().unwrap_or(0),
            nanoseconds: stat.mtime_nsec().try_into().unwrap_or(0),
            xattrs: self.xattrs(path, &kind)?,
        };
        if !stat.is_dir() && stat.nlink() > 1 {
            let first = self.first_names.entry((stat.dev(), stat.ino())).or_insert_with(|| name.into());
            if first != name {
                kind = Kind::HardLink(first.clone());
            }
        }
        out.append(name, &kind, &metadata, |out| {
            let file = File::from(rustix::fs::open(
                path,
                OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
                Mode::empty(),
            )?);
            let copied = io::copy(&mut file.take(stat.len()), out)?;
            if copied == stat.len() {
                Ok(())
            } else {
                Err(io::Error::other("the file shrank while it was being read"))
            }
        })?;
        if stat.is_dir() {
            fs::read_dir(path)?.map(|child| Ok(child?.file_name().into())).collect()
        } else {
            Ok(Vec::new())
        }
    }

    fn xattrs(&mut self, path: &Path, kind: &Kind) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
        let names = match llistxattr(path, &mut self.buffer[..]) {
            Err(Errno::NOTSUP) => Vec::new(),
            length => self.buffer[..length?].to_vec(),
        };
        let mut xattrs = BTreeMap::new();
        for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            ensure!(
                !matches!(
                    (kind, name),
                    (Kind::Directory, b"trusted.overlay.redirect")
                        | (Kind::File { .. }, b"trusted.overlay.metacopy")
                ),
                "its contents are in another layer, because overlayfs's redirect_dir or metacopy was on; save the image and load it again"
            );
            let length = lgetxattr(path, name, &mut self.buffer[..])?;
            // The host's SELinux labels say nothing about the image.
            if is_kept(kind, name, &self.buffer[..length]) && name != b"security.selinux" {
                xattrs.insert(name.to_vec(), self.buffer[..length].to_vec());
            }
        }
        Ok(xattrs)
    }
}

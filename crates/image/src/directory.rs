//! A directory of data, such as a model, as tar entries that depend only on its names and its contents.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tcx_pki::Digest;

use crate::{
    progress::Meter,
    region::{Hashing, copy},
    tarfile::{self, Kind, Writer},
};

/// In the order of their paths' bytes, so parents come first.
pub struct Listing {
    root: PathBuf,
    entries: Vec<(PathBuf, Metadata)>,
}

impl Listing {
    /// Links are followed, as a cache of models is made of them.
    pub fn of(root: &Path) -> Result<Self> {
        ensure!(root.is_dir(), "it is not a directory");
        let (mut entries, mut pending) = (Vec::new(), vec![PathBuf::from(".")]);
        while let Some(name) = pending.pop() {
            let path = root.join(&name);
            let mut visit = || {
                ensure!(path.exists() || !path.is_symlink(), "it is a broken link; mend it, or move it away");
                let found = fs::metadata(&path)?;
                ensure!(
                    found.is_dir() || found.is_file(),
                    "only files and directories can be sealed; move it away"
                );
                for child in found.is_dir().then(|| fs::read_dir(&path)).transpose()?.into_iter().flatten() {
                    pending.push(name.join(child?.file_name()));
                }
                Ok(found)
            };
            let found = visit().with_context(|| format!("cannot read {}", path.display()))?;
            entries.push((name, found));
        }
        ensure!(
            entries.iter().any(|(_, found)| found.is_file()),
            "it has no file; check its name, and what fills it"
        );
        entries.sort_by(|(one, _), (other, _)| one.as_os_str().cmp(other.as_os_str()));
        Ok(Self { root: root.into(), entries })
    }

    pub fn size(&self) -> u64 {
        self.entries.iter().filter(|(_, found)| found.is_file()).map(|(_, found)| found.len()).sum()
    }

    /// Root's, readable by all, and dated 1970. Gives the digest of what `sha256sum` prints for the files.
    pub fn write(&self, out: &mut Writer<impl Write>, meter: &Meter) -> Result<Digest> {
        let (meter, mut sums) = (meter.over(self.size()), Vec::new());
        for (name, found) in &self.entries {
            let (size, path) = (found.len(), name.as_os_str().as_bytes());
            let kind = if found.is_dir() { Kind::Directory } else { Kind::File { size } };
            let mode = if found.is_dir() || found.mode() & 0o100 != 0 { 0o755 } else { 0o644 };
            out.append(path, &kind, &tarfile::Metadata::with_mode(mode), |out| {
                let mut file = Hashing::new(meter.reader(File::open(self.root.join(name))?.take(size)));
                copy(&mut file, out)?;
                match file.finish().map_err(io::Error::other)? {
                    (digest, copied) if copied == size => sums.extend(sum_line(digest, path)),
                    _ => return Err(io::Error::other("the file shrank while it was being read")),
                }
                Ok(())
            })?;
        }
        Ok(Digest::of(&sums))
    }
}

fn sum_line(digest: Digest, path: &[u8]) -> Vec<u8> {
    let escape = |byte: &u8| match byte {
        b'\\' | b'\n' | b'\r' => byte.escape_ascii().collect(),
        _ => vec![*byte],
    };
    let name: Vec<u8> = path.iter().flat_map(escape).collect();
    [if name == path { "" } else { "\\" }.as_bytes(), format!("{digest}  ").as_bytes(), &name, b"\n"].concat()
}

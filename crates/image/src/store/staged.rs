//! Files that appear whole or not at all.

use std::{
    fs::{File, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::fs::{Advice, fadvise};
use tempfile::NamedTempFile;

use crate::region::copy;

const STRETCH: u64 = 16 << 20;

/// A file under a temporary name, which is removed unless it is committed. A killed process
/// leaves it behind, so it must hold nothing that the finished file would not.
pub struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    pub fn new(path: &Path) -> Result<Self> {
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file = tempfile::Builder::new()
            .prefix(".tcx-")
            .permissions(Permissions::from_mode(0o666))
            .tempfile_in(dir);
        Ok(Self {
            file: file.with_context(|| format!("cannot make a file in {}", dir.display()))?,
            path: path.into(),
        })
    }

    /// Makes or replaces the file at `path`.
    pub fn write(path: &Path, content: impl Read) -> Result<()> {
        let staged = Self::new(path)?;
        write_through(content, staged.file()).with_context(|| format!("cannot write {}", path.display()))?;
        staged.commit()
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub fn commit(self) -> Result<()> {
        let Self { file, path } = self;
        let commit = || {
            file.as_file().sync_data()?;
            file.persist(&path).map(drop).map_err(|failure| failure.error)
        };
        commit().with_context(|| format!("cannot write {}", path.display()))
    }
}

/// Has the disk take each stretch while the next is copied, so that the sync has little left to do.
fn write_through(mut content: impl Read, mut file: &File) -> io::Result<()> {
    while copy(content.by_ref().take(STRETCH), &mut file)? == STRETCH {
        // It is only advice.
        let _ = fadvise(file, 0, None, Advice::DontNeed);
    }
    Ok(())
}

//! Files that appear whole or not at all.

use std::{
    fs::{File, Permissions},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

use crate::region::copy;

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
        copy(content, &mut staged.file()).with_context(|| format!("cannot write {}", path.display()))?;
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

//! A key in a file of its own: its kind and version, a space, and 32 bytes in hex.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
};

use tcx_pki::{Result, Secret, refusal};
use tempfile::NamedTempFile;
use zeroize::Zeroizing;

pub(crate) struct KeyFile {
    prefix: &'static str,
    name: &'static str,
    option: &'static str,
}

pub(crate) const MASTER: KeyFile =
    KeyFile { prefix: "tcx-master-key-1 ", name: "master key", option: "--master-key" };
pub(crate) const ROOT: KeyFile =
    KeyFile { prefix: "tcx-root-key-1 ", name: "root key", option: "--root-key" };

impl KeyFile {
    pub fn read(&self, path: &Path) -> Result<Secret> {
        let (Self { prefix, name, option }, shown) = (self, path.display());
        let text = fs::read_to_string(path).map(Zeroizing::new).map_err(|e| {
            refusal!(NotFound, "cannot read the {name} {shown}: {e}; restore it, or name it with {option}")
        })?;
        let bytes =
            text.trim().strip_prefix(prefix).and_then(|key| hex::decode(key).ok()).map(Zeroizing::new);
        let key = bytes.and_then(|bytes| Secret::from_slice(&bytes).ok());
        key.ok_or_else(|| refusal!(Malformed, "{shown} is not a {name}; restore it from a backup"))
    }

    /// It is for its owner alone, lasts once this returns, and replaces nothing.
    pub fn create(&self, path: &Path, key: &Secret) -> io::Result<()> {
        let directory = crate::directory_of(path);
        let mut file = NamedTempFile::new_in(directory)?;
        writeln!(file, "{}{}", self.prefix, *Zeroizing::new(hex::encode(key.expose())))?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path)?;
        File::open(directory)?.sync_all()
    }
}

//! Small files that the user names.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use tcx_evidence::{Evidence, input};

pub const MAX_BYTES: u64 = 16 << 20;

/// `-` is standard input.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = if path == Path::new("-") {
        Ok(Box::new(io::stdin()) as Box<dyn Read>)
    } else {
        File::open(path).map(|file| Box::new(file) as _)
    };
    file.and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{} has more than {} MiB; check its name",
        path.display(),
        MAX_BYTES >> 20
    );
    Ok(bytes)
}

/// Before work whose result is to go there. It changes nothing.
pub fn check_writable(path: &Path) -> Result<()> {
    ensure!(!path.is_dir() && path != Path::new("-"), "cannot write {}; name a file", path.display());
    let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let place = if path.exists() { path } else { directory };
    rustix::fs::access(place, rustix::fs::Access::WRITE_OK)
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    std::fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))
}

pub fn evidence(path: &Path) -> Result<Evidence> {
    input::evidence(&read(path)?).with_context(|| path.display().to_string())
}

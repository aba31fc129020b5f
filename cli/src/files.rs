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

pub fn evidence(path: &Path) -> Result<Evidence> {
    input::evidence(&read(path)?).with_context(|| path.display().to_string())
}

//! Runs of bytes that are too large to hold in memory.

use std::{
    collections::VecDeque,
    fs::File,
    io::{self, BufReader, Read, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use ring::digest;
use tcx_pki::Digest;

/// The size of buffers for bulk data.
pub const BUFFER: usize = 256 << 10;

/// A file that has no name, so that nothing is left of it however the process ends.
pub fn scratch() -> Result<File> {
    tempfile::tempfile().with_context(|| {
        format!(
            "cannot make a file in {}; set TMPDIR to a directory with room",
            std::env::temp_dir().display()
        )
    })
}

/// Copies with a large buffer.
pub fn copy(from: impl Read, to: &mut impl Write) -> io::Result<u64> {
    io::copy(&mut BufReader::with_capacity(BUFFER, from), to)
}

/// Reads all of something that must be small.
pub fn read_limited(from: impl Read, limit: u64, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    from.take(limit + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {what}"))?;
    ensure!(bytes.len() as u64 <= limit, "{what} is larger than the limit of {limit} bytes");
    Ok(bytes)
}

/// Part of an open file. Reading consumes it; clones are independent.
#[derive(Clone)]
pub struct Region {
    file: Arc<File>,
    offset: u64,
    size: u64,
}

impl Region {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let kind = file.metadata()?.file_type();
        ensure!(!kind.is_dir(), "{} is a directory; name an OCI layout as oci:DIRECTORY", path.display());
        if kind.is_file() { Self::whole(file) } else { Self::spool(file) }
    }

    pub fn whole(file: File) -> Result<Self> {
        Ok(Self { size: file.metadata()?.len(), offset: 0, file: Arc::new(file) })
    }

    /// Stores a stream in a scratch file.
    pub fn spool(mut from: impl Read) -> Result<Self> {
        let mut file = scratch()?;
        let mut buffer = vec![0; BUFFER];
        loop {
            match from.read(&mut buffer) {
                Ok(0) => return Self::whole(file),
                Ok(count) => file
                    .write_all(&buffer[..count])
                    .context("cannot write a temporary file; set TMPDIR to a directory with room")?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error).context("the data is truncated or damaged"),
            }
        }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// `None` if that would reach past the end.
    pub fn slice(&self, offset: u64, size: u64) -> Option<Self> {
        (offset.checked_add(size)? <= self.size).then(|| Self {
            file: self.file.clone(),
            offset: self.offset + offset,
            size,
        })
    }
}

impl Read for Region {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..wanted], self.offset)?;
        self.offset += wanted as u64;
        self.size -= wanted as u64;
        Ok(wanted)
    }
}

/// Bytes and regions, end to end. Reading consumes it; clones are independent.
#[derive(Clone, Default)]
pub struct Rope(VecDeque<Piece>);

#[derive(Clone)]
enum Piece {
    Memory(Bytes),
    File(Region),
    /// Of this size, and fetched only if it is read.
    Later(u64, Arc<dyn Fn() -> Result<Region> + Send + Sync>),
}

impl Rope {
    pub fn later(size: u64, fetch: impl Fn() -> Result<Region> + Send + Sync + 'static) -> Self {
        Self([Piece::Later(size, Arc::new(fetch))].into())
    }

    pub fn size(&self) -> u64 {
        self.0
            .iter()
            .map(|piece| match piece {
                Piece::Memory(bytes) => bytes.len() as u64,
                Piece::File(region) => region.size(),
                Piece::Later(size, _) => *size,
            })
            .sum()
    }

    pub fn append(&mut self, more: impl Into<Self>) {
        self.0.extend(more.into().0);
    }
}

impl From<Vec<u8>> for Rope {
    fn from(bytes: Vec<u8>) -> Self {
        Self([Piece::Memory(bytes.into())].into())
    }
}

impl From<Region> for Rope {
    fn from(region: Region) -> Self {
        Self([Piece::File(region)].into())
    }
}

impl Read for Rope {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.0.front_mut() {
                None => return Ok(0),
                Some(Piece::Memory(bytes)) if !bytes.is_empty() => {
                    return (&*bytes.split_to(bytes.len().min(buffer.len()))).read(buffer);
                }
                Some(Piece::File(region)) if region.size() > 0 => return region.read(buffer),
                Some(Piece::Later(size, fetch)) => {
                    let region = fetch().map_err(|error| io::Error::other(format!("{error:#}")))?;
                    if region.size() != *size {
                        return Err(io::Error::other("a layer has another size than its manifest gives"));
                    }
                    self.0[0] = Piece::File(region);
                }
                Some(_) => drop(self.0.pop_front()),
            }
        }
    }
}

/// Hashes and counts what is read through it.
pub struct Hashing<R> {
    inner: R,
    context: digest::Context,
    size: u64,
}

impl<R: Read> Hashing<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, context: digest::Context::new(&digest::SHA256), size: 0 }
    }

    /// Reads the rest, and returns the digest and the size of the whole.
    pub fn finish(mut self) -> Result<(Digest, u64)> {
        copy(&mut self, &mut io::sink())?;
        Ok((Digest::from_slice(self.context.finish().as_ref())?, self.size))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.context.update(&buffer[..count]);
        self.size += count as u64;
        Ok(count)
    }
}

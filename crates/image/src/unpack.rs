//! Decompressing a layer, and checking both its digests.

use std::{
    io::{BufReader, Cursor, Read},
    thread,
};

use anyhow::{Context, Result, bail, ensure};
use tcx_pki::Digest;

use crate::{
    progress::Meter,
    region::{BUFFER, Hashing, Region},
    source::{Opened, SourceLayer},
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Compression {
    None,
    Gzip,
    Zstd,
}

impl SourceLayer {
    /// Runs `work` on the layer's tar file. The result counts only if the digests are right,
    /// and a wrong digest is reported in preference to whatever it caused.
    pub fn with_tar<T>(&self, meter: &Meter, work: impl FnOnce(Region) -> Result<T>) -> Result<T> {
        let meter = meter.over(self.blob.size);
        match (self.blob.open)()? {
            // Nothing needs copying, so the check can run beside the work.
            Opened::File(region) if Compression::of(region.clone())?.0 == Compression::None => {
                thread::scope(|scope| {
                    let hashing = Hashing::new(meter.reader(region.clone()));
                    let hashing = scope.spawn(|| hashing.finish());
                    let result = work(region);
                    let (digest, size) =
                        hashing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                    self.check_blob(digest, size)?;
                    self.check_tar(digest)?;
                    result
                })
            }
            opened => work(self.spool(meter.reader(opened.reader()))?),
        }
    }

    fn spool(&self, blob: impl Read) -> Result<Region> {
        let mut blob = Hashing::new(blob.take(self.blob.size.saturating_add(1)));
        let (compression, whole) = Compression::of(&mut blob)?;
        let tar = if compression == Compression::None {
            Region::spool(whole).map(|tar| (tar, None))
        } else {
            let mut tar = Hashing::new(compression.decoder(whole)?);
            Region::spool(&mut tar).and_then(|region| Ok((region, Some(tar.finish()?.0))))
        };
        let (digest, size) = blob.finish()?;
        self.check_blob(digest, size)?;
        let (tar, tar_digest) = tar?;
        self.check_tar(tar_digest.unwrap_or(digest)).map(|()| tar)
    }

    fn check_blob(&self, digest: Digest, size: u64) -> Result<()> {
        let expected = self.blob.size;
        ensure!(
            size >= expected,
            "the layer is truncated: it has {size} of its {expected} bytes; fetch or build the image again"
        );
        self.blob.id.map_or(Ok(()), |id| id.check(digest, "the layer"))?;
        ensure!(size == expected, "the layer is larger than the {expected} bytes that the manifest gives");
        Ok(())
    }

    fn check_tar(&self, digest: Digest) -> Result<()> {
        self.diff_id.check(digest, "the uncompressed layer (diff_id)")
    }
}

/// An archive that may have been compressed as a whole, uncompressed.
pub fn decompressed(archive: Region) -> Result<Region> {
    match Compression::of(archive.clone())? {
        (Compression::None, _) => Ok(archive),
        (compression, whole) => Region::spool(compression.decoder(whole)?),
    }
}

impl Compression {
    /// Looks at the first bytes, as Docker does whatever the media type says, and gives the stream back.
    fn of<R: Read>(mut stream: R) -> Result<(Self, impl Read)> {
        let mut start = Vec::new();
        stream.by_ref().take(10).read_to_end(&mut start)?;
        let compression = match start[..] {
            [0x1f, 0x8b, 8, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..]
            | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
                bail!("xz and bzip2 are not supported; compress with gzip or zstd, or not at all")
            }
            _ => Self::None,
        };
        Ok((compression, Cursor::new(start).chain(stream)))
    }

    fn decoder<'a>(self, stream: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
        let stream = BufReader::with_capacity(BUFFER, stream);
        Ok(match self {
            Self::None => Box::new(stream),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
            Self::Zstd => Box::new(zstd::Decoder::with_buffer(stream).context("cannot start zstd")?),
        })
    }
}

//! Where a file's bytes lie in an archive, with or without holes.

use std::io::{self, BufRead, BufReader, Read, Write};

use anyhow::{Context, Result, ensure};

use super::{
    RECORD,
    pax::{Records, decimal},
};
use crate::region::Region;

/// The most extents that one file may have.
pub const MAX_EXTENTS: usize = 1 << 20;

const MALFORMED: &str = "the map of a sparse file is malformed";

#[derive(Clone)]
pub struct Content {
    pub stored: Region,
    /// The offset and size of each stored run, then an empty one at the end of the file.
    /// `None` when all the file is stored.
    extents: Option<Box<[(u64, u64)]>>,
}

impl Content {
    pub fn dense(stored: Region) -> Self {
        Self { stored, extents: None }
    }

    /// A file of `size` bytes. `map` holds an offset and a size for each stored run.
    pub fn sparse(stored: Region, map: &[u64], size: u64) -> Result<Self> {
        let (pairs, []) = map.as_chunks() else { anyhow::bail!(MALFORMED) };
        let extents: Box<[_]> =
            pairs.iter().map(|&[offset, size]| (offset, size)).chain([(size, 0)]).collect();
        let (mut end, mut total) = (0, 0);
        for &(offset, size) in &extents {
            ensure!(offset >= end, MALFORMED);
            end = offset.checked_add(size).context(MALFORMED)?;
            total += size;
        }
        ensure!(total == stored.size(), MALFORMED);
        Ok(Self { stored, extents: Some(extents) })
    }

    /// The file that `records` describe, in any of GNU tar's three PAX sparse formats or in none.
    pub fn from_pax(stored: Region, records: &Records) -> Result<Self> {
        let Some(size) = records.number("GNU.sparse.realsize")?.or(records.number("GNU.sparse.size")?) else {
            return Ok(Self::dense(stored));
        };
        let (stored, map) = match (records.number("GNU.sparse.major")?, records.get("GNU.sparse.map")) {
            (Some(1), _) => leading_map(&stored)?,
            (None | Some(0), Some(map)) => {
                (stored, map.split(|&byte| byte == b',').map(decimal).collect::<Result<_>>()?)
            }
            (None | Some(0), None) => {
                let fields = records
                    .0
                    .iter()
                    .filter(|(key, _)| matches!(&key[..], b"GNU.sparse.offset" | b"GNU.sparse.numbytes"));
                (stored, fields.map(|(_, value)| decimal(value)).collect::<Result<_>>()?)
            }
            (Some(version), _) => anyhow::bail!("sparse files of format {version} are not supported"),
        };
        Self::sparse(stored, &map, size)
    }

    /// The size of the file, holes included.
    pub fn size(&self) -> u64 {
        self.extents.as_ref().and_then(|extents| extents.last()).map_or(self.stored.size(), |&(end, _)| end)
    }

    pub fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        let mut stored = self.stored.clone();
        let mut end = 0;
        for &(offset, size) in self.extents.as_deref().unwrap_or(&[(0, stored.size())]) {
            io::copy(&mut io::repeat(0).take(offset - end).chain(stored.by_ref().take(size)), out)?;
            end = offset + size;
        }
        Ok(())
    }
}

/// Splits off the map of format 1.0: a count and the pairs, one number to a line.
fn leading_map(stored: &Region) -> Result<(Region, Vec<u64>)> {
    let mut lines = BufReader::new(stored.clone());
    let mut used = 0;
    let mut next = || {
        let mut line = Vec::new();
        used += lines.by_ref().take(32).read_until(b'\n', &mut line)? as u64;
        decimal(line.strip_suffix(b"\n").context(MALFORMED)?)
    };
    let count = next()?;
    ensure!(count <= MAX_EXTENTS as u64, MALFORMED);
    let map = (0..2 * count).map(|_| next()).collect::<Result<_>>()?;
    let start = used.next_multiple_of(RECORD);
    let rest = stored.size().checked_sub(start).and_then(|size| stored.slice(start, size));
    Ok((rest.context(MALFORMED)?, map))
}

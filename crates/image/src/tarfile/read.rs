//! Reading entries the way Docker does, without touching their contents.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::{
    Content, Entry, Kind, Metadata, RECORD,
    pax::{Records, XATTR},
    quoted,
    sparse::MAX_EXTENTS,
};
use crate::region::{Region, read_limited};

/// The size limit of a long name or a PAX header.
const MAX_EXTENSION: u64 = 1 << 20;

const TRUNCATED: &str = "the tar archive is truncated";

pub struct Reader {
    archive: Region,
    position: u64,
    terminated: bool,
}

/// What the headers before an entry's own say about it.
#[derive(Default)]
struct Extensions {
    records: Records,
    path: Option<Vec<u8>>,
    link: Option<Vec<u8>>,
}

impl Reader {
    pub fn new(archive: Region) -> Self {
        Self { archive, position: 0, terminated: false }
    }

    pub fn next(&mut self) -> Result<Option<Entry>> {
        let mut extensions = None::<Extensions>;
        loop {
            let Some(header) = self.header()? else {
                ensure!(extensions.is_none(), TRUNCATED);
                return Ok(None);
            };
            let flag = header.as_old().linkflag[0];
            if !b"xgLK".contains(&flag) {
                let mut extensions = extensions.unwrap_or_default();
                let path = extensions.path(&header);
                return self
                    .entry(&header, path.clone(), extensions)
                    .map(Some)
                    .with_context(|| format!("at {}", quoted(&path)));
            }
            let data = read_limited(
                self.take(number(&header.as_old().size)?)?,
                MAX_EXTENSION,
                "an extended tar header",
            )?;
            let text = || data.split(|&byte| byte == 0).next().map(<[u8]>::to_vec);
            match flag {
                b'x' if !data.is_empty() => {
                    extensions.get_or_insert_default().records = Records::parse(&data)?
                }
                b'L' => extensions.get_or_insert_default().path = text(),
                b'K' => extensions.get_or_insert_default().link = text(),
                _ => {}
            }
        }
    }

    /// Checks that the last entry was followed by the end marker, which some layers lack.
    pub fn require_end_marker(&self) -> Result<()> {
        ensure!(self.terminated, TRUNCATED);
        Ok(())
    }

    fn header(&mut self) -> Result<Option<Header>> {
        if self.terminated || self.position >= self.archive.size() {
            return Ok(None);
        }
        let mut header = Header::new_old();
        self.take(RECORD)?.read_exact(header.as_mut_bytes())?;
        let bytes = header.as_bytes();
        if bytes.iter().all(|&byte| byte == 0) {
            self.terminated = true;
            return Ok(None);
        }
        // The checksum's own field counts as spaces, and old writers summed signed bytes.
        let summed = || bytes[..148].iter().chain(b"        ").chain(&bytes[156..]);
        let sums = [
            summed().map(|&byte| i64::from(byte)).sum::<i64>(),
            summed().map(|&byte| i64::from(byte as i8)).sum(),
        ];
        ensure!(
            header.cksum().is_ok_and(|sum| sums.contains(&sum.into())),
            "this is not a tar archive, or it is damaged: there is no valid header at byte {}",
            self.position - RECORD
        );
        Ok(Some(header))
    }

    fn entry(
        &mut self,
        header: &Header,
        path: Vec<u8>,
        Extensions { records, link, .. }: Extensions,
    ) -> Result<Entry> {
        let old = header.as_old();
        let field = |key, bytes: &[u8]| records.number(key)?.map_or_else(|| number(bytes), Ok);
        let link = || {
            link.or(records.get("linkpath").map(Into::into))
                .or(header.link_name_bytes().map(Into::into))
                .unwrap_or_default()
        };
        let device = |offset: usize| anyhow::Ok(u32::try_from(number(&header.as_bytes()[offset..][..8])?)?);

        let mut content = Content::dense(self.take(0)?);
        let kind = match old.linkflag[0] {
            0 if path.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' => {
                content = Content::from_pax(self.take(field("size", &old.size)?)?, &records)?;
                Kind::File { size: content.size() }
            }
            b'S' => {
                content = self.gnu_sparse(header, field("size", &old.size)?)?;
                Kind::File { size: content.size() }
            }
            b'1' => Kind::HardLink(link()),
            b'2' => Kind::Symlink(link()),
            b'3' => Kind::Character { major: device(329)?, minor: device(337)? },
            b'4' => Kind::Block { major: device(329)?, minor: device(337)? },
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            other => bail!("tar entries of type '{}' are not supported", other.escape_ascii()),
        };
        let (seconds, nanoseconds) = match records.time()? {
            Some(time) => time,
            None if old.mtime[0] == 0xff => (0, 0),
            None => (number(&old.mtime)?, 0),
        };
        let metadata = Metadata {
            mode: (number(&old.mode)? & 0o7777) as u32,
            uid: field("uid", &old.uid)?.try_into().context("the owner's id is too large")?,
            gid: field("gid", &old.gid)?.try_into().context("the group's id is too large")?,
            seconds,
            nanoseconds,
            xattrs: records
                .0
                .iter()
                .filter_map(|(key, value)| Some((key.strip_prefix(XATTR)?.to_vec(), value.clone())))
                .collect(),
        };
        Ok(Entry { path, kind, metadata, content })
    }

    fn gnu_sparse(&mut self, header: &Header, stored: u64) -> Result<Content> {
        let gnu = header.as_gnu().context("a sparse file has no GNU header")?;
        let numbers = |extents: &[GnuSparseHeader]| -> Result<Vec<u64>> {
            extents
                .iter()
                .take_while(|extent| extent.offset[0] != 0)
                .flat_map(|extent| [number(&extent.offset), number(&extent.numbytes)])
                .collect()
        };
        let (mut map, mut more) = (numbers(&gnu.sparse)?, gnu.is_extended());
        while more {
            ensure!(map.len() <= 2 * MAX_EXTENTS, "a sparse file has too many holes");
            let mut extension = GnuExtSparseHeader::new();
            self.take(RECORD)?.read_exact(extension.as_mut_bytes())?;
            map.extend(numbers(extension.sparse())?);
            more = extension.is_extended();
        }
        Content::sparse(self.take(stored)?, &map, number(&gnu.realsize)?)
    }

    /// Passes over `size` bytes and their padding.
    fn take(&mut self, size: u64) -> Result<Region> {
        let region = self.archive.slice(self.position, size).context(TRUNCATED)?;
        self.position += size.next_multiple_of(RECORD);
        Ok(region)
    }
}

impl Extensions {
    fn path(&mut self, header: &Header) -> Vec<u8> {
        let record = |key| self.records.get(key).map(<[u8]>::to_vec);
        record("GNU.sparse.name")
            .or(self.path.take())
            .or(record("path"))
            .unwrap_or_else(|| header.path_bytes().into())
    }
}

/// A header's field: octal, possibly blank, or base 256 after a marker bit.
fn number(field: &[u8]) -> Result<u64> {
    let value = match field {
        [0x80, digits @ ..] => {
            digits.iter().try_fold(0u64, |value, &digit| value.checked_mul(256)?.checked_add(digit.into()))
        }
        _ => field
            .iter()
            .skip_while(|byte| b" \0".contains(byte))
            .take_while(|byte| !b" \0".contains(byte))
            .try_fold(0, |value, &digit| Some(value * 8 + u64::from(char::from(digit).to_digit(8)?))),
    };
    value.context("a number in a tar header is malformed")
}

//! Writing entries in one plain form: ustar headers, with PAX records for what does not fit.

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use tar::{EntryType, Header};

use super::{
    Kind, Metadata, padding,
    pax::{Records, XATTR},
    quoted,
};
use crate::region::{BUFFER, Rope};

/// The end marker.
pub const END: [u8; 1024] = [0; 1024];

/// `mkfs.erofs` garbles a PAX header that is larger than its buffer.
const MAX_RECORDS: usize = 32 << 10;

pub struct Writer<W: Write>(BufWriter<W>);

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self(BufWriter::with_capacity(BUFFER, out))
    }

    /// Adds an entry. For a regular file, `content` must write exactly its size.
    pub fn append(
        &mut self,
        path: &[u8],
        kind: &Kind,
        metadata: &Metadata,
        content: impl FnOnce(&mut BufWriter<W>) -> io::Result<()>,
    ) -> Result<()> {
        let write = || {
            self.0.write_all(&header(path, kind, metadata)?)?;
            if let Kind::File { size } = kind {
                content(&mut self.0)?;
                self.0.write_all(padding(*size))?;
            }
            anyhow::Ok(())
        };
        write().with_context(|| format!("at {}", quoted(path)))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.0.write_all(&END)?;
        self.0.flush()
    }
}

/// A whole entry for a world-readable file.
pub fn member(path: &str, content: Rope) -> Result<Rope> {
    let size = content.size();
    let mut member = Rope::from(header(path.as_bytes(), &Kind::File { size }, &Metadata::with_mode(0o644))?);
    member.append(content);
    member.append(padding(size).to_vec());
    Ok(member)
}

/// All that comes before an entry's content.
pub fn header(path: &[u8], kind: &Kind, metadata: &Metadata) -> Result<Vec<u8>> {
    let (entry_type, size, link, (major, minor)) = match *kind {
        Kind::File { size } => (EntryType::Regular, size, &[][..], (0, 0)),
        Kind::Directory => (EntryType::Directory, 0, &[][..], (0, 0)),
        Kind::Symlink(ref target) => (EntryType::Symlink, 0, &target[..], (0, 0)),
        Kind::HardLink(ref target) => (EntryType::Link, 0, &target[..], (0, 0)),
        Kind::Character { major, minor } => (EntryType::Char, 0, &[][..], (major, minor)),
        Kind::Block { major, minor } => (EntryType::Block, 0, &[][..], (major, minor)),
        Kind::Fifo => (EntryType::Fifo, 0, &[][..], (0, 0)),
    };
    ensure!(major < 1 << 12 && minor < 1 << 20, "the device number {major}:{minor} is too large for Linux");

    let mut records = Records::default();
    let mut header = Header::new_ustar();
    let old = header.as_old_mut();
    for (key, text, field) in [("path", path, &mut old.name), ("linkpath", link, &mut old.linkname)] {
        match field.get_mut(..text.len()) {
            Some(field) => field.copy_from_slice(text),
            None => {
                field.fill(b'_');
                records.push(key, text);
            }
        }
    }
    // Like Docker, replace a time that does not fit in 63 bits of nanoseconds.
    let seconds =
        Some(metadata.seconds).filter(|&seconds| seconds < i64::MAX as u64 / 1_000_000_000).unwrap_or(0);
    if metadata.nanoseconds != 0 {
        records.push("mtime", format!("{seconds}.{:09}", metadata.nanoseconds));
    }
    for (name, value) in &metadata.xattrs {
        ensure!(
            name.len() <= 255 && !name.contains(&b'=') && !name.contains(&0),
            "an extended attribute cannot be called {}",
            quoted(name)
        );
        records.push([XATTR, name].concat(), &value[..]);
    }
    header.set_entry_type(entry_type);
    header.set_size(size);
    header.set_mode(metadata.mode);
    header.set_uid(metadata.uid.into());
    header.set_gid(metadata.gid.into());
    header.set_mtime(seconds);
    header.set_device_major(major)?;
    header.set_device_minor(minor)?;
    header.set_cksum();

    let records = records.encode();
    if records.is_empty() {
        return Ok(header.as_bytes().into());
    }
    ensure!(
        records.len() <= MAX_RECORDS,
        "the file's names and extended attributes take more than {} KiB",
        MAX_RECORDS >> 10
    );
    let mut extension = Header::new_ustar();
    extension.set_path("pax")?;
    extension.set_entry_type(EntryType::XHeader);
    extension.set_size(records.len() as u64);
    extension.set_cksum();
    Ok([extension.as_bytes(), &records[..], padding(records.len() as u64), header.as_bytes()].concat())
}

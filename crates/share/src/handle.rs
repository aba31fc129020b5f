//! An open file or directory.

use std::{
    mem::MaybeUninit,
    sync::{Arc, Mutex},
};

use rustix::{
    fs::{self, RawDir, SeekFrom},
    io::{self, Errno},
};

use crate::{
    Result,
    attributes::drop_set_id,
    descriptor::Descriptor,
    locked,
    locks::Holder,
    node::{Inode, Node},
    qid::Qids,
    reply::Listing,
};

const LISTING_BUFFER: usize = 32 * 1024;

pub struct Handle {
    node: Arc<Node>,
    pub file: Descriptor,
    pub holder: Holder,
    /// Held from a seek until the listing that needs it is done.
    position: Mutex<()>,
}

impl Handle {
    pub fn new(node: Arc<Node>, file: Descriptor, holder: Holder) -> Self {
        Self { node, file, holder, position: Mutex::default() }
    }

    pub fn read(&self, offset: u64, count: usize) -> Result<Vec<u8>> {
        let mut data = vec![0; count];
        let length = io::pread(&self.file, &mut data[..], offset)?;
        data.truncate(length);
        Ok(data)
    }

    /// If the file was opened to append, Linux ignores `offset`.
    pub fn write(&self, offset: u64, data: &[u8]) -> Result<usize> {
        drop_set_id(&self.node)?;
        io::pwrite(&self.file, data, offset)
    }

    pub fn sync(&self, data_only: bool) -> Result<()> {
        if data_only { fs::fdatasync(&self.file) } else { fs::fsync(&self.file) }
    }

    /// The cookies are the host file system's own, so they survive changes to the directory.
    pub fn list(&self, cookie: u64, room: usize, qids: &Qids) -> Result<Listing> {
        let _position = locked(&self.position);
        fs::seek(&self.file, SeekFrom::Start(cookie))?;
        let mut buffer = vec![MaybeUninit::uninit(); LISTING_BUFFER];
        let mut entries = RawDir::new(&self.file, &mut buffer);
        let mut listing = Listing::new(room);
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let qid = qids.of(Inode { number: entry.ino(), ..self.node.inode }, entry.file_type());
            if !listing.push(qid, entry.next_entry_cookie(), entry.file_name().to_bytes()) {
                // An empty listing would mean the end of the directory.
                return if listing.is_empty() { Err(Errno::INVAL) } else { Ok(listing) };
            }
        }
        Ok(listing)
    }
}

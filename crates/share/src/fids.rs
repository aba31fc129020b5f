//! The numbers by which the guest refers to files.

use std::{
    collections::HashMap,
    mem,
    sync::{Arc, Mutex},
};

use rustix::{fs::Uid, io::Errno};

use crate::{Result, handle::Handle, locked, node::Node};

/// With `cache=mmap` the guest drops a dentry, and its fids, as soon as nothing uses it. So this
/// bounds what is in use at once, and not the size of a tree that can be searched.
const MAX_FIDS: usize = 65_536;

#[derive(Clone)]
pub struct Fid {
    pub node: Arc<Node>,
    /// Who attached, and so who owns what is made through this fid.
    pub uid: Option<Uid>,
    pub handle: Option<Arc<Handle>>,
}

/// Closing a file can be slow, so a fid that leaves the table is dropped after its lock is.
#[derive(Default)]
pub struct Fids(Mutex<HashMap<u32, Fid>>);

impl Fids {
    pub fn get(&self, number: u32) -> Result<Fid> {
        locked(&self.0).get(&number).cloned().ok_or(Errno::BADF)
    }

    pub fn add(&self, number: u32, fid: Fid) -> Result<()> {
        let mut fids = locked(&self.0);
        if fids.contains_key(&number) {
            return Err(Errno::BADF);
        }
        if fids.len() >= MAX_FIDS {
            return Err(Errno::NFILE);
        }
        fids.insert(number, fid);
        Ok(())
    }

    pub fn replace(&self, number: u32, fid: Fid) -> Result<()> {
        let old = mem::replace(locked(&self.0).get_mut(&number).ok_or(Errno::BADF)?, fid);
        drop(old);
        Ok(())
    }

    pub fn remove(&self, number: u32) -> Result<Fid> {
        locked(&self.0).remove(&number).ok_or(Errno::BADF)
    }

    pub fn clear(&self) {
        let old = mem::take(&mut *locked(&self.0));
        drop(old);
    }
}

//! What each request does. Everything here may block.

use std::sync::Arc;

use rustix::{
    fs::{self, FileType, OFlags},
    io::Errno,
};

use crate::{
    Result,
    attributes::Changes,
    create::{self, Entry},
    descriptor::Descriptor,
    fids::{Fid, Fids},
    handle::Handle,
    locks::Locks,
    name::Name,
    node::Node,
    qid::{Qid, Qids},
    range_lock::{RangeLock, Strength},
    reply::Reply,
    request::{Opening, Request},
    tree::Tree,
};

pub struct Session {
    tree: Tree,
    read_only: bool,
    fids: Fids,
    qids: Qids,
    locks: Arc<Locks>,
}

impl Session {
    pub fn new(tree: Tree, read_only: bool) -> Self {
        Self { tree, read_only, fids: Fids::default(), qids: Qids::default(), locks: Locks::new(read_only) }
    }

    pub fn clunk_all(&self) {
        self.fids.clear();
    }

    /// `room` is the most data that a reply can carry.
    pub fn answer(&self, request: Request, room: usize) -> Result<Reply> {
        if self.read_only && request.writes() {
            if let Request::Remove { fid } = request {
                // A remove clunks its fid even when it fails.
                self.fids.remove(fid)?;
            }
            return Err(Errno::ROFS);
        }
        let done = |()| Reply::Done;
        match request {
            Request::Attach { fid, uid } => {
                self.fids.add(fid, Fid { node: self.tree.root.clone(), uid, handle: None })?;
                Ok(Reply::Qid(self.qid(&self.tree.root)))
            }
            Request::Walk { fid, new_fid, names } => self.walk(fid, new_fid, &names),
            Request::Clunk { fid } => self.fids.remove(fid).map(drop).map(done),
            Request::Open { fid, how } => self.open(fid, how),
            Request::Create { fid, name, how, mode, gid } => {
                let Fid { node, uid, .. } = self.unopened(fid)?;
                match (Entry { directory: &node, name, uid, gid }).create_open(how.flags, mode) {
                    Ok((node, file)) => {
                        self.opened(fid, Fid { node: Arc::new(node), uid, handle: None }, file)
                    }
                    // Someone outside the guest made it first. This has the guest look it up again,
                    // and check its user's right to open it.
                    Err(Errno::EXIST) if !how.exclusive => Err(Errno::STALE),
                    Err(error) => Err(error),
                }
            }
            Request::Make { fid, name, shape, gid } => {
                let Fid { node, uid, .. } = self.fid(fid)?;
                Ok(Reply::Qid(self.qid(&Entry { directory: &node, name, uid, gid }.create(shape)?)))
            }
            Request::Link { directory, fid, name } => {
                create::link(&self.fid(fid)?.node, &self.fid(directory)?.node, name).map(done)
            }
            Request::Rename { fid, to, new_name } => {
                let rename = |from: &Node, name: Name| self.rename(from, name, to, new_name);
                self.tree.with_entry(&self.fid(fid)?.node, rename).map(done)
            }
            Request::RenameAt { from, name, to, new_name } => {
                self.rename(&self.fid(from)?.node, name, to, new_name).map(done)
            }
            Request::Remove { fid } => {
                let node = self.fids.remove(fid)?.node;
                let is_directory = node.kind == FileType::Directory;
                self.tree.with_entry(&node, |from, name| create::remove(from, name, is_directory)).map(done)
            }
            Request::UnlinkAt { fid, name, is_directory } => {
                create::remove(&self.fid(fid)?.node, name, is_directory).map(done)
            }
            Request::Read { fid, offset, count } => {
                self.handle(fid)?.read(offset, room.min(count as usize)).map(Reply::Data)
            }
            Request::Write { fid, offset, data } => self.handle(fid)?.write(offset, data).map(Reply::Written),
            Request::Sync { fid, data_only } => self.handle(fid)?.sync(data_only).map(done),
            Request::ReadDir { fid, cookie, count } => {
                self.handle(fid)?.list(cookie, room.min(count as usize), &self.qids).map(Reply::from)
            }
            Request::ReadLink { fid } => match fs::readlinkat(&self.fid(fid)?.node, "", [])?.into_bytes() {
                target if target.len() > room => Err(Errno::NAMETOOLONG),
                target => Ok(Reply::Target(target)),
            },
            Request::GetAttr { fid } => {
                let node = self.fid(fid)?.node;
                Ok(Reply::Attributes(self.qid(&node), fs::fstat(&node)?))
            }
            Request::SetAttr { fid, changes } => changes.apply(&self.fid(fid)?.node).map(done),
            Request::StatFs { fid } => fs::fstatvfs(&self.fid(fid)?.node).map(Reply::FileSystem),
            Request::Lock { fid, lock, process } => match self.handle(fid)?.holder.set(process, &lock) {
                Err(Errno::AGAIN) => Ok(Reply::Lock { granted: false }),
                other => other.map(|()| Reply::Lock { granted: true }),
            },
            Request::GetLock { fid, lock } => {
                let handle = self.handle(fid)?;
                let obstacle = handle.holder.obstacle(&handle.file, &lock)?;
                Ok(Reply::Obstacle(obstacle.unwrap_or(RangeLock { strength: Strength::Unlocked, ..lock })))
            }
        }
    }

    /// The one way from the guest's number to a file that it may use.
    fn fid(&self, number: u32) -> Result<Fid> {
        let fid = self.fids.get(number)?;
        self.tree.check_inside(&fid.node)?;
        Ok(fid)
    }

    fn unopened(&self, number: u32) -> Result<Fid> {
        Some(self.fid(number)?).filter(|fid| fid.handle.is_none()).ok_or(Errno::BADF)
    }

    fn handle(&self, number: u32) -> Result<Arc<Handle>> {
        self.fid(number)?.handle.ok_or(Errno::BADF)
    }

    fn qid(&self, node: &Node) -> Qid {
        self.qids.of(node.inode, node.kind)
    }

    /// A walk that fails after its first step says how far it got, and makes no fid.
    fn walk(&self, number: u32, new_number: u32, names: &[Name]) -> Result<Reply> {
        let Fid { mut node, uid, .. } = self.fid(number)?;
        let mut qids = Vec::new();
        for &name in names {
            node = match self.tree.look_up(&node, name) {
                Ok(next) => Arc::new(next),
                Err(Errno::NOENT | Errno::NOTDIR) if !qids.is_empty() => return Ok(Reply::Walked(qids)),
                Err(error) => return Err(error),
            };
            qids.push(self.qid(&node));
        }
        let fid = Fid { node, uid, handle: None };
        if new_number == number { self.fids.replace(number, fid) } else { self.fids.add(new_number, fid) }?;
        Ok(Reply::Walked(qids))
    }

    fn open(&self, number: u32, how: Opening) -> Result<Reply> {
        let fid = self.unopened(number)?;
        let traceless = if self.read_only { OFlags::NOATIME } else { OFlags::empty() };
        let file = match fid.node.open(how.flags | traceless) {
            // Only root and the file's owner may leave its access time alone.
            Err(Errno::PERM) if self.read_only => fid.node.open(how.flags),
            other => other,
        }?;
        if how.truncate {
            Changes { size: Some(0), ..Changes::default() }.apply(&fid.node)?;
        }
        self.opened(number, fid, file)
    }

    fn opened(&self, number: u32, fid: Fid, file: Descriptor) -> Result<Reply> {
        let qid = self.qid(&fid.node);
        let handle = Handle::new(fid.node.clone(), file, self.locks.holder(fid.node.clone()));
        self.fids.replace(number, Fid { handle: Some(Arc::new(handle)), ..fid })?;
        Ok(Reply::Opened(qid))
    }

    fn rename(&self, from: &Node, name: Name, to: u32, new_name: Name) -> Result<()> {
        fs::renameat(from, name.bytes(), &self.fid(to)?.node, new_name.bytes())
    }
}

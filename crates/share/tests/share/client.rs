//! A small 9P2000.L client, written apart from the server's codec, and a directory to share.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use bytes::{Buf, Bytes};
use rustix::io::Errno;
use tcx_share::{MAX_MESSAGE, Share};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    task::JoinHandle,
    time::timeout,
};

pub use Field::{Data, Str, U8, U16, U32, U64};

pub const STATFS: u8 = 8;
pub const LOPEN: u8 = 12;
pub const LCREATE: u8 = 14;
pub const SYMLINK: u8 = 16;
pub const MKNOD: u8 = 18;
pub const RENAME: u8 = 20;
pub const READLINK: u8 = 22;
pub const GETATTR: u8 = 24;
pub const SETATTR: u8 = 26;
pub const XATTRWALK: u8 = 30;
pub const READDIR: u8 = 40;
pub const FSYNC: u8 = 50;
pub const LOCK: u8 = 52;
pub const GETLOCK: u8 = 54;
pub const LINK: u8 = 70;
pub const MKDIR: u8 = 72;
pub const RENAMEAT: u8 = 74;
pub const UNLINKAT: u8 = 76;
pub const VERSION: u8 = 100;
pub const ATTACH: u8 = 104;
pub const FLUSH: u8 = 108;
pub const WALK: u8 = 110;
pub const READ: u8 = 116;
pub const WRITE: u8 = 118;
pub const CLUNK: u8 = 120;
pub const REMOVE: u8 = 122;

pub const RDONLY: u32 = 0;
pub const WRONLY: u32 = 1;
pub const RDWR: u32 = 2;
pub const EXCL: u32 = 0o200;
pub const TRUNC: u32 = 0o1000;
pub const APPEND: u32 = 0o2000;

pub const SHARED: u8 = 0;
pub const EXCLUSIVE: u8 = 1;
pub const UNLOCKED: u8 = 2;

pub const ROOT: u32 = 0;
pub const NO_ID: u32 = u32::MAX;

const PATIENCE: Duration = Duration::from_secs(30);

pub type Result<T> = std::result::Result<T, Errno>;

#[derive(Clone, Copy, Debug)]
pub enum Field<'a> {
    U8(u8),
    U16(u16),
    U32(u32),
    U64(u64),
    Str(&'a str),
    Data(&'a [u8]),
}

#[derive(Clone, Copy)]
pub enum Set {
    Mode(u32),
    Owner(u32, u32),
    Size(u64),
    Modified(u64, u64),
    Touch,
}

#[derive(Debug)]
pub struct Attributes {
    pub qid: u64,
    pub mode: u32,
    pub owner: (u32, u32),
    pub links: u64,
    pub size: u64,
    pub modified: (u64, u64),
}

pub struct Entry {
    pub qid: u64,
    pub next: u64,
    pub kind: u8,
    pub name: Vec<u8>,
}

pub fn message(kind: u8, tag: u16, fields: &[Field]) -> Vec<u8> {
    let mut body = Vec::new();
    for field in fields {
        match *field {
            U8(n) => body.push(n),
            U16(n) => body.extend(n.to_le_bytes()),
            U32(n) => body.extend(n.to_le_bytes()),
            U64(n) => body.extend(n.to_le_bytes()),
            Str(text) => body.extend([&(text.len() as u16).to_le_bytes(), text.as_bytes()].concat()),
            Data(bytes) => body.extend(bytes),
        }
    }
    [&(body.len() as u32 + 7).to_le_bytes()[..], &[kind], &tag.to_le_bytes(), &body].concat()
}

pub struct Client {
    pub io: DuplexStream,
    server: JoinHandle<()>,
    last_fid: u32,
}

impl Client {
    pub fn connect(path: &Path, read_only: bool) -> Self {
        let (io, far) = tokio::io::duplex(64 * 1024);
        Self { io, server: tokio::spawn(Share::open(path, read_only).unwrap().serve(far)), last_fid: ROOT }
    }

    pub async fn mount(path: &Path, read_only: bool) -> Self {
        let mut client = Self::connect(path, read_only);
        client.call(VERSION, &[U32(MAX_MESSAGE), Str("9P2000.L")]).await.unwrap();
        client.call(ATTACH, &[U32(ROOT), U32(NO_ID), Str(""), Str(""), U32(NO_ID)]).await.unwrap();
        client
    }

    pub async fn hang_up(self) {
        drop(self.io);
        timeout(PATIENCE, self.server).await.unwrap().unwrap();
    }

    /// The next reply's kind, tag and body, unless the server has hung up.
    pub async fn receive(&mut self) -> Option<(u8, u16, Bytes)> {
        let size = timeout(PATIENCE, self.io.read_u32_le()).await.expect("the server is silent").ok()?;
        assert!(size <= MAX_MESSAGE);
        let mut rest = vec![0; size as usize - 4];
        self.io.read_exact(&mut rest).await.ok()?;
        let mut rest = Bytes::from(rest);
        Some((rest.get_u8(), rest.get_u16_le(), rest))
    }

    pub async fn call(&mut self, kind: u8, fields: &[Field<'_>]) -> Result<Bytes> {
        self.io.write_all(&message(kind, 1, fields)).await.unwrap();
        match self.receive().await.unwrap() {
            (7, 1, mut body) => Err(Errno::from_raw_os_error(body.get_i32_le())),
            (answer, tag, body) => {
                assert_eq!((answer, tag), (kind + 1, 1));
                Ok(body)
            }
        }
    }

    async fn act(&mut self, kind: u8, fields: &[Field<'_>]) -> Result<()> {
        self.call(kind, fields).await.map(drop)
    }

    fn new_fid(&mut self) -> u32 {
        self.last_fid += 1;
        self.last_fid
    }

    pub async fn attach(&mut self, uid: u32) -> u32 {
        let fid = self.new_fid();
        self.act(ATTACH, &[U32(fid), U32(NO_ID), Str(""), Str(""), U32(uid)]).await.unwrap();
        fid
    }

    pub async fn walk(&mut self, from: u32, names: &[&str]) -> Result<u32> {
        let fid = self.new_fid();
        let mut fields = vec![U32(from), U32(fid), U16(names.len() as u16)];
        fields.extend(names.iter().map(|name| Str(name)));
        let steps = self.call(WALK, &fields).await?.get_u16_le();
        if usize::from(steps) == names.len() { Ok(fid) } else { Err(Errno::NOENT) }
    }

    pub async fn open(&mut self, names: &[&str], flags: u32) -> Result<u32> {
        let fid = self.walk(ROOT, names).await?;
        self.act(LOPEN, &[U32(fid), U32(flags)]).await.map(|()| fid)
    }

    pub async fn create(&mut self, directory: u32, name: &str, flags: u32, mode: u32) -> Result<u32> {
        let fid = self.walk(directory, &[]).await?;
        self.act(LCREATE, &[U32(fid), Str(name), U32(flags), U32(mode), U32(NO_ID)]).await.map(|()| fid)
    }

    pub async fn mkdir(&mut self, directory: u32, name: &str, mode: u32) -> Result<()> {
        self.act(MKDIR, &[U32(directory), Str(name), U32(mode), U32(NO_ID)]).await
    }

    /// A device would be a copy of `/dev/null`.
    pub async fn mknod(&mut self, directory: u32, name: &str, mode: u32) -> Result<()> {
        self.act(MKNOD, &[U32(directory), Str(name), U32(mode), U32(1), U32(3), U32(NO_ID)]).await
    }

    pub async fn symlink(&mut self, directory: u32, name: &str, target: &str) -> Result<()> {
        self.act(SYMLINK, &[U32(directory), Str(name), Str(target), U32(NO_ID)]).await
    }

    pub async fn link(&mut self, fid: u32, directory: u32, name: &str) -> Result<()> {
        self.act(LINK, &[U32(directory), U32(fid), Str(name)]).await
    }

    pub async fn rename(&mut self, from: u32, name: &str, to: u32, new_name: &str) -> Result<()> {
        self.act(RENAMEAT, &[U32(from), Str(name), U32(to), Str(new_name)]).await
    }

    pub async fn unlink(&mut self, directory: u32, name: &str) -> Result<()> {
        self.act(UNLINKAT, &[U32(directory), Str(name), U32(0)]).await
    }

    pub async fn clunk(&mut self, fid: u32) -> Result<()> {
        self.act(CLUNK, &[U32(fid)]).await
    }

    pub async fn read(&mut self, fid: u32, offset: u64, count: u32) -> Result<Bytes> {
        let mut body = self.call(READ, &[U32(fid), U64(offset), U32(count)]).await?;
        assert_eq!(body.get_u32_le() as usize, body.len());
        Ok(body)
    }

    pub async fn write(&mut self, fid: u32, offset: u64, data: &[u8]) -> Result<()> {
        let mut body = self.call(WRITE, &[U32(fid), U64(offset), U32(data.len() as u32), Data(data)]).await?;
        assert_eq!(body.get_u32_le() as usize, data.len());
        Ok(())
    }

    pub async fn list(&mut self, fid: u32, cookie: u64, count: u32) -> Result<Vec<Entry>> {
        let mut body = self.call(READDIR, &[U32(fid), U64(cookie), U32(count)]).await?;
        assert!(body.get_u32_le() <= count);
        let mut entries = Vec::new();
        while body.has_remaining() {
            let (qid, next, kind) = (qid_path(&mut body), body.get_u64_le(), body.get_u8());
            let length = body.get_u16_le();
            entries.push(Entry { qid, next, kind, name: body.split_to(length.into()).into() });
        }
        Ok(entries)
    }

    pub async fn stat(&mut self, fid: u32) -> Result<Attributes> {
        let mut body = self.call(GETATTR, &[U32(fid), U64(0x3fff)]).await?;
        assert_eq!((body.len(), body.get_u64_le()), (153, 0x7ff));
        let (qid, mode) = (qid_path(&mut body), body.get_u32_le());
        let owner = (body.get_u32_le(), body.get_u32_le());
        let [links, _, size, _, _, _, _, seconds, nanos] = [(); 9].map(|()| body.get_u64_le());
        Ok(Attributes { qid, mode, owner, links, size, modified: (seconds, nanos) })
    }

    pub async fn set(&mut self, fid: u32, change: Set) -> Result<()> {
        let (valid, [mode, uid, gid], [size, seconds, nanos]) = match change {
            Set::Mode(mode) => (0x1, [mode, 0, 0], [0; 3]),
            Set::Owner(uid, gid) => (0x6, [0, uid, gid], [0; 3]),
            Set::Size(size) => (0x8, [0; 3], [size, 0, 0]),
            Set::Modified(seconds, nanos) => (0x120, [0; 3], [0, seconds, nanos]),
            Set::Touch => (0x30, [0; 3], [0; 3]),
        };
        let (narrow, wide) = ([fid, valid, mode, uid, gid].map(U32), [size, 0, 0, seconds, nanos].map(U64));
        self.act(SETATTR, &[narrow, wide].concat()).await
    }

    /// Says whether the lock was granted.
    pub async fn lock(&mut self, fid: u32, pid: u32, kind: u8, start: u64, length: u64) -> Result<bool> {
        let fields = [U32(fid), U8(kind), U32(0), U64(start), U64(length), U32(pid), Str("guest")];
        Ok(self.call(LOCK, &fields).await?.get_u8() == 0)
    }

    /// The kind, start and length of a lock in the way, asked for as Linux asks.
    pub async fn obstacle(&mut self, fid: u32, start: u64, length: u64) -> Option<(u8, u64, u64)> {
        let fields = [U32(fid), U8(UNLOCKED), U64(start), U64(length), U32(1), Str("guest")];
        let mut body = self.call(GETLOCK, &fields).await.unwrap();
        Some((body.get_u8(), body.get_u64_le(), body.get_u64_le())).filter(|lock| lock.0 != UNLOCKED)
    }
}

fn qid_path(body: &mut Bytes) -> u64 {
    let (_kind, version) = (body.get_u8(), body.get_u32_le());
    assert_eq!(version, 0);
    body.get_u64_le()
}

/// `share/file` and `share/dir/inner`, and beside the share, `outside/secret`.
pub struct Host(TempDir);

impl Host {
    pub fn new() -> Self {
        let host = Self(TempDir::new().unwrap());
        fs::create_dir_all(host.inside("dir")).unwrap();
        fs::create_dir(host.outside("")).unwrap();
        fs::write(host.inside("file"), "hello").unwrap();
        fs::write(host.inside("dir/inner"), "inner").unwrap();
        fs::write(host.outside("secret"), "secret").unwrap();
        host
    }

    pub fn top(&self) -> &Path {
        self.0.path()
    }

    pub fn inside(&self, path: &str) -> PathBuf {
        self.top().join("share").join(path)
    }

    pub fn outside(&self, path: &str) -> PathBuf {
        self.top().join("outside").join(path)
    }

    pub async fn mount(&self) -> Client {
        Client::mount(&self.inside(""), false).await
    }

    pub fn mode(&self, path: &str) -> u32 {
        fs::symlink_metadata(self.inside(path)).unwrap().mode() & 0o7777
    }

    pub fn chmod(&self, path: &str, mode: u32) {
        fs::set_permissions(self.inside(path), fs::Permissions::from_mode(mode)).unwrap();
    }
}

/// Everything under `path`, in a form that any change would alter.
pub fn snapshot(path: &Path) -> Vec<String> {
    let m = fs::symlink_metadata(path).unwrap();
    let facts = (m.mode(), m.uid(), m.gid(), m.nlink(), m.len(), m.modified(), m.ctime(), m.ctime_nsec());
    let mut lines = vec![format!("{path:?} {facts:?} {:?}", m.is_file().then(|| fs::read(path)))];
    if m.is_dir() {
        lines.extend(fs::read_dir(path).unwrap().flat_map(|entry| snapshot(&entry.unwrap().path())));
    }
    lines.sort();
    lines
}

pub fn is_root() -> bool {
    let root = rustix::process::geteuid().is_root();
    if !root {
        eprintln!("skipped: this test needs root");
    }
    root
}

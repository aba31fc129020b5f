//! The guest's messages, parsed. The numbers are those of Linux's `include/net/9p/9p.h`.

use bytes::Buf;
use rustix::{
    fs::{FileType, Gid, Mode, OFlags, Timespec, UTIME_NOW, Uid},
    io::Errno,
};

use crate::{
    Result,
    attributes::Changes,
    create::Shape,
    name::Name,
    range_lock::{RangeLock, Strength},
};

pub const VERSION: u8 = 100;
pub const FLUSH: u8 = 108;

const MAX_WALK: u16 = 16;

pub enum Request<'a> {
    Attach { fid: u32, uid: Option<Uid> },
    Walk { fid: u32, new_fid: u32, names: Vec<Name<'a>> },
    Clunk { fid: u32 },
    Open { fid: u32, how: Opening },
    Create { fid: u32, name: Name<'a>, how: Opening, mode: Mode, gid: Option<Gid> },
    Make { fid: u32, name: Name<'a>, shape: Shape<'a>, gid: Option<Gid> },
    Link { directory: u32, fid: u32, name: Name<'a> },
    Rename { fid: u32, to: u32, new_name: Name<'a> },
    RenameAt { from: u32, name: Name<'a>, to: u32, new_name: Name<'a> },
    Remove { fid: u32 },
    UnlinkAt { fid: u32, name: Name<'a>, is_directory: bool },
    Read { fid: u32, offset: u64, count: u32 },
    Write { fid: u32, offset: u64, data: &'a [u8] },
    Sync { fid: u32, data_only: bool },
    ReadDir { fid: u32, cookie: u64, count: u32 },
    ReadLink { fid: u32 },
    GetAttr { fid: u32 },
    SetAttr { fid: u32, changes: Changes },
    StatFs { fid: u32 },
    Lock { fid: u32, lock: RangeLock, process: u32 },
    GetLock { fid: u32, lock: RangeLock },
}

/// The few flags of `open` that the guest may choose.
#[derive(Clone, Copy)]
pub struct Opening {
    pub flags: OFlags,
    pub exclusive: bool,
    pub truncate: bool,
}

impl<'a> Request<'a> {
    /// Fields at the end of a message that the server has no use for are not read.
    pub fn parse(kind: u8, body: &'a [u8]) -> Result<Self> {
        let mut f = Fields(body);
        let fid = f.u32()?;
        Ok(match kind {
            8 => Self::StatFs { fid },
            12 => Self::Open { fid, how: f.opening()? },
            14 => Self::Create { fid, name: f.name()?, how: f.opening()?, mode: f.mode()?, gid: f.gid()? },
            16 => Self::Make { fid, name: f.name()?, shape: Shape::Symlink(f.string()?), gid: f.gid()? },
            18 => {
                let (name, mode, _device) = (f.name()?, f.u32()?, f.u64()?);
                let shape = Shape::Node(FileType::from_raw_mode(mode), permissions(mode));
                Self::Make { fid, name, shape, gid: f.gid()? }
            }
            20 => Self::Rename { fid, to: f.u32()?, new_name: f.name()? },
            22 => Self::ReadLink { fid },
            24 => Self::GetAttr { fid },
            26 => Self::SetAttr { fid, changes: f.changes()? },
            40 => Self::ReadDir { fid, cookie: f.u64()?, count: f.u32()? },
            50 => Self::Sync { fid, data_only: f.u32()? != 0 },
            52 => {
                // A guest that would wait asks again, so the flag that says so changes nothing.
                let (strength, _flags) = (f.strength()?, f.u32()?);
                Self::Lock { fid, lock: RangeLock::new(strength, f.u64()?, f.u64()?)?, process: f.u32()? }
            }
            54 => {
                // Linux sends "unlocked" whatever its caller asked about, so any lock is reported.
                let strength =
                    if f.strength()? == Strength::Shared { Strength::Shared } else { Strength::Exclusive };
                Self::GetLock { fid, lock: RangeLock::new(strength, f.u64()?, f.u64()?)? }
            }
            70 => Self::Link { directory: fid, fid: f.u32()?, name: f.name()? },
            72 => Self::Make { fid, name: f.name()?, shape: Shape::Directory(f.mode()?), gid: f.gid()? },
            74 => Self::RenameAt { from: fid, name: f.name()?, to: f.u32()?, new_name: f.name()? },
            76 => Self::UnlinkAt { fid, name: f.name()?, is_directory: f.u32()? & 0x200 != 0 },
            104 => {
                let (_auth_fid, _user, _tree) = (f.u32()?, f.string()?, f.string()?);
                Self::Attach { fid, uid: f.uid()? }
            }
            110 => Self::Walk { fid, new_fid: f.u32()?, names: f.names()? },
            116 => Self::Read { fid, offset: f.u64()?, count: f.u32()? },
            118 => {
                let (offset, count) = (f.u64()?, f.u32()?);
                Self::Write { fid, offset, data: f.bytes(count as usize)? }
            }
            120 => Self::Clunk { fid },
            122 => Self::Remove { fid },
            _ => return Err(Errno::OPNOTSUPP),
        })
    }

    /// Whether a read-only share must refuse this.
    pub fn writes(&self) -> bool {
        match self {
            Self::Open { how, .. } => how.truncate || how.flags.intersects(OFlags::WRONLY | OFlags::RDWR),
            Self::Attach { .. }
            | Self::Walk { .. }
            | Self::Clunk { .. }
            | Self::Read { .. }
            | Self::Sync { .. }
            | Self::ReadDir { .. }
            | Self::ReadLink { .. }
            | Self::GetAttr { .. }
            | Self::StatFs { .. }
            | Self::Lock { .. }
            | Self::GetLock { .. } => false,
            _ => true,
        }
    }
}

/// The message size and the dialect that a [`VERSION`] message offers.
pub fn parse_version(body: &[u8]) -> Result<(u32, &[u8])> {
    let mut f = Fields(body);
    Ok((f.u32()?, f.string()?))
}

fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & 0o7777)
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn u16(&mut self) -> Result<u16> {
        self.0.try_get_u16_le().map_err(|_| Errno::PROTO)
    }

    fn u32(&mut self) -> Result<u32> {
        self.0.try_get_u32_le().map_err(|_| Errno::PROTO)
    }

    fn u64(&mut self) -> Result<u64> {
        self.0.try_get_u64_le().map_err(|_| Errno::PROTO)
    }

    fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or(Errno::PROTO)
    }

    fn string(&mut self) -> Result<&'a [u8]> {
        let length = self.u16()?;
        self.bytes(length.into())
    }

    fn name(&mut self) -> Result<Name<'a>> {
        Name::new(self.string()?)
    }

    fn names(&mut self) -> Result<Vec<Name<'a>>> {
        match self.u16()? {
            count @ ..=MAX_WALK => (0..count).map(|_| self.name()).collect(),
            _ => Err(Errno::INVAL),
        }
    }

    fn mode(&mut self) -> Result<Mode> {
        self.u32().map(permissions)
    }

    /// All ones stands for nobody in particular.
    fn id(&mut self) -> Result<Option<u32>> {
        Ok(Some(self.u32()?).filter(|&id| id != u32::MAX))
    }

    fn uid(&mut self) -> Result<Option<Uid>> {
        Ok(self.id()?.map(Uid::from_raw))
    }

    fn gid(&mut self) -> Result<Option<Gid>> {
        Ok(self.id()?.map(Gid::from_raw))
    }

    fn strength(&mut self) -> Result<Strength> {
        match self.bytes(1)? {
            [0] => Ok(Strength::Shared),
            [1] => Ok(Strength::Exclusive),
            [2] => Ok(Strength::Unlocked),
            _ => Err(Errno::INVAL),
        }
    }

    fn opening(&mut self) -> Result<Opening> {
        const PASSED_ON: [(u32, OFlags); 3] =
            [(0o2000, OFlags::APPEND), (0o1_0000, OFlags::DSYNC), (0o400_0000, OFlags::SYNC)];
        let bits = self.u32()?;
        let access = match bits & 3 {
            0 => OFlags::RDONLY,
            1 => OFlags::WRONLY,
            2 => OFlags::RDWR,
            _ => return Err(Errno::INVAL),
        };
        let flags =
            PASSED_ON.iter().filter(|(bit, _)| bits & bit != 0).fold(access, |all, (_, flag)| all | *flag);
        Ok(Opening { flags, exclusive: bits & 0o200 != 0, truncate: bits & 0o1000 != 0 })
    }

    fn time(&mut self, given: bool) -> Result<Timespec> {
        match (self.u64()?, self.u64()?) {
            _ if !given => Ok(Timespec { tv_sec: 0, tv_nsec: UTIME_NOW }),
            (seconds, nanos @ ..1_000_000_000) => Ok(Timespec { tv_sec: seconds as _, tv_nsec: nanos as _ }),
            _ => Err(Errno::INVAL),
        }
    }

    /// The bits are the `P9_ATTR_*` of `fs/9p/vfs_inode_dotl.c`.
    fn changes(&mut self) -> Result<Changes> {
        let valid = self.u32()?;
        let has = |bit: u32| valid & 1 << bit != 0;
        Ok(Changes {
            mode: has(0).then_some(self.mode()?),
            uid: self.uid()?.filter(|_| has(1)),
            gid: self.gid()?.filter(|_| has(2)),
            size: has(3).then_some(self.u64()?),
            accessed: has(4).then_some(self.time(has(7))?),
            modified: has(5).then_some(self.time(has(8))?),
        })
    }
}

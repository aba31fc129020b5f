//! The device-mapper ioctls that the agent needs (`linux/dm-ioctl.h`).
//!
//! The buffers hold keys, so they are wiped here, and the kernel is asked to wipe its copy.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
};

use rustix::fs::{CWD, FileType, Mode, mknodat};
use tcx_layer::Table;
use zeroize::Zeroizing;

/// `struct dm_ioctl`, and the offsets of its fields.
const HEADER: usize = 312;
const DATA_SIZE: usize = 12;
const DATA_START: usize = 16;
const TARGET_COUNT: usize = 20;
const FLAGS: usize = 28;
const DEVICE: usize = 40;
const NAME: std::ops::Range<usize> = 48..176;

/// `struct dm_target_spec`, and the offsets of its fields.
const TARGET: usize = 40;
const LENGTH: usize = 8;
const TYPE: usize = 24;

const INTERFACE_MAJOR: u32 = 4;
const READ_ONLY: u32 = 1 << 0;
const SUSPEND: u32 = 1 << 1;
const SECURE_DATA: u32 = 1 << 15;

#[derive(Clone, Copy)]
enum Command<'a> {
    Create,
    Remove,
    Suspend,
    Resume,
    Load(&'a Table),
}

/// Creates the devices in order, each with its node. On failure none is left.
pub fn create(tables: &[Table]) -> io::Result<()> {
    let control = control()?;
    let result = tables.iter().try_for_each(|table| {
        let device = call(&control, Command::Create, &table.name)?;
        call(&control, Command::Load(table), &table.name)?;
        call(&control, Command::Resume, &table.name)?;
        Ok(mknodat(CWD, table.path(), FileType::BlockDevice, Mode::RUSR | Mode::WUSR, device)?)
    });
    if result.is_err() {
        let _ = remove(&names(tables));
    }
    result
}

/// All that [`remove`] needs, so that no table's key has to be kept.
pub fn names(tables: &[Table]) -> Vec<String> {
    tables.iter().map(|table| table.name.clone()).collect()
}

/// Removes those of the devices that exist and are not in use. It fails unless that is all of them.
pub fn remove(names: &[String]) -> io::Result<()> {
    let (control, mut outcome) = (control()?, Ok(()));
    for name in names.iter().rev() {
        outcome = outcome
            .and(call(&control, Command::Remove, name).and_then(|_| fs::remove_file(Table::path_of(name))));
    }
    outcome
}

/// Has dm-integrity write its journal's blocks to their places, which it does when it is suspended.
pub fn drain(table: &Table) -> io::Result<()> {
    let control = control()?;
    call(&control, Command::Suspend, &table.name)?;
    call(&control, Command::Resume, &table.name).map(drop)
}

fn control() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/mapper/control")
}

/// Gives the device's number.
fn call(control: &File, command: Command<'_>, name: &str) -> io::Result<u64> {
    let mut buffer = encode(command, name)?;
    let number = match command {
        Command::Create => 3,
        Command::Remove => 4,
        Command::Suspend | Command::Resume => 6,
        Command::Load(_) => 9,
    };
    // _IOWR(0xfd, number, struct dm_ioctl)
    let request = 3 << 30 | (HEADER as libc::c_ulong) << 16 | 0xfd << 8 | number;
    // SAFETY: the kernel reads and writes at most `data_size` bytes, which is the buffer's length.
    if unsafe { libc::ioctl(control.as_raw_fd(), request, buffer.as_mut_ptr()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(buffer[DEVICE..].first_chunk().copied().map_or(0, u64::from_ne_bytes))
}

fn encode(command: Command<'_>, name: &str) -> io::Result<Zeroizing<Vec<u8>>> {
    let table = if let Command::Load(table) = command { Some(table) } else { None };
    let size =
        table.map_or(HEADER, |table| (HEADER + TARGET + table.parameters.len() + 1).next_multiple_of(8));
    let fits = name.len() < NAME.len() && table.is_none_or(|table| table.target.len() < TARGET - TYPE);
    let (Ok(data_size), true) = (u32::try_from(size), fits) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let mut buffer = Zeroizing::new(vec![0; size]);
    let mut put = |offset: usize, bytes: &[u8]| buffer[offset..][..bytes.len()].copy_from_slice(bytes);
    put(0, &INTERFACE_MAJOR.to_ne_bytes());
    put(DATA_SIZE, &data_size.to_ne_bytes());
    put(DATA_START, &(HEADER as u32).to_ne_bytes());
    let mode = match command {
        Command::Suspend => SUSPEND,
        Command::Load(table) if table.read_only => READ_ONLY,
        _ => 0,
    };
    put(FLAGS, &(SECURE_DATA | mode).to_ne_bytes());
    put(NAME.start, name.as_bytes());
    if let Some(table) = table {
        put(TARGET_COUNT, &1u32.to_ne_bytes());
        put(HEADER + LENGTH, &table.sectors.to_ne_bytes());
        put(HEADER + TYPE, table.target.as_bytes());
        put(HEADER + TARGET, table.parameters.as_bytes());
    }
    Ok(buffer)
}

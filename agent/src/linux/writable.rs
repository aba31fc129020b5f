//! The sandbox's writable disk, under a key that never leaves the kernel once it is set.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
};

use rustix::mount::MountFlags;
use tcx_layer::{BLOCK, WRITABLE_SIZES_MIB, writable_tables};
use tcx_pki::{Result, Secret, require};

use super::{Doing, dm};

pub const DIRECTORY: &str = "/run/writable";

/// The tags live here, out of the host's reach, so an old block does not pass for the current one.
const TAGS: &str = "/dev/ram0";

pub fn mount(disk: &str, size_mib: u32) -> Result<()> {
    require!(
        WRITABLE_SIZES_MIB.contains(&size_mib),
        Unsupported,
        "a writable disk has one of {WRITABLE_SIZES_MIB:?} MiB, not {size_mib}"
    );
    let tables = writable_tables("writable", disk, TAGS, u64::from(size_mib) << 20, &Secret::random());
    dm::create(&tables).doing("set up its writable disk")?;
    let device = tables.last().map(tcx_layer::Table::path).unwrap_or_default();
    format(&device, size_mib).doing("format its writable disk")?;
    fs::create_dir(DIRECTORY).doing("make the writable disk's directory")?;
    // After an error, a file system whose metadata the host has broken takes no more writes.
    rustix::mount::mount(device, DIRECTORY, "ext4", MountFlags::NOATIME, c"noinit_itable,errors=remount-ro")
        .doing("mount its writable disk")
}

/// Writes the few blocks of an empty ext4 that are not zeros. They come from the verified root.
fn format(device: &str, size_mib: u32) -> io::Result<()> {
    let blank = fs::read(format!("/usr/share/tcx/blank/{size_mib}"))?;
    let device = File::options().write(true).open(device)?;
    for record in blank.chunks(8 + BLOCK as usize) {
        let (number, block) = record.split_first_chunk().ok_or(io::ErrorKind::InvalidData)?;
        device.write_all_at(block, u64::from_le_bytes(*number) * BLOCK)?;
    }
    device.sync_all()
}

//! Prints a TDX firmware's MRTD, as the `igvm` crate computes it.
//!
//! That crate takes a list of pages, so this lists the firmware's. It finds the section table by
//! the GUID in front of it, and not through the footer as QEMU does.

use std::{env, error::Error, fs};

use igvm::{IgvmDirectiveHeader, measurement::generate_tdx_measurement};
use igvm_defs::{IgvmPageDataFlags, IgvmPageDataType};

const METADATA: &[u8] = b"\xf3\xf9\xea\xe9\x8e\x16\xd5\x44\xa8\xeb\x7f\x4d\x87\x38\xf6\xaeTDVF";
const PAGE: usize = 4096;
const PLATFORM: u32 = 1;

fn number(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
}

fn main() -> Result<(), Box<dyn Error>> {
    let firmware = fs::read(env::args_os().nth(1).ok_or("usage: mrtd FIRMWARE")?)?;
    let guid = firmware.windows(METADATA.len()).rposition(|window| window == METADATA);
    let table = &firmware[guid.ok_or("the firmware has no TDX metadata")? + METADATA.len()..];

    let mut pages = Vec::new();
    for section in table[12..].chunks(32).take(number(&table[8..12])) {
        let content = &firmware[number(&section[..4])..];
        let measured = match number(&section[28..]) {
            0 => false,
            1 => true,
            other => return Err(format!("a section has the attributes {other:#x}").into()),
        };
        for offset in (0..number(&section[16..24])).step_by(PAGE) {
            pages.push(IgvmDirectiveHeader::PageData {
                gpa: u64::try_from(number(&section[8..16]) + offset)?,
                compatibility_mask: PLATFORM,
                flags: IgvmPageDataFlags::new().with_unmeasured(!measured),
                data_type: IgvmPageDataType::NORMAL,
                data: if measured { content[offset..][..PAGE].to_vec() } else { Vec::new() },
            });
        }
    }

    let mrtd = generate_tdx_measurement(&pages, PLATFORM)?;
    println!("{}", mrtd.map(|byte| format!("{byte:02x}")).concat());
    Ok(())
}

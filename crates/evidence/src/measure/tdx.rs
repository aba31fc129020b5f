//! TDX's MRTD: the addresses of the guest's first pages, and the contents of some.

use ring::digest::{Context, SHA384};
use tcx_pki::{Result, refusal};

use super::{
    Measurement, PAGE,
    footer::{self, damaged, u32_at},
};

const METADATA: u128 = 0xe47a6535_984a_4798_865e_4685a7bf8ec2;

/// A section's attributes: its contents are measured; it is added only after the launch.
const EXTEND: u32 = 1;
const ADDED_LATER: u32 = 2;

const CHUNK: usize = 256;
const MAX_SECTION: u64 = 64 << 20;

/// As KVM builds a guest: each page is added and then measured, before the next.
pub fn mrtd(firmware: &[u8]) -> Result<Measurement> {
    let metadata = footer::entry(firmware, METADATA)?
        .ok_or_else(|| refusal!(Firmware, "the firmware was not built for TDX"))?;
    let mut hash = Context::new(&SHA384);
    for record in footer::records::<32>(firmware, metadata, b"TDVF")? {
        let u64_at = |offset| {
            Ok::<_, tcx_pki::Refusal>(
                u64::from(u32_at(record, offset)?) | u64::from(u32_at(record, offset + 4)?) << 32,
            )
        };
        let (address, size, attributes) = (u64_at(8)?, u64_at(16)?, u32_at(record, 28)?);
        if attributes & ADDED_LATER != 0 {
            continue;
        }
        let end = address
            .checked_add(size)
            .filter(|_| size <= MAX_SECTION && (address | size).is_multiple_of(PAGE as u64))
            .ok_or_else(damaged)?;
        let contents = match attributes & EXTEND {
            0 => &[],
            _ => firmware
                .get(u32_at(record, 0)? as usize..)
                .and_then(|rest| rest.get(..size as usize))
                .ok_or_else(damaged)?,
        };
        let mut chunks = contents.chunks(CHUNK);
        for page in (address..end).step_by(PAGE) {
            hash.update(&operation(b"MEM.PAGE.ADD", page));
            for (at, chunk) in (page..page + PAGE as u64).step_by(CHUNK).zip(&mut chunks) {
                hash.update(&operation(b"MR.EXTEND", at));
                hash.update(chunk);
            }
        }
    }
    Ok(Measurement::from_digest(hash.finish()))
}

fn operation(name: &[u8], address: u64) -> [u8; 128] {
    let mut buffer = [0; 128];
    buffer[..name.len()].copy_from_slice(name);
    buffer[16..24].copy_from_slice(&address.to_le_bytes());
    buffer
}

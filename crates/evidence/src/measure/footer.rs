//! The table at the end of OVMF, by which a hypervisor finds the firmware's metadata.

use tcx_pki::{Refusal, Result, refusal, require};

use super::PAGE;

const TABLE: u128 = 0x96b582de_1fb2_45f7_baea_a366c55a082d;
/// The reset vector follows the table.
const RESET_VECTOR: usize = 32;
const MAX_FIRMWARE: usize = 64 << 20;
const MAX_SECTIONS: u32 = 64;

/// A GUID as UEFI stores it: its first three fields are little-endian.
pub fn guid(value: u128) -> [u8; 16] {
    let mut bytes = value.to_be_bytes();
    for field in [0..4, 4..6, 6..8] {
        bytes[field].reverse();
    }
    bytes
}

/// The first u32 of the entry with this GUID.
pub fn entry(firmware: &[u8], id: u128) -> Result<Option<u32>> {
    require!(
        (1..=MAX_FIRMWARE).contains(&firmware.len()) && firmware.len().is_multiple_of(PAGE),
        Firmware,
        "the file has {} bytes, which is not a firmware's size; name an OVMF image",
        firmware.len()
    );
    let table =
        last_entry(&firmware[..firmware.len() - RESET_VECTOR]).filter(|(_, _, found)| *found == guid(TABLE));
    let (_, mut rest, _) = table
        .ok_or_else(|| refusal!(Firmware, "the file does not end with OVMF's table; name an OVMF image"))?;
    while !rest.is_empty() {
        let (before, data, found) = last_entry(rest).ok_or_else(damaged)?;
        if found == guid(id) {
            return u32_at(data, 0).map(Some);
        }
        rest = before;
    }
    Ok(None)
}

/// The records of a metadata block that lies `from_end` bytes before the firmware's end. SEV's and
/// TDX's both begin with a signature, a length, the version 1 and a count.
pub fn records<'a, const N: usize>(
    firmware: &'a [u8],
    from_end: u32,
    signature: &[u8; 4],
) -> Result<&'a [[u8; N]]> {
    let block = &firmware[firmware.len().checked_sub(from_end as usize).ok_or_else(damaged)?..];
    let count = u32_at(block, 12)?;
    if !block.starts_with(signature) || u32_at(block, 8)? != 1 || count > MAX_SECTIONS {
        return Err(damaged());
    }
    block[16..].as_chunks().0.get(..count as usize).ok_or_else(damaged)
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Result<u32> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().map(u32::from_le_bytes).ok_or_else(damaged)
}

pub fn damaged() -> Refusal {
    refusal!(Firmware, "the firmware's metadata is damaged; build or install it again")
}

/// An entry is data, its whole length as a u16, and a GUID. Gives what is before it, the data and the GUID.
fn last_entry(bytes: &[u8]) -> Option<(&[u8], &[u8], [u8; 16])> {
    let (rest, id) = bytes.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk()?;
    let data_length = usize::from(u16::from_le_bytes(*length)).checked_sub(18)?;
    let (before, data) = rest.split_at(rest.len().checked_sub(data_length)?);
    Some((before, data, *id))
}

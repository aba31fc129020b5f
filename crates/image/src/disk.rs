//! Turning a file system into a layer's disk, in place, on all cores and in constant memory.

use std::{fs::File, ops::Range, os::unix::fs::FileExt};

use anyhow::{Context, Result};
use rayon::prelude::*;
use tcx_layer::{
    BLOCK, Geometry, Kind, Layer, OwnerSecret,
    block::{self, Cipher, TAG_BYTES},
};
use tcx_pki::{Digest, Secret};

use crate::progress::Meter;

/// The blocks that one core takes at a time, 1 MiB. The digest behind a layer's key depends on it.
const CHUNK: u64 = 256;

/// Appends a hash tree to the file system in `file`.
pub fn publish(file: &File, meter: &Meter) -> Result<Layer> {
    hash_tree(file, extend(file, Kind::Public)?, meter)
}

/// Encrypts the file system in `file`, and appends its tags and their hash tree.
pub fn seal(file: &File, secret: &OwnerSecret, meter: &Meter) -> Result<(Layer, Secret<96>)> {
    let geometry = extend(file, Kind::Sealed)?;
    let digests = each_chunk(file, geometry.data(), |_, chunk| Ok(Digest::of(chunk).0))?;
    let key = secret.layer_key(Digest::of(digests.as_flattened()));

    let (cipher, meter) = (Cipher::new(&key), meter.over(geometry.data().end * BLOCK));
    each_chunk(file, geometry.data(), |first, chunk| {
        let tags = cipher.seal(first, chunk);
        meter.advance(chunk.len() as u64);
        write(file, first * BLOCK, chunk)?;
        write(file, geometry.tag_offset(first), &tags)
    })?;
    write(file, geometry.verified().start * BLOCK, &block::superblock(geometry))?;
    Ok((hash_tree(file, geometry, &Meter::silent())?, key))
}

fn extend(file: &File, kind: Kind) -> Result<Geometry> {
    let geometry = Geometry::new(kind, file.metadata()?.len().div_ceil(BLOCK))?;
    file.set_len(geometry.disk_blocks() * BLOCK)?;
    Ok(geometry)
}

fn hash_tree(file: &File, geometry: Geometry, meter: &Meter) -> Result<Layer> {
    let meter = meter.over(geometry.disk_blocks() * BLOCK);
    for level in geometry.levels() {
        each_chunk(file, level.source.clone(), |first, chunk| {
            meter.advance(chunk.len() as u64);
            write(
                file,
                level.target.start * BLOCK + (first - level.source.start) * TAG_BYTES,
                &block::digests(chunk),
            )
        })?;
    }
    let mut top = [0; BLOCK as usize];
    file.read_exact_at(&mut top, geometry.root_block() * BLOCK)?;
    Ok(Layer::new(geometry, Digest::of(&top)))
}

/// Calls `work` with the first block's number and the bytes of each chunk of `blocks`.
fn each_chunk<T: Send>(
    file: &File,
    blocks: Range<u64>,
    work: impl Fn(u64, &mut [u8]) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let starts: Vec<u64> = blocks.clone().step_by(CHUNK as usize).collect();
    let run = |buffer: &mut Vec<u8>, first: u64| {
        buffer.resize((CHUNK.min(blocks.end - first) * BLOCK) as usize, 0);
        file.read_exact_at(buffer, first * BLOCK)?;
        work(first, buffer)
    };
    starts.into_par_iter().map_init(Vec::new, run).collect()
}

fn write(file: &File, offset: u64, bytes: &[u8]) -> Result<()> {
    file.write_all_at(bytes, offset).context("cannot write the layer; check that there is room on the disk")
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;
    use crate::region::{Region, scratch};

    #[test]
    fn chunks_in_a_file_give_the_same_disk_as_one_pass_in_memory() {
        let secret = OwnerSecret { epoch: 1, secret: Secret::random() };
        for (blocks, sealed) in
            [1, 2, CHUNK, 2 * CHUNK + 1].into_iter().flat_map(|blocks| [(blocks, true), (blocks, false)])
        {
            let plain: Vec<u8> = (0..blocks * BLOCK).map(|at| (at % 251) as u8).collect();
            let file = scratch().unwrap();
            file.write_all_at(&plain, 0).unwrap();
            let (layer, key) = match sealed {
                true => {
                    seal(&file, &secret, &Meter::silent()).map(|(layer, key)| (layer, Some(key))).unwrap()
                }
                false => (publish(&file, &Meter::silent()).unwrap(), None),
            };
            let mut disk = Vec::new();
            Region::whole(file).unwrap().read_to_end(&mut disk).unwrap();
            assert!(
                (layer, disk) == block::build(&plain, key.as_ref()).unwrap(),
                "{blocks} blocks, sealed: {sealed}"
            );
        }
    }

    #[test]
    fn a_change_in_any_chunk_changes_the_key() {
        let secret = OwnerSecret { epoch: 1, secret: Secret::random() };
        let keys = [0, CHUNK * BLOCK, 2 * CHUNK * BLOCK].map(|at| {
            let file = scratch().unwrap();
            file.set_len((2 * CHUNK + 1) * BLOCK).unwrap();
            file.write_all_at(b"x", at).unwrap();
            seal(&file, &secret, &Meter::silent()).unwrap().1.expose().to_vec()
        });
        assert!(keys[0] != keys[1] && keys[1] != keys[2] && keys[0] != keys[2]);
    }
}

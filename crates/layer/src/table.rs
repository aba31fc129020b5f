//! The device-mapper tables that open a layer.

use std::fmt;

use tcx_pki::{Result, Secret, refusal};
use zeroize::Zeroizing;

use crate::{
    BLOCK, Layer,
    geometry::{SECTORS_PER_BLOCK, TAG},
};

/// A device with one target, which begins at sector 0.
pub struct Table {
    pub name: String,
    pub sectors: u64,
    pub target: &'static str,
    /// May hold a key.
    pub parameters: Zeroizing<String>,
    pub read_only: bool,
}

impl Layer {
    /// The devices to create over `disk`, in order. The last is called `name`, and is the one
    /// to mount. A table refers to an earlier one by its [`Table::path`].
    pub fn tables(&self, name: &str, disk: &str, key: Option<&Secret<96>>) -> Result<Vec<Table>> {
        let geometry = self.geometry();
        let sectors = geometry.data().end * SECTORS_PER_BLOCK;
        let verified = geometry.verified().end - geometry.verified().start;
        let verity = |name: String, device: &str| {
            let parameters =
                format!("1 {device} {device} {BLOCK} {BLOCK} {verified} {verified} sha256 {} -", self.root());
            Table::read_only(name, verified * SECTORS_PER_BLOCK, "verity", parameters)
        };
        match (self.is_sealed(), key) {
            (false, None) => Ok(vec![verity(name.into(), disk)]),
            (true, Some(key)) => {
                let rest = geometry.disk_blocks() * SECTORS_PER_BLOCK - sectors;
                let meta =
                    Table::read_only(format!("{name}-meta"), rest, "linear", format!("{disk} {sectors}"));
                let tags = verity(format!("{name}-tags"), &meta.path());
                let parameters = format!("{disk} 0 {TAG} R 2 meta_device:{} block_size:{BLOCK}", tags.path());
                let integrity =
                    Table::read_only(format!("{name}-integrity"), sectors, "integrity", parameters);
                let parameters = crypt_parameters(
                    "capi:authenc(hmac(sha256),xts(aes))-plain64",
                    key.expose(),
                    &integrity,
                    TAG,
                );
                Ok(vec![meta, tags, integrity, Table::read_only(name.into(), sectors, "crypt", parameters)])
            }
            (true, None) => {
                Err(refusal!(BadLayer, "layer {} is sealed, and has no key", self.digest.short()))
            }
            (false, Some(_)) => {
                Err(refusal!(BadLayer, "layer {} is public, and has a key", self.digest.short()))
            }
        }
    }
}

impl Table {
    /// Where later tables expect this device's node.
    pub fn path(&self) -> String {
        Self::path_of(&self.name)
    }

    /// The same, of the device that has this name.
    pub fn path_of(name: &str) -> String {
        format!("/dev/mapper/{name}")
    }

    pub(crate) fn read_only(name: String, sectors: u64, target: &'static str, parameters: String) -> Self {
        Self { name, sectors, target, parameters: Zeroizing::new(parameters), read_only: true }
    }

    pub(crate) fn writable(name: String, sectors: u64, target: &'static str, parameters: String) -> Self {
        Self { read_only: false, ..Self::read_only(name, sectors, target, parameters) }
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table")
            .field("name", &self.name)
            .field("sectors", &self.sectors)
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}

/// dm-crypt's parameters, built in one allocation so that no copy of the key is left unwiped.
pub(crate) fn crypt_parameters(cipher: &str, key: &[u8], integrity: &Table, tag_bytes: u64) -> String {
    let key = Zeroizing::new(key.iter().flat_map(|byte| [byte >> 4, byte & 15]).fold(
        String::with_capacity(2 * key.len()),
        |mut text, digit| {
            text.push(b"0123456789abcdef"[usize::from(digit)].into());
            text
        },
    ));
    [
        cipher,
        " ",
        &key,
        &format!(" 0 {} 0 2 integrity:{tag_bytes}:aead sector_size:{BLOCK}", integrity.path()),
    ]
    .concat()
}

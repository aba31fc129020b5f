//! AMD's products, their roots, and their firmware levels.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sev::certs::snp::builtin::{genoa, milan, turin};
use tcx_pki::{Digest, Refusal, Result, refusal, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Product {
    Milan,
    Genoa,
    Turin,
}

impl Product {
    pub const ALL: [Self; 3] = [Self::Milan, Self::Genoa, Self::Turin];

    /// By CPUID's family and model.
    pub fn of(family: u32, model: u32) -> Option<Self> {
        match (family, model) {
            (0x19, 0x00..=0x0f) => Some(Self::Milan),
            (0x19, 0x10..=0x1f | 0xa0..=0xaf) => Some(Self::Genoa),
            (0x1a, 0x00..=0x11) => Some(Self::Turin),
            _ => None,
        }
    }

    /// The product whose ARK has a SubjectPublicKeyInfo with this digest. These are the pins.
    pub(super) fn with_root(key: Digest) -> Option<Self> {
        match key.to_string().as_str() {
            "9f056bee44377e29308cb5ffa895bdfb62d18881fa6bed8d6f075b0204089cb9" => Some(Self::Milan),
            "429a69c9422aa258ee4d8db5fcda9c6470ef15f8cd5a9cebd6cbc7d90b863831" => Some(Self::Genoa),
            "4f125410563a2ab9a50356f9243f6fe0b6f73de98603f53f90339c70e9d7ad08" => Some(Self::Turin),
            _ => None,
        }
    }

    /// The ASK and the ARK in PEM, for evidence that comes without them.
    pub(super) fn known_authorities(self) -> [&'static [u8]; 2] {
        match self {
            Self::Milan => [milan::ASK, milan::ARK],
            Self::Genoa => [genoa::ASK, genoa::ARK],
            Self::Turin => [turin::ASK, turin::ARK],
        }
    }

    /// How many bytes of the chip's id AMD's certificates and key service use.
    pub fn hardware_id_length(self) -> usize {
        if self == Self::Turin { 8 } else { 64 }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Product {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|product| product.to_string().eq_ignore_ascii_case(text));
        found.ok_or_else(|| refusal!(Malformed, "{text:?} is not a product; write Milan, Genoa or Turin"))
    }
}

/// The security patch level of each part of the firmware. Only Turin has an FMC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tcb {
    pub fmc: u8,
    pub bootloader: u8,
    pub tee: u8,
    pub snp: u8,
    pub microcode: u8,
}

impl Tcb {
    pub(super) fn decode(product: Product, bytes: [u8; 8]) -> Self {
        match (product, bytes) {
            (Product::Turin, [fmc, bootloader, tee, snp, .., microcode]) => {
                Self { fmc, bootloader, tee, snp, microcode }
            }
            (_, [bootloader, tee, .., snp, microcode]) => Self { fmc: 0, bootloader, tee, snp, microcode },
        }
    }

    /// Whether every part is at least the floor's.
    pub fn meets(self, floor: Self) -> bool {
        self.lowest(floor) == floor
    }

    pub(super) fn lowest(self, other: Self) -> Self {
        Self {
            fmc: self.fmc.min(other.fmc),
            bootloader: self.bootloader.min(other.bootloader),
            tee: self.tee.min(other.tee),
            snp: self.snp.min(other.snp),
            microcode: self.microcode.min(other.microcode),
        }
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fmc, bootloader, tee, snp, microcode } = self;
        if *fmc != 0 {
            write!(f, "fmc={fmc},")?;
        }
        write!(f, "bootloader={bootloader},tee={tee},snp={snp},microcode={microcode}")
    }
}

/// A part that is left out is zero.
impl FromStr for Tcb {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        Self::default().with(text)
    }
}

impl Tcb {
    /// With the parts that `text` names changed.
    fn with(self, text: &str) -> Result<Self> {
        let (mut tcb, mut seen) = (self, Vec::new());
        for part in text.split(',') {
            let bad = || {
                refusal!(
                    Malformed,
                    "{part:?} is not a firmware level; give each of fmc, bootloader, tee, snp and microcode at most once, as in snp=24"
                )
            };
            let (name, level) =
                part.trim().split_once('=').filter(|(name, _)| !seen.contains(name)).ok_or_else(bad)?;
            seen.push(name);
            *match name {
                "fmc" => &mut tcb.fmc,
                "bootloader" => &mut tcb.bootloader,
                "tee" => &mut tcb.tee,
                "snp" => &mut tcb.snp,
                "microcode" => &mut tcb.microcode,
                _ => return Err(bad()),
            } = level.parse().map_err(|_| bad())?;
        }
        Ok(tcb)
    }
}

/// `PRODUCT:PART=LEVEL,…`, as it is typed.
#[derive(Clone, Debug)]
pub struct Floor {
    product: Product,
    levels: String,
}

impl Floor {
    /// The parts that it does not name stay as they are.
    pub fn set_in(&self, floors: &mut BTreeMap<Product, Tcb>) {
        let floor = floors.entry(self.product).or_default();
        *floor = floor.with(&self.levels).expect("the levels were read when the floor was");
    }
}

impl FromStr for Floor {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let (product, levels) = text.split_once(':').ok_or_else(|| {
            refusal!(Malformed, "{text:?} is not a floor; write one such as Milan:snp=24,microcode=213")
        })?;
        let product = product.parse()?;
        require!(
            levels.parse::<Tcb>()?.fmc == 0 || product == Product::Turin,
            Malformed,
            "a {product} has no fmc; leave it out"
        );
        Ok(Self { product, levels: levels.into() })
    }
}

//! What the hardware will measure, computed from the firmware's bytes.

mod footer;
mod snp;
mod tdx;

use std::fmt;

use ring::digest::{SHA384, digest};
use serde::{Deserialize, Serialize};
pub use snp::{CpuModel, DirectBoot, GUEST_FEATURES, Section, SnpFirmware};
pub use tdx::mrtd;

/// The most vCPUs that a container VM can have.
pub const MAX_VCPUS: u32 = 64;

const PAGE: usize = 4096;

/// An SEV-SNP launch digest, or TDX's MRTD.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Measurement(#[serde(with = "hex")] pub [u8; 48]);

impl Measurement {
    fn of(bytes: &[u8]) -> Self {
        Self::from_digest(digest(&SHA384, bytes))
    }

    fn from_digest(digest: ring::digest::Digest) -> Self {
        let mut bytes = [0; 48];
        bytes.copy_from_slice(digest.as_ref());
        Self(bytes)
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

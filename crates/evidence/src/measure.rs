//! Launch digests. `sev` reads the firmware itself, which is this crate's only I/O.

use std::{fmt, ops::RangeInclusive, path::Path};

use serde::{Deserialize, Serialize};
use sev::measurement::{
    snp::{SnpMeasurementArgs, calc_snp_ovmf_hash, snp_calc_launch_digest},
    vcpu_types::CpuType,
    vmsa::GuestFeatures,
};
use tcx_pki::{Result, encoding::fixed, refusal, require};

/// The most vCPUs that a container VM can have.
pub const MAX_VCPUS: u32 = 64;

/// SNPActive, and no other SEV feature.
const GUEST_FEATURES: u64 = 1;

/// An SEV-SNP launch digest.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Measurement(#[serde(with = "hex")] pub [u8; 48]);

/// The digest of `firmware` as QEMU launches it on `vcpus` EPYC-v4 processors.
pub fn launch_digest(firmware: &Path, vcpus: u32) -> Result<Measurement> {
    launch_digests(firmware, vcpus..=vcpus)?.pop().ok_or_else(|| refusal!(Internal, "no digest was computed"))
}

/// [`launch_digest`] for each count, hashing the firmware once.
pub fn launch_digests(firmware: &Path, vcpus: RangeInclusive<u32>) -> Result<Vec<Measurement>> {
    let failed = |e| {
        refusal!(Firmware, "cannot measure {}: {e}; it must be an SEV-SNP build of OVMF", firmware.display())
    };
    let length =
        firmware.metadata().map_err(|e| refusal!(Firmware, "cannot read {}: {e}", firmware.display()))?.len();
    require!(
        length > 0 && length % 4096 == 0,
        Firmware,
        "cannot measure {}: its size is not a whole number of pages",
        firmware.display()
    );
    let pages = calc_snp_ovmf_hash(firmware.into()).map_err(failed)?.get_hex_ld();
    vcpus
        .map(|vcpus| {
            require!(
                (1..=MAX_VCPUS).contains(&vcpus),
                Unsupported,
                "a VM has from 1 to {MAX_VCPUS} vCPUs, not {vcpus}"
            );
            let digest = snp_calc_launch_digest(SnpMeasurementArgs {
                vcpus,
                vcpu_type: CpuType::EpycV4,
                ovmf_file: firmware.into(),
                guest_features: GuestFeatures(GUEST_FEATURES),
                kernel_file: None,
                initrd_file: None,
                append: None,
                ovmf_hash_str: Some(&pages),
                vmm_type: None,
            });
            fixed(&hex::decode(digest.map_err(failed)?.get_hex_ld()).unwrap_or_default(), "a launch digest")
                .map(Measurement)
        })
        .collect()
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

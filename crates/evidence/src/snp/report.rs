//! The fields of the SNP firmware ABI's ATTESTATION_REPORT structure.

use std::ops::Range;

use ring::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
use tcx_pki::{Result, refusal, require};

use super::{Product, Tcb};
use crate::{Claims, Measurement};

pub const REPORT_LENGTH: usize = 0x4a0;

pub const VERSION: Range<usize> = 0x00..0x04;
pub const POLICY: Range<usize> = 0x08..0x10;
pub const VMPL: Range<usize> = 0x30..0x34;
pub const SIGNATURE_ALGORITHM: Range<usize> = 0x34..0x38;
/// Bits 2 to 4 say which key signed.
pub const KEY_INFO: Range<usize> = 0x48..0x4c;
pub const REPORT_DATA: Range<usize> = 0x50..0x90;
pub const MEASUREMENT: Range<usize> = 0x90..0xc0;
pub const HOST_DATA: Range<usize> = 0xc0..0xe0;
pub const REPORT_ID: Range<usize> = 0x140..0x160;
pub const REPORTED_TCB: Range<usize> = 0x180..0x188;
/// Family and model, from version 3.
pub const CPU: Range<usize> = 0x188..0x18a;
pub const CHIP_ID: Range<usize> = 0x1a0..0x1e0;
pub const LAUNCH_TCB: Range<usize> = 0x1f0..0x1f8;
pub const SIGNED: Range<usize> = 0..0x2a0;
/// The signature's two integers: little-endian, each in a 72-byte field.
pub const SIGNATURE_R: Range<usize> = 0x2a0..0x2d0;
pub const SIGNATURE_S: Range<usize> = 0x2e8..0x318;

pub const ECDSA_P384_SHA384: u32 = 1;
pub const POLICY_MIGRATION_AGENT: u64 = 1 << 18;
pub const POLICY_DEBUG: u64 = 1 << 19;

/// The kind of key that signs a report: one chip's own, or one that AMD gave to a provider's fleet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signer {
    Vcek,
    Vlek,
}

/// A report of a known shape. Nothing in it has been verified.
pub struct Report<'a>(&'a [u8; REPORT_LENGTH]);

impl Signer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vcek => "VCEK",
            Self::Vlek => "VLEK",
        }
    }
}

impl<'a> Report<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let report = Self(bytes.try_into().map_err(|_| {
            refusal!(BadEvidence, "the report has {} bytes, not {REPORT_LENGTH}", bytes.len())
        })?);
        let version = report.version();
        require!(
            (2..=5).contains(&version),
            UnsupportedVersion,
            "the report has version {version}, and tcx reads 2 to 5"
        );
        require!(
            report.field(SIGNATURE_ALGORITHM) == ECDSA_P384_SHA384.to_le_bytes(),
            BadEvidence,
            "the report is not signed with ECDSA P-384"
        );
        let mut padding = bytes[SIGNATURE_R.end..SIGNATURE_S.start].iter().chain(&bytes[SIGNATURE_S.end..]);
        require!(padding.all(|byte| *byte == 0), BadEvidence, "the report has stray bytes in its signature");
        report.signer().map(|_| report)
    }

    pub fn version(&self) -> u32 {
        u32::from_le_bytes(self.field(VERSION))
    }

    pub fn policy(&self) -> u64 {
        u64::from_le_bytes(self.field(POLICY))
    }

    pub fn vmpl(&self) -> u32 {
        u32::from_le_bytes(self.field(VMPL))
    }

    pub fn signer(&self) -> Result<Signer> {
        match u32::from_le_bytes(self.field(KEY_INFO)) >> 2 & 7 {
            0 => Ok(Signer::Vcek),
            1 => Ok(Signer::Vlek),
            _ => Err(refusal!(
                BadEvidence,
                "the report was signed by neither a VCEK nor a VLEK; the host must not mask the chip's key"
            )),
        }
    }

    /// Family and model. Version 2 has none.
    pub fn cpu(&self) -> Option<(u32, u32)> {
        let [family, model] = self.field(CPU);
        (self.version() >= 3).then_some((family.into(), model.into()))
    }

    /// `None` if the host masks it.
    pub fn chip_id(&self) -> Option<[u8; 64]> {
        Some(self.field(CHIP_ID)).filter(|id| *id != [0; 64])
    }

    pub fn tcb(&self, product: Product) -> Tcb {
        Tcb::decode(product, self.field(REPORTED_TCB))
    }

    pub fn launch_tcb(&self, product: Product) -> Tcb {
        Tcb::decode(product, self.field(LAUNCH_TCB))
    }

    pub fn host_data(&self) -> [u8; 32] {
        self.field(HOST_DATA)
    }

    pub(crate) fn claims(&self) -> Claims {
        Claims {
            measurement: Measurement(self.field(MEASUREMENT)),
            report_data: self.field(REPORT_DATA),
            host_data: self.host_data().into(),
            launch: Some(self.field(REPORT_ID)),
            is_spent: false,
        }
    }

    /// `key` is a P-384 point.
    pub(crate) fn is_signed_by(&self, key: &[u8]) -> bool {
        let signature: Vec<u8> = [SIGNATURE_R, SIGNATURE_S]
            .into_iter()
            .flat_map(|part| self.0[part].iter().rev().copied())
            .collect();
        UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, key).verify(&self.0[SIGNED], &signature).is_ok()
    }

    /// `range` is one of this module's, and has `N` bytes.
    fn field<const N: usize>(&self, range: Range<usize>) -> [u8; N] {
        let mut field = [0; N];
        field.copy_from_slice(&self.0[range]);
        field
    }
}

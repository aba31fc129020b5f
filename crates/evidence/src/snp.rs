//! SEV-SNP attestation reports (the SNP firmware ABI's ATTESTATION_REPORT structure).
//!
//! Fields are read from, and the signature is checked on, the bytes as they arrived: a
//! re-encoding would let changes to reserved bytes pass.

use std::ops::Range;

use ring::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
use tcx_pki::{Digest, Result, Time, encoding::fixed, refusal, require};
use x509_parser::prelude::*;

pub const REPORT_LENGTH: usize = 0x4a0;

pub const VERSION: Range<usize> = 0x00..0x04;
pub const POLICY: Range<usize> = 0x08..0x10;
pub const VMPL: Range<usize> = 0x30..0x34;
pub const SIGNATURE_ALGORITHM: Range<usize> = 0x34..0x38;
pub const REPORT_DATA: Range<usize> = 0x50..0x90;
pub const MEASUREMENT: Range<usize> = 0x90..0xc0;
pub const HOST_DATA: Range<usize> = 0xc0..0xe0;
pub const REPORT_ID: Range<usize> = 0x140..0x160;
pub const CHIP_ID: Range<usize> = 0x1a0..0x1e0;
pub const SIGNED: Range<usize> = 0..0x2a0;
/// The signature's two integers: little-endian, each in a 72-byte field.
pub const SIGNATURE_R: Range<usize> = 0x2a0..0x2d0;
pub const SIGNATURE_S: Range<usize> = 0x2e8..0x318;

pub const ECDSA_P384_SHA384: u32 = 1;
pub const POLICY_MIGRATION_AGENT: u64 = 1 << 18;
pub const POLICY_DEBUG: u64 = 1 << 19;

/// The VCEK extension that holds the chip's id.
pub const HARDWARE_ID_OID: [u64; 9] = [1, 3, 6, 1, 4, 1, 3704, 1, 4];

/// A report that the first of three certificates signed, in a chain that holds together.
/// Whether its root is one to trust is the caller's decision.
pub struct SignedReport<'a> {
    bytes: &'a [u8; REPORT_LENGTH],
    /// The digest of the root's SubjectPublicKeyInfo.
    pub root: Digest,
}

impl<'a> SignedReport<'a> {
    /// `certificates` are the VCEK, the ASK and the ARK.
    pub fn verify(report: &'a [u8], certificates: &[Vec<u8>], now: Time) -> Result<Self> {
        let bytes = report.try_into().map_err(|_| {
            refusal!(BadEvidence, "the report has {} bytes, not {REPORT_LENGTH}", report.len())
        })?;
        let [vcek, ask, ark] = certificates else {
            return Err(refusal!(
                BadEvidence,
                "the evidence has {} certificates, not the VCEK, ASK and ARK",
                certificates.len()
            ));
        };
        let (vcek, ask, ark) = (parse(vcek, "VCEK", now)?, parse(ask, "ASK", now)?, parse(ark, "ARK", now)?);
        for (name, subject, issuer) in [("VCEK", &vcek, &ask), ("ASK", &ask, &ark)] {
            require!(
                issuer.is_ca() && subject.verify_signature(Some(issuer.public_key())).is_ok(),
                BadEvidence,
                "the {name} was not signed by its issuer"
            );
        }

        let report = Self { bytes, root: Digest::of(ark.public_key().raw) };
        let version = u32::from_le_bytes(report.field(VERSION)?);
        require!(
            (2..=5).contains(&version),
            UnsupportedVersion,
            "the report has version {version}, and tcx reads 2 to 5"
        );
        require!(
            u32::from_le_bytes(report.field(SIGNATURE_ALGORITHM)?) == ECDSA_P384_SHA384,
            BadEvidence,
            "the report is not signed with ECDSA P-384"
        );
        let signature: Vec<u8> = [SIGNATURE_R, SIGNATURE_S]
            .into_iter()
            .flat_map(|part| bytes[part].iter().rev().copied())
            .collect();
        UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, &vcek.public_key().subject_public_key.data)
            .verify(&bytes[SIGNED], &signature)
            .map_err(|_| refusal!(BadEvidence, "the report's signature is wrong"))?;

        // Turin's certificates hold only the id's first 8 bytes.
        let is_hardware_id = |extension: &&X509Extension<'_>| {
            extension.oid.iter().is_some_and(|arcs| arcs.eq(HARDWARE_ID_OID))
        };
        let hardware_id =
            vcek.extensions().iter().find(is_hardware_id).map_or(&[][..], |extension| extension.value);
        require!(
            matches!(hardware_id.len(), 8 | 64) && bytes[CHIP_ID].starts_with(hardware_id),
            BadEvidence,
            "the report names another chip than the certificate that signed it"
        );
        Ok(report)
    }

    pub fn field<const N: usize>(&self, range: Range<usize>) -> Result<[u8; N]> {
        fixed(self.bytes.get(range).unwrap_or_default(), "a field of the report")
    }
}

fn parse<'a>(der: &'a [u8], name: &str, now: Time) -> Result<X509Certificate<'a>> {
    let Ok(([], certificate)) = X509Certificate::from_der(der) else {
        return Err(refusal!(BadEvidence, "the {name} is not a DER certificate"));
    };
    require!(
        certificate.validity().is_valid_at(now.calendar().into()),
        BadEvidence,
        "the {name} is not valid at {now}"
    );
    Ok(certificate)
}

//! Between messages and the checked types of the pure crates.

use std::fmt;

use tcx_evidence::{Attestation, Evidence, Format};
use tcx_pki::{BoxPublic, Digest, GuestKey, PublicKey, Refusal, Result, Secret, encoding::fixed, refusal};
use zeroize::Zeroizing;

use crate::common;

/// A field that protobuf makes optional and the protocol does not.
pub fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| refusal!(Malformed, "the message has no {name}"))
}

/// A digest in a field that may be empty.
pub fn optional_digest(bytes: &[u8]) -> Result<Option<Digest>> {
    (!bytes.is_empty()).then(|| Digest::from_slice(bytes)).transpose()
}

impl fmt::Debug for common::SecretBytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SecretBytes(..)")
    }
}

impl From<&Secret> for common::SecretBytes {
    fn from(secret: &Secret) -> Self {
        Self { secret: secret.expose().to_vec() }
    }
}

impl TryFrom<common::SecretBytes> for Secret {
    type Error = Refusal;

    fn try_from(message: common::SecretBytes) -> Result<Self> {
        Self::from_slice(&Zeroizing::new(message.secret))
    }
}

impl From<Evidence> for common::Evidence {
    fn from(evidence: Evidence) -> Self {
        let format = match evidence.format {
            Format::Snp => "snp",
            Format::Tdx => "tdx",
        };
        Self {
            format: format.into(),
            report: evidence.report,
            certificates: evidence.certificates,
            collateral: evidence.collateral,
        }
    }
}

impl TryFrom<common::Evidence> for Evidence {
    type Error = Refusal;

    fn try_from(message: common::Evidence) -> Result<Self> {
        let format = match message.format.as_str() {
            "snp" => Format::Snp,
            "tdx" => Format::Tdx,
            _ => {
                return Err(refusal!(
                    UntrustedPlatform,
                    "this release verifies only SEV-SNP and TDX evidence; upgrade tcx"
                ));
            }
        };
        Ok(Self {
            format,
            report: message.report,
            certificates: message.certificates,
            collateral: message.collateral,
        })
    }
}

impl From<Attestation> for common::Attestation {
    fn from(attestation: Attestation) -> Self {
        Self {
            signing_key: attestation.key.signing.0.into(),
            encryption_key: attestation.key.encryption.0.into(),
            pinned_grant: attestation.pinned_grant.map(|grant| grant.0.into()).unwrap_or_default(),
            evidence: Some(attestation.evidence.into()),
        }
    }
}

impl TryFrom<common::Attestation> for Attestation {
    type Error = Refusal;

    fn try_from(message: common::Attestation) -> Result<Self> {
        let key = GuestKey {
            signing: PublicKey(fixed(&message.signing_key, "the signing key")?),
            encryption: BoxPublic(fixed(&message.encryption_key, "the encryption key")?),
        };
        Ok(Self {
            key,
            pinned_grant: optional_digest(&message.pinned_grant)?,
            evidence: required(message.evidence, "evidence")?.try_into()?,
        })
    }
}

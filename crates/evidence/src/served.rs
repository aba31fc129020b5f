//! What an agent tells anyone who challenges it at a TLS port. No word of the Deploy Service's is in it.

use serde::{Deserialize, Serialize};
use tcx_pki::{
    Digest, GuestKey, Result, Time,
    encoding::{base64, base64_list, from_versioned},
};

use crate::{Attestation, Attested, Evidence, Expected, Format, GuestRole, Purpose, References};

const VERSION: u32 = 1;

/// What the evidence is for. A verifier must compare all of it with its own connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Challenge {
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    /// The TLS session's binding (RFC 9266).
    #[serde(with = "hex")]
    pub session: [u8; 32],
    /// The digest of the SubjectPublicKeyInfo of the port's key.
    pub served: Digest,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Served {
    version: u32,
    #[serde(flatten)]
    pub challenge: Challenge,
    key: GuestKey,
    pinned_grant: Option<Digest>,
    format: Format,
    #[serde(with = "base64")]
    report: Vec<u8>,
    #[serde(with = "base64_list")]
    certificates: Vec<Vec<u8>>,
    #[serde(with = "base64")]
    collateral: Vec<u8>,
}

impl Challenge {
    pub fn purpose(&self) -> Purpose<'_> {
        Purpose::Serve { nonce: &self.nonce, session: &self.session, served: &self.served }
    }
}

impl Served {
    /// No answer is longer.
    pub const MAX_BYTES: u32 = 1 << 20;

    pub fn new(challenge: Challenge, Attestation { key, pinned_grant, evidence }: Attestation) -> Self {
        let Evidence { format, report, certificates, collateral } = evidence;
        Self { version: VERSION, challenge, key, pinned_grant, format, report, certificates, collateral }
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        from_versioned(json, "the service's evidence", VERSION)
    }

    /// Not yet verified.
    pub fn claimed_grant(&self) -> Option<Digest> {
        self.pinned_grant
    }

    /// That a guest among `references`, launched for `domain`, answered [`Self::challenge`].
    pub fn verify(&self, references: &References, domain: Digest, now: Time) -> Result<Attested> {
        let Self { key, pinned_grant, format, report, certificates, collateral, .. } = self.clone();
        let evidence = Evidence { format, report, certificates, collateral };
        references.verify(
            &Attestation { key, pinned_grant, evidence },
            Expected { domain, role: GuestRole::Agent, purpose: self.challenge.purpose(), now },
        )
    }
}

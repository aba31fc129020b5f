//! What a bound VM asks of the Deploy Service about its callers and its ports. All pass through the host.

use serde::{Deserialize, Serialize};

use crate::{Digest, Document, Role, encoding::base64};

/// Whether a credential of the VM's owner still stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Inquiry {
    pub version: u32,
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    /// The id of the credential's key.
    pub key: Digest,
    /// Whether it is new on its connection, and so is to be audited.
    pub is_first: bool,
}

impl Document for Inquiry {
    const KIND: &'static str = "inquiry";
    const SIGNER: Role = Role::Vm;
}

/// The answer yes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Clearance {
    pub version: u32,
    /// The digest of the inquiry.
    pub inquiry: Digest,
}

impl Document for Clearance {
    const KIND: &'static str = "clearance";
    const SIGNER: Role = Role::Service;
}

/// For a certificate with the TLS names of the VM's grant.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CertificateOrder {
    pub version: u32,
    /// PKCS#10.
    #[serde(with = "base64")]
    pub request: Vec<u8>,
    /// From the ACME server, and not from the domain.
    pub by_acme: bool,
}

impl Document for CertificateOrder {
    const KIND: &'static str = "certificate order";
    const SIGNER: Role = Role::Vm;
}

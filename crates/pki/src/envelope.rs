//! Signed documents. The signature covers the stored bytes, never a re-encoding.

use std::ops::Deref;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Chain, Credential, Digest, Domain, Peer, Result, Role, Time,
    encoding::{base64, base64_list, from_versioned, to_json},
    require,
};

const VERSION: u32 = 1;

/// A JSON object with a `version` field, which one role signs.
pub trait Document: Serialize + DeserializeOwned {
    /// Names the document in the signature and in messages.
    const KIND: &'static str;
    const SIGNER: Role;
    const VERSION: u32 = 1;
}

/// A document as it is stored and sent, not yet verified.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Envelope {
    version: u32,
    kind: String,
    #[serde(with = "base64")]
    payload: Vec<u8>,
    #[serde(with = "base64")]
    signature: Vec<u8>,
    #[serde(with = "base64_list")]
    chain: Chain,
}

/// A document whose signature and signer have been checked.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verified<D> {
    pub document: D,
    pub signer: Peer,
    /// The digest of the payload.
    pub digest: Digest,
}

impl<D> Deref for Verified<D> {
    type Target = D;

    fn deref(&self) -> &D {
        &self.document
    }
}

impl Envelope {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        from_versioned(bytes, "a signed document", VERSION)
    }

    /// The digest of the payload.
    pub fn digest(&self) -> Digest {
        Digest::of(&self.payload)
    }

    /// The signer's own.
    pub fn into_certificate(self) -> Vec<u8> {
        self.chain.into_iter().next().unwrap_or_default()
    }

    /// The document, on nobody's word: for routing, or when [`Self::digest`] is vouched for.
    pub fn unverified<D: Document>(&self) -> Result<D> {
        require!(
            self.kind == D::KIND,
            Malformed,
            "expected a signed {}, and found another kind of document",
            D::KIND
        );
        from_versioned(&self.payload, &format!("the {}", D::KIND), D::VERSION)
    }
}

impl Credential {
    /// The envelope's bytes.
    pub fn sign<D: Document>(&self, document: &D) -> Result<Vec<u8>> {
        let payload = to_json(document)?;
        let signature = self.key.sign(D::KIND, &payload);
        to_json(&Envelope {
            version: VERSION,
            kind: D::KIND.into(),
            payload,
            signature,
            chain: self.chain.clone(),
        })
    }
}

impl Domain {
    /// Verifies an envelope whose signer must be valid at `now`.
    pub fn open<D: Document>(&self, bytes: &[u8], now: Time) -> Result<Verified<D>> {
        let verified = self.open_undated::<D>(bytes)?;
        verified.signer.valid_at(now)?;
        Ok(verified)
    }

    /// Verifies an envelope that outlives its signer's certificate: an image, a log, a receipt.
    pub fn open_undated<D: Document>(&self, bytes: &[u8]) -> Result<Verified<D>> {
        let envelope = Envelope::parse(bytes)?;
        let signer = self
            .verify_undated(&envelope.chain, D::SIGNER)
            .map_err(|e| e.context(format!("the {}'s signer", D::KIND)))?;
        signer.key.verify(D::KIND, &envelope.payload, &envelope.signature)?;
        Ok(Verified { document: envelope.unverified()?, signer, digest: envelope.digest() })
    }
}

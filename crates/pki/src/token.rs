//! One-time enrolment tokens.

use std::str::FromStr;

use zeroize::Zeroizing;

use crate::{Digest, Refusal, Result, Secret, encoding, refusal};

const PREFIX: &str = "tcx1.";

/// Where a domain's Deploy Service is, which root it must show, and a secret that it accepts
/// once. As text: `tcx1.`, then the domain's id, the secret and the address, in base64.
#[derive(Clone, Debug)]
pub struct Token {
    pub domain: Digest,
    pub secret: Secret,
    pub address: String,
}

impl Token {
    /// The kind of the signature with which an enrolling key claims its TLS session.
    pub const PROOF_KIND: &str = "enrolment";

    pub fn expose(&self) -> Zeroizing<String> {
        let bytes = Zeroizing::new([&self.domain.0, self.secret.expose(), self.address.as_bytes()].concat());
        Zeroizing::new(format!("{PREFIX}{}", encoding::encode(&bytes)))
    }
}

impl FromStr for Token {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let bad =
            || refusal!(BadToken, "this is not a whole tcx token; paste all that `tcx-deploy token` printed");
        let body = text.trim().strip_prefix(PREFIX).ok_or_else(bad)?;
        let bytes = Zeroizing::new(encoding::decode(body, "the token").map_err(|_| bad())?);
        let (keys, address) = bytes.split_at_checked(64).ok_or_else(bad)?;
        let address = str::from_utf8(address).ok().filter(|address| address.contains(':')).ok_or_else(bad)?;
        Ok(Self {
            domain: Digest::from_slice(&keys[..32])?,
            secret: Secret::from_slice(&keys[32..])?,
            address: address.into(),
        })
    }
}

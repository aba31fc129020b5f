//! What the agent offers a sandbox's applications, in HTTP on a socket.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tcx_pki::{Name, Result, require};

use crate::{grant::is_default, secrets::SecretName};

/// In [`super::SOCKET_DIRECTORY`].
pub const API_SOCKET_NAME: &str = "api.sock";
const MAX_KEYS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Api {
    #[serde(skip_serializing_if = "is_default")]
    pub attestation: bool,
    /// Whether it has the key service even with no key below.
    #[serde(skip_serializing_if = "is_default")]
    pub key_service: bool,
    /// The keys that it starts with: each from a secret, or else a lasting P-256 key.
    #[serde(skip_serializing_if = "is_default")]
    pub keys: BTreeMap<Name, Option<SecretName>>,
}

impl Api {
    pub fn has_key_service(&self) -> bool {
        self.key_service || !self.keys.is_empty()
    }

    pub fn is_offered(&self) -> bool {
        self.attestation || self.has_key_service()
    }

    /// `NAME` or `NAME=SECRET`.
    pub(super) fn add_key(&mut self, rule: &str) -> Result<()> {
        let (name, secret) = rule.split_once('=').map_or((rule, None), |(name, secret)| (name, Some(secret)));
        let secret = secret.map(str::parse).transpose()?;
        let known = self.keys.entry(name.parse()?).or_insert_with(|| secret.clone());
        require!(*known == secret, Malformed, "the key {name} is given twice; keep one");
        Ok(())
    }

    pub(super) fn validate(&self) -> Result<()> {
        require!(self.keys.len() <= MAX_KEYS, Malformed, "a grant gives at most {MAX_KEYS} keys");
        Ok(())
    }
}

//! The ports at which the agent ends anyone's TLS, with a key that never leaves the VM.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use tcx_pki::{Result, require};

use crate::grant::is_default;

const MAX_NAMES: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    pub ports: BTreeSet<u16>,
    /// In the certificate.
    pub names: BTreeSet<String>,
    /// Whether that comes from the domain's ACME server, and not from the domain.
    #[serde(skip_serializing_if = "is_default")]
    pub acme: bool,
}

impl Tls {
    pub(super) fn validate(&self) -> Result<()> {
        require!(
            *self == Self::default() || (!self.ports.is_empty() && !self.names.is_empty()),
            Malformed,
            "TLS needs both a port and a name for its certificate; give `tls` and `tls-name`"
        );
        require!(self.names.len() <= MAX_NAMES, Malformed, "a certificate has at most {MAX_NAMES} names");
        self.names.iter().try_for_each(|name| check_name(name))
    }
}

pub(super) fn check_name(name: &str) -> Result<()> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    let is_address = name.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    require!(
        name.len() <= 253 && name.split('.').all(is_label) && !is_address,
        Malformed,
        "{name:?} cannot be a certificate's name; give a DNS name such as api.example.com, with no wildcard"
    );
    Ok(())
}

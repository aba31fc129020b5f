//! The one error that crosses every trust boundary.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The result of a check.
pub type Result<T, E = Refusal> = std::result::Result<T, E>;

/// Why a party said no: a fixed code for programs, and the cause and cure for people.
///
/// A refusal travels to the untrusted host, so its message never quotes a secret, or
/// anything from an image's encrypted configuration.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message} [{code}]")]
pub struct Refusal {
    pub code: Code,
    pub message: String,
}

impl Refusal {
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into() }
    }

    /// Says who or what the refusal is about.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self::new(self.code, format!("{context}: {}", self.message))
    }
}

/// Builds a [`Refusal`] from a [`Code`] and a format string.
#[macro_export]
macro_rules! refusal {
    ($code:ident, $($message:tt)+) => {
        $crate::Refusal::new($crate::Code::$code, format!($($message)+))
    };
}

/// Returns a [`Refusal`] unless the condition holds.
#[macro_export]
macro_rules! require {
    ($condition:expr, $code:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::refusal!($code, $($message)+).into());
        }
    };
}

/// The kinds of refusal. The kebab-case names are part of the protocols and of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Code {
    Malformed,
    UnsupportedVersion,
    Unsupported,
    Unavailable,
    Internal,
    NotFound,
    OutOfOrder,
    Unauthenticated,

    BadSignature,
    BadCertificate,
    ExpiredCertificate,
    RetiredKey,
    RevokedCredential,
    WrongRole,
    WrongDomain,
    BadToken,
    NameTaken,
    OverQuota,

    BadEvidence,
    MissingCollateral,
    UntrustedPlatform,
    OutdatedPlatform,
    DebugGuest,
    UnknownMeasurement,
    ReplayedEvidence,
    UnenrolledHost,
    RevokedHost,
    WrongHost,
    InvalidRootVm,
    SecondBind,
    SpentVm,
    SwappedPolicy,

    NoGrant,
    AmbiguousGrant,
    RevokedGrant,
    ExpiredGrant,
    ExhaustedGrant,
    WrongOwner,
    WrongImage,
    NotGranted,

    BadLayer,
    BadDisk,
    BadRecord,
    BadVolume,
    VolumeInUse,

    Firmware,
    GuestRoot,
    GuestFailed,

    /// A code from a later release.
    #[serde(other)]
    Unknown,
}

impl Code {
    /// The code with this name, or [`Code::Unknown`].
    pub fn parse(name: &str) -> Self {
        serde_json::from_value(name.into()).unwrap_or(Self::Unknown)
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn codes_keep_their_names() {
        assert_eq!(refusal!(SpentVm, "no {}", 1).to_string(), "no 1 [spent-vm]");
        assert_eq!(Code::parse("spent-vm"), Code::SpentVm);
        assert_eq!(Code::parse("from-the-future"), Code::Unknown);
    }
}

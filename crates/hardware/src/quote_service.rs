//! Where Intel's quote generation service listens.

use std::{fmt, path::PathBuf, str::FromStr};

use serde::Deserialize;
use tcx_pki::{Refusal, Result, refusal};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum QuoteService {
    Unix(PathBuf),
    /// A port of the host itself.
    Vsock(u32),
}

impl Default for QuoteService {
    fn default() -> Self {
        Self::Unix("/var/run/tdx-qgs/qgs.socket".into())
    }
}

impl FromStr for QuoteService {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once(':') {
            Some(("unix", path)) if path.starts_with('/') => Some(Self::Unix(path.into())),
            Some(("vsock", port)) => port.parse().ok().map(Self::Vsock),
            _ => None,
        }
        .ok_or_else(|| refusal!(Malformed, "{text:?} is not a quote service; write unix:/PATH or vsock:PORT"))
    }
}

impl TryFrom<String> for QuoteService {
    type Error = Refusal;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl fmt::Display for QuoteService {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Vsock(port) => write!(f, "vsock:{port}"),
        }
    }
}

//! Names of owners, hosts and VMs.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Refusal, Result, require};

const HOST_OWNER_SUFFIX: &str = ".host";

/// 1 to 128 of `a-z`, `0-9`, `.`, `_` and `-`, beginning with a letter or a digit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The owner that the host of this name acts as in local mode.
    pub fn host_owner(&self) -> Result<Self> {
        format!("{self}{HOST_OWNER_SUFFIX}").try_into()
    }

    /// Whether only a host may be the owner of this name.
    pub fn is_host_owner(&self) -> bool {
        self.0.ends_with(HOST_OWNER_SUFFIX)
    }
}

impl TryFrom<String> for Name {
    type Error = Refusal;

    fn try_from(text: String) -> Result<Self> {
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        require!(
            text.len() <= 128
                && text.starts_with(plain)
                && text.chars().all(|c| plain(c) || "._-".contains(c)),
            Malformed,
            "{text:?} is not a name: use up to 128 of a-z, 0-9, '.', '_' and '-', beginning with a letter or a digit"
        );
        Ok(Self(text))
    }
}

impl FromStr for Name {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

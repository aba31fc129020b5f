//! The owner's ways into its own VM, each of which a grant can close.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use tcx_pki::{Refusal, Result, refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Door {
    /// Also any signal that the host may not send.
    Exec,
    /// Also `tcx top`, and a volume's files.
    Cp,
    PortForward,
    /// Also `tcx channels`.
    Logs,
}

impl Door {
    pub const ALL: [Self; 4] = [Self::Exec, Self::Cp, Self::PortForward, Self::Logs];
}

impl fmt::Display for Door {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Door {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|door| door.to_string() == text);
        found.ok_or_else(|| refusal!(Malformed, "{text:?} is not exec, cp, port-forward or logs"))
    }
}

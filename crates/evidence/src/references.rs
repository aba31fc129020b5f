//! What a domain accepts.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use tcx_pki::{Document, Refusal, Role, refusal};

use crate::{Acceptance, Measurement};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Snp,
    Tdx,
    Sim,
}

impl Platform {
    pub const ALL: [Self; 3] = [Self::Snp, Self::Tdx, Self::Sim];

    /// The words for every place that shows a verdict.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Snp => "AMD SEV-SNP",
            Self::Tdx => "Intel TDX",
            Self::Sim => "sim (simulated: not confidential)",
        }
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl FromStr for Platform {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let found = Self::ALL.into_iter().find(|platform| platform.to_string().eq_ignore_ascii_case(text));
        found.ok_or_else(|| refusal!(Malformed, "{text:?} is not a platform; write snp, tdx or sim"))
    }
}

/// Which of the two guest images a measurement is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GuestRole {
    Agent,
    RootVm,
}

impl fmt::Display for GuestRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reference {
    pub platform: Platform,
    pub role: GuestRole,
    pub measurement: Measurement,
}

/// A domain's reference values.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct References {
    pub version: u32,
    pub acceptance: Acceptance,
    pub values: Vec<Reference>,
}

impl Document for References {
    const KIND: &'static str = "reference values";
    const SIGNER: Role = Role::Service;
}

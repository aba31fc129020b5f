//! What a domain accepts.

use std::fmt;

use serde::{Deserialize, Serialize};
use tcx_pki::{Digest, Document, Role};

use crate::Measurement;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Platform {
    Snp,
    Tdx,
    Sim,
}

impl Platform {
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
    /// The digest of the simulator's root key, in a domain that was created to accept it.
    pub simulator_root: Option<Digest>,
    pub values: Vec<Reference>,
}

impl Document for References {
    const KIND: &'static str = "reference values";
    const SIGNER: Role = Role::Service;
}

//! Collateral in a file: a host's cache, or what is carried to a site with no network.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tcx_evidence::Evidence;
use tcx_pki::{
    Result, Time,
    encoding::{base64, base64_list, from_versioned},
};

use crate::Need;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bundle {
    version: u32,
    /// By the name of their [`Need`].
    pub items: BTreeMap<String, Item>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Item {
    #[serde(with = "base64_list")]
    pub certificates: Vec<Vec<u8>>,
    /// As in [`Evidence`].
    #[serde(with = "base64")]
    pub collateral: Vec<u8>,
    pub fetched: Time,
    /// When its first part ends.
    pub expires: Time,
}

impl Default for Bundle {
    fn default() -> Self {
        Self { version: VERSION, items: BTreeMap::new() }
    }
}

impl Bundle {
    pub fn parse(json: &[u8]) -> Result<Self> {
        from_versioned(
            json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json),
            "the bundle of collateral",
            VERSION,
        )
    }

    pub fn get(&self, need: &Need) -> Option<&Item> {
        self.items.get(&need.to_string())
    }
}

impl Item {
    pub fn add_to(&self, evidence: &mut Evidence) {
        for certificate in &self.certificates {
            evidence.add_certificates(certificate);
        }
        if !self.collateral.is_empty() {
            evidence.collateral.clone_from(&self.collateral);
        }
    }
}

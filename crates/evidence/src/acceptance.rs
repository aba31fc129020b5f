//! Which genuine platforms are good enough.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tcx_pki::{Digest, Time};

use crate::{
    Appraisal, Evidence, Format,
    snp::{self, Product, Tcb},
    tdx::{self, TcbStatus},
};

/// The default is the strictest.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Acceptance {
    /// The digest of the simulator's root key, in a domain that was created to accept it.
    pub simulator_root: Option<Digest>,
    pub allow_debug: bool,
    /// The VMPL at which an SNP report must have been made; any, if unset.
    pub vmpl: Option<u32>,
    /// The oldest SNP firmware for each product.
    pub floors: BTreeMap<Product, Tcb>,
    /// Whether a product with no floor is refused.
    pub require_floor: bool,
    pub require_crl: bool,
    /// Whether to accept an SNP report that names no chip, only a provider's fleet.
    pub allow_unnamed_chip: bool,
    /// The TDX states that are accepted besides UpToDate.
    pub tcb_statuses: Vec<TcbStatus>,
}

impl Default for Acceptance {
    fn default() -> Self {
        Self {
            simulator_root: None,
            allow_debug: false,
            vmpl: Some(0),
            floors: BTreeMap::new(),
            require_floor: true,
            require_crl: true,
            allow_unnamed_chip: false,
            tcb_statuses: Vec::new(),
        }
    }
}

impl Acceptance {
    /// For saved evidence of any guest: it reports SNP's VMPL, firmware, CRL and chip, and fails on none.
    pub fn for_inspection() -> Self {
        Self {
            vmpl: None,
            require_floor: false,
            require_crl: false,
            allow_unnamed_chip: true,
            ..Self::default()
        }
    }

    /// The one verifier of reports and quotes.
    pub fn appraise(&self, evidence: &Evidence, now: Time) -> Appraisal {
        match evidence.format {
            Format::Snp => snp::appraise(evidence, self, now),
            Format::Tdx => tdx::appraise(evidence, self, now),
        }
    }
}

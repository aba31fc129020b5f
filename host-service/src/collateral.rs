//! Completing a guest's evidence with what the processor's vendor says of it.

use std::{fs, path::PathBuf};

use serde::Deserialize;
use tcx_collateral::{Cache, Need, Vendors};
use tcx_evidence::Evidence;
use tcx_hardware::Machine;
use tcx_pki::{Result, Time, require};

use crate::{config::Config, error::During};

/// The configuration's `[collateral]`.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sources {
    fetch: bool,
    kds: String,
    pcs: String,
    bundle: Option<PathBuf>,
    /// For a VLEK, which AMD gives only to its provider.
    certificates: Vec<PathBuf>,
}

pub struct Collateral {
    cache: Cache,
    certificates: Vec<PathBuf>,
}

impl Default for Sources {
    fn default() -> Self {
        Self {
            fetch: true,
            kds: Vendors::KDS.into(),
            pcs: Vendors::PCS.into(),
            bundle: None,
            certificates: Vec::new(),
        }
    }
}

impl Collateral {
    pub fn open(config: &Config) -> Result<Self> {
        let Sources { fetch, kds, pcs, bundle, certificates } = &config.collateral;
        let vendors = fetch.then(|| Vendors::new(kds, pcs)).transpose()?;
        Ok(Self {
            cache: Cache::open(config.state_dir.join("collateral.json"), bundle.clone(), vendors)?,
            certificates: certificates.clone(),
        })
    }

    /// A guest that has had an owner could ask about any chip, so it gets only what this host has
    /// needed before.
    pub async fn complete(
        &self,
        mut evidence: Evidence,
        now: Time,
        may_have_owner: bool,
    ) -> Result<Evidence> {
        for path in &self.certificates {
            let file = fs::read(path).during(format_args!("read {}", path.display()))?;
            require!(
                evidence.add_certificates(&file),
                Malformed,
                "{} holds no certificate; correct `certificates`",
                path.display()
            );
        }
        let machine = Machine::this();
        for need in Need::of(&evidence, machine.cpu().product(), || machine.snp_chip_id())? {
            match self.cache.get(&need, now, may_have_owner).await {
                Ok(item) => item.add_to(&mut evidence),
                // The verifier knows AMD's ASKs, and the domain decides whether it needs the CRL.
                Err(refusal) if matches!(need, Need::AmdChain(..)) => tracing::warn!("{refusal}"),
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(evidence)
    }
}

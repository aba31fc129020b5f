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

#[cfg(test)]
mod tests {
    use tcx_evidence::{Measurement, snp};
    use tcx_pki::{Code, Secret};

    use super::*;

    #[tokio::test]
    async fn with_no_network_a_signing_certificate_is_needed_and_a_crl_is_not() {
        let dir = tempfile::tempdir().unwrap();
        let milan = tcx_sim::Chip::from_seed(&Secret::random())
            .launch(Measurement([0; 48]), [0; 32])
            .with(snp::VERSION, &[3, 0, 0, 0])
            .with(snp::CPU, &[0x19, 1]);
        let whole = milan.evidence(&[0; 64]).unwrap();
        let complete = async |certificates: &[PathBuf]| {
            let text = format!(
                "state_dir = {:?}\n[collateral]\nfetch = false\ncertificates = {certificates:?}",
                dir.path()
            );
            let bare = Evidence::recognise(whole.report.clone()).unwrap();
            Collateral::open(&toml::from_str(&text).unwrap()).unwrap().complete(bare, Time(0), false).await
        };
        let refusal = complete(&[]).await.unwrap_err();
        assert!(
            refusal.code == Code::MissingCollateral
                && refusal.message.contains("tcx collateral amd/Milan/vcek/"),
            "{refusal}"
        );

        let file = [dir.path().join("vcek.der")];
        fs::write(&file[0], "junk").unwrap();
        assert_eq!(complete(&file).await.unwrap_err().code, Code::Malformed);
        fs::write(&file[0], &whole.certificates[0]).unwrap();
        assert_eq!(complete(&file).await.unwrap().certificates, whole.certificates[..1]);
    }
}

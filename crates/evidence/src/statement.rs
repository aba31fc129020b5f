//! What an application gets from its agent, and all that a verifier needs to check it offline.

use serde::{Deserialize, Serialize};
use tcx_pki::{
    Chain, Digest, Domain, GuestKey, Result, Role, SigningKey, Time, Workload,
    encoding::{base64, base64_list, from_versioned, to_json},
    require,
    statements::RootVmList,
};

use crate::{Attestation, Attested, Evidence, Expected, Format, GuestRole, Purpose, References};

const KIND: &str = "bundle";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Statement {
    pub version: u32,
    /// By the VM's clock.
    pub made: String,
    /// The application's.
    #[serde(with = "hex")]
    pub data: [u8; 64],
    /// Those of the VM's containers.
    pub images: Vec<Digest>,
    pub key: GuestKey,
    pub pinned_grant: Option<Digest>,
    pub format: Format,
    #[serde(with = "base64")]
    pub report: Vec<u8>,
    #[serde(with = "base64_list")]
    pub certificates: Vec<Vec<u8>>,
    #[serde(with = "base64")]
    pub collateral: Vec<u8>,
    /// The VM's certificate and its issuers', and then the domain's own.
    #[serde(with = "base64_list")]
    pub chain: Chain,
    #[serde(with = "base64")]
    pub root: Vec<u8>,
    /// The Deploy Service signed these three. The receipt names the owner and the grant.
    #[serde(with = "base64")]
    pub receipt: Vec<u8>,
    #[serde(with = "base64")]
    pub references: Vec<u8>,
    #[serde(with = "base64")]
    pub root_vms: Vec<u8>,
    /// By `key`. The report alone would not do: an owner who takes over a VM can have it name any key.
    #[serde(with = "base64")]
    pub signature: Vec<u8>,
}

/// A statement that a measured guest of the domain made. The list has yet to vouch for its host.
#[non_exhaustive]
pub struct Stated {
    pub attested: Attested,
    pub workload: Workload,
    pub references: References,
    pub root_vms: RootVmList,
}

impl Statement {
    pub const VERSION: u32 = 1;

    pub fn parse(json: &[u8]) -> Result<Self> {
        from_versioned(json, "the bundle", Self::VERSION)
    }

    pub fn signed(self, key: &SigningKey) -> Result<Self> {
        Ok(Self { signature: key.sign(KIND, &self.covered()?), ..self })
    }

    /// The report covers the rest, or it is checked by itself.
    fn covered(&self) -> Result<Vec<u8>> {
        to_json(&[self.made.as_bytes(), &self.report, &self.references, &self.root_vms].map(Digest::of))
    }

    pub fn verify(&self, domain: Digest, now: Time) -> Result<Stated> {
        let own = Domain::from_der(&self.root)?;
        require!(
            own.id() == domain,
            WrongDomain,
            "the bundle is of domain {}, and not of {}",
            own.id().short(),
            domain.short()
        );
        let references = own.open::<References>(&self.references, now)?.document;
        let evidence = Evidence {
            format: self.format,
            report: self.report.clone(),
            certificates: self.certificates.clone(),
            collateral: self.collateral.clone(),
        };
        let purpose = Purpose::Application { data: &self.data, receipt: &self.receipt, images: &self.images };
        let attested = references.verify(
            &Attestation { key: self.key, pinned_grant: self.pinned_grant, evidence },
            Expected { domain, role: GuestRole::Agent, purpose, now },
        )?;
        attested.key.signing.verify(KIND, &self.covered()?, &self.signature)?;
        let vm = own.verify(&self.chain, Role::Vm, now)?;
        let workload = own.workload(vm, self.chain.first().cloned().unwrap_or_default(), &self.receipt)?;
        require!(workload.receipt.vm == attested.key, BadEvidence, "the bundle has another VM's receipt");
        Ok(Stated { attested, workload, references, root_vms: own.open(&self.root_vms, now)?.document })
    }
}

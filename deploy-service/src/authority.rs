//! The domain's CA hierarchy.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tcx_pki::{
    Chain, Credential, Domain, Result, Role, Secret, SigningKey, Subject, Time, Validity,
    encoding::{base64, base64_list, from_versioned, to_json},
};
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::MasterKey;

const PLACE: &str = "certificate authority";
const VERSION: u32 = 1;

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_LIFETIME: Duration = DAY.saturating_mul(30 * 365);
const MEMBER_LIFETIME: Duration = DAY.saturating_mul(10 * 365);

pub(crate) struct Authority {
    root: Credential,
    /// Signs time, lists and receipts, and ends TLS.
    pub service: Credential,
    pub owners: Credential,
    pub hosts: Credential,
    pub root_vms: Credential,
}

#[derive(Serialize, Deserialize, ZeroizeOnDrop)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    #[serde(with = "base64")]
    root: Vec<u8>,
    /// In the order of [`Authority`]'s fields.
    keys: [StoredKey; 5],
}

#[derive(Serialize, Deserialize, zeroize::Zeroize)]
#[serde(deny_unknown_fields)]
struct StoredKey {
    #[serde(with = "base64")]
    seed: Vec<u8>,
    #[serde(with = "base64_list")]
    chain: Chain,
}

impl Authority {
    pub fn found(now: Time) -> Result<Self> {
        let validity = lasting(now, AUTHORITY_LIFETIME);
        let root = Credential::new_root(validity)?;
        let delegate = |role| root.delegate(&Subject::new(role, "deploy".parse()?), validity);
        Ok(Self {
            service: delegate(Role::Service)?,
            owners: delegate(Role::OwnerCa)?,
            hosts: delegate(Role::HostCa)?,
            root_vms: delegate(Role::RootVmCa)?,
            root,
        })
    }

    pub fn seal(&self, master: &MasterKey) -> Result<Vec<u8>> {
        let keys = [&self.root, &self.service, &self.owners, &self.hosts, &self.root_vms].map(|credential| {
            StoredKey { seed: credential.key.seed().expose().into(), chain: credential.chain.clone() }
        });
        let stored = Stored { version: VERSION, root: self.root.domain.der().into(), keys };
        Ok(master.seal(PLACE, &Zeroizing::new(to_json(&stored)?)))
    }

    pub fn open(master: &MasterKey, sealed: &[u8]) -> Result<Self> {
        let stored: Stored =
            from_versioned(&master.open(PLACE, sealed)?, "the certificate authority", VERSION)?;
        let domain = Domain::from_der(&stored.root)?;
        let [root, service, owners, hosts, root_vms] = stored.keys.each_ref().map(|stored| {
            Secret::from_slice(&stored.seed).map(|seed| Credential {
                domain: domain.clone(),
                key: SigningKey::from_seed(seed),
                chain: stored.chain.clone(),
            })
        });
        Ok(Self { root: root?, service: service?, owners: owners?, hosts: hosts?, root_vms: root_vms? })
    }
}

/// For an owner's or a host's certificate.
pub(crate) fn member_validity(now: Time) -> Validity {
    lasting(now, MEMBER_LIFETIME)
}

/// It begins two days ago, so that a correction of this clock does not undo it.
pub(crate) fn lasting(now: Time, lifetime: Duration) -> Validity {
    Validity { from: now.minus(2 * DAY), until: now.plus(lifetime) }
}

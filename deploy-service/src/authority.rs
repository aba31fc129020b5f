//! The domain's CA hierarchy.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tcx_pki::{
    Chain, Credential, Digest, Domain, Name, Peer, PublicKey, Result, Role, Secret, SigningKey, Subject,
    Time, Validity,
    encoding::{base64, base64_list, from_versions, to_json},
};
use tcx_proto::{common, deploy::Enrolment};
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::MasterKey;

const PLACE: &str = "certificate authority";

const DAY: Duration = Duration::from_secs(24 * 3600);
const AUTHORITY_LIFETIME: Duration = DAY.saturating_mul(30 * 365);
pub(crate) const MEMBER_LIFETIME: Duration = DAY.saturating_mul(10 * 365);

#[derive(Clone)]
pub(crate) struct Authority {
    /// Unless it is kept offline.
    pub root: Option<SigningKey>,
    /// Signs time, lists and receipts, and ends TLS.
    pub service: Credential,
    pub owners: Credential,
    pub hosts: Credential,
    pub root_vms: Credential,
    /// Set from a rotation until its predecessors are retired.
    pub earlier: Option<Earlier>,
}

/// Intermediates that issue nothing any more, and whose certificates still pass.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Earlier {
    pub keys: Vec<Digest>,
    /// The number of the latest rotation's event.
    pub event: u64,
}

/// Version 2 may lack the root's seed, and may have `earlier`.
#[derive(Serialize, Deserialize, ZeroizeOnDrop)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    #[serde(with = "base64")]
    root: Vec<u8>,
    /// In the order of [`Authority`]'s fields.
    keys: [StoredKey; 5],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[zeroize(skip)]
    earlier: Option<Earlier>,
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
    pub fn found(now: Time, is_on_one_machine: bool) -> Result<Self> {
        let validity = lasting(now, AUTHORITY_LIFETIME);
        let found =
            if is_on_one_machine { Credential::new_root_on_one_machine } else { Credential::new_root };
        Self::under(&found(validity)?, validity)
    }

    /// With new intermediates. They begin after the old ones, which is how members tell them apart.
    pub fn rotated(&self, root: SigningKey, now: Time, event: u64) -> Result<Self> {
        let Validity { from, until } = self.validity()?;
        let from = lasting(now, DAY).from.max(from.plus(Duration::from_secs(1)));
        let root = Credential { domain: self.service.domain.clone(), key: root, chain: Chain::new() };
        let earlier = Some(Earlier { keys: self.accepted().collect(), event });
        Ok(Self { root: self.root.clone(), earlier, ..Self::under(&root, Validity { from, until })? })
    }

    fn under(root: &Credential, validity: Validity) -> Result<Self> {
        let delegate = |role| root.delegate(&Subject::new(role, "deploy".parse()?), validity);
        Ok(Self {
            root: Some(root.key.clone()),
            service: delegate(Role::Service)?,
            owners: delegate(Role::OwnerCa)?,
            hosts: delegate(Role::HostCa)?,
            root_vms: delegate(Role::RootVmCa)?,
            earlier: None,
        })
    }

    /// The certificates of `owner`, and of the `host` that it stands for in local mode, if it is one.
    pub fn certify(&self, owner: &Name, host: Option<&Name>, key: PublicKey, now: Time) -> Result<Enrolment> {
        let issue = |issuer: &Credential, role, name: &Name| {
            let chain = issuer.issue(&Subject::new(role, name.clone()), key, lasting(now, MEMBER_LIFETIME));
            chain.map(|certificates| common::Chain { certificates })
        };
        Ok(Enrolment {
            owner: Some(issue(&self.owners, Role::Owner, owner)?),
            host: host.map(|name| issue(&self.hosts, Role::Host, name)).transpose()?,
        })
    }

    /// That of each intermediate.
    pub fn validity(&self) -> Result<Validity> {
        Ok(self.service.domain.verify_undated(&self.service.chain, Role::Service)?.validity)
    }

    /// Whether `peer`'s intermediate is in use, or not yet retired.
    pub fn accepts(&self, peer: &Peer) -> bool {
        let intermediate = peer.top().key.id();
        self.accepted().any(|key| key == intermediate)
    }

    /// Whether `peer`'s intermediate is in use.
    pub fn has_issued(&self, peer: &Peer) -> bool {
        self.in_use().contains(&peer.top().key.id())
    }

    fn in_use(&self) -> [Digest; 3] {
        [&self.owners, &self.hosts, &self.root_vms].map(|issuer| issuer.key.public().id())
    }

    fn accepted(&self) -> impl Iterator<Item = Digest> {
        self.in_use().into_iter().chain(self.earlier.iter().flat_map(|earlier| earlier.keys.iter().copied()))
    }

    pub fn seal(&self, master: &MasterKey) -> Result<Vec<u8>> {
        let seed = |key: &SigningKey| key.seed().expose().to_vec();
        let [service, owners, hosts, root_vms] = [&self.service, &self.owners, &self.hosts, &self.root_vms]
            .map(|issuer| StoredKey { seed: seed(&issuer.key), chain: issuer.chain.clone() });
        let root = StoredKey { seed: self.root.as_ref().map(seed).unwrap_or_default(), chain: Chain::new() };
        let stored = Stored {
            version: if self.root.is_some() && self.earlier.is_none() { 1 } else { 2 },
            root: self.service.domain.der().into(),
            keys: [root, service, owners, hosts, root_vms],
            earlier: self.earlier.clone(),
        };
        Ok(master.seal(PLACE, &Zeroizing::new(to_json(&stored)?)))
    }

    pub fn open(master: &MasterKey, sealed: &[u8]) -> Result<Self> {
        let stored: Stored = from_versions(&master.open(PLACE, sealed)?, "the certificate authority", 1..=2)?;
        let domain = Domain::from_der(&stored.root)?;
        let [root, service, owners, hosts, root_vms] = stored.keys.each_ref().map(|stored| {
            Secret::from_slice(&stored.seed).map(|seed| Credential {
                domain: domain.clone(),
                key: SigningKey::from_seed(seed),
                chain: stored.chain.clone(),
            })
        });
        Ok(Self {
            root: if stored.keys[0].seed.is_empty() { None } else { Some(root?.key) },
            service: service?,
            owners: owners?,
            hosts: hosts?,
            root_vms: root_vms?,
            earlier: stored.earlier.clone(),
        })
    }
}

/// It begins two days ago, so that a correction of this clock does not undo it.
pub(crate) fn lasting(now: Time, lifetime: Duration) -> Validity {
    Validity { from: now.minus(2 * DAY), until: now.plus(lifetime) }
}

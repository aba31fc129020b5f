//! Who a command acts as: an owner, or one of its limited credentials.
//!
//! A credential never holds its owner's secret. It has one that is derived from that, if it may seal or
//! grant, and the keys of the logs only if it may read those.

use std::{ops::Deref, str::FromStr};

use serde::{Deserialize, Serialize};
use tcx_layer::OwnerSecret;
use tcx_pki::{
    BoxKey, BoxPublic, Chain, Credential, Domain, Peer, Power, Refusal, Result, Role, Scope, Secret,
    SigningKey, Time, Token,
    encoding::{self, base64, base64_list, from_versioned, to_json},
    records::Reader,
    refusal, require,
};
use tcx_proto::{
    common::Empty,
    deploy::{CredentialName, CredentialRequest, credential_list},
};
use tcx_transport::ask;
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::{
    Deploy, Identity,
    deploy::{WHO, dial},
    identity::log_seed,
};

const PREFIX: &str = "tcxc.";
const VERSION: u32 = 1;

pub struct Login {
    identity: Identity,
    pub peer: Peer,
    /// What a grant's output is encrypted to.
    pub log_recipient: BoxPublic,
    /// The present one first.
    log_seeds: Vec<Secret>,
}

/// As text: `tcxc.`, then this in base64.
#[derive(Serialize, Deserialize, ZeroizeOnDrop)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    deploy_address: String,
    #[serde(with = "base64")]
    root: Vec<u8>,
    #[serde(with = "base64")]
    key: Vec<u8>,
    #[serde(with = "base64_list")]
    chain: Chain,
    /// Those of `secrets`, the present one first.
    epochs: Vec<u32>,
    #[serde(with = "base64_list")]
    secrets: Vec<Vec<u8>>,
    #[zeroize(skip)]
    log_recipient: BoxPublic,
    #[serde(with = "base64_list")]
    log_seeds: Vec<Vec<u8>>,
}

impl Deref for Login {
    type Target = Identity;

    fn deref(&self) -> &Identity {
        &self.identity
    }
}

impl Login {
    pub fn of(identity: Identity) -> Result<Self> {
        let (peer, log_recipient) = (identity.certified()?, identity.log_key().public());
        Ok(Self { log_seeds: identity.secrets().map(log_seed).collect(), peer, log_recipient, identity })
    }

    pub fn with(self, power: Power) -> Result<Self> {
        self.peer.require(power).map(|()| self)
    }

    pub fn into_identity(self) -> Identity {
        self.identity
    }

    /// Opens its owner's logs.
    pub fn log_reader(&self) -> Result<Reader> {
        self.peer.require(Power::Logs)?;
        let mut keys = self.log_seeds.iter().map(BoxKey::from_seed);
        let present = keys.next().ok_or_else(damaged)?;
        Ok(Reader::new(self.credential.domain.clone(), self.name.clone(), present)
            .with_earlier(keys.collect()))
    }

    /// Gives its text, which is kept nowhere else.
    pub async fn create_credential(&self, scope: &Scope, expires: Option<Time>) -> Result<Zeroizing<String>> {
        let (key, domain) = (SigningKey::generate(), &self.credential.domain);
        let (mut deploy, session) = dial(&self.deploy_address, domain.id(), Some(&self.credential)).await?;
        let request = CredentialRequest {
            name: scope.name.to_string(),
            powers: scope.listed(),
            key: key.public().0.into(),
            proof: key.sign(Token::PROOF_KIND, &session.binding),
            expires: expires.map_or(0, |time| time.0.max(1)),
        };
        let has = |power| scope.powers.contains(&power);
        let secrets =
            self.secrets().filter(|_| has(Power::Seal) || has(Power::Grant)).map(OwnerSecret::delegated);
        let (epochs, secrets) = secrets.map(|one| (one.epoch, one.secret.expose().to_vec())).unzip();
        let stored = Stored {
            version: VERSION,
            deploy_address: self.deploy_address.clone(),
            root: domain.der().into(),
            key: key.seed().expose().into(),
            chain: ask(WHO, deploy.members.create_credential(request)).await?.certificates,
            epochs,
            secrets,
            log_recipient: self.log_recipient,
            log_seeds: self
                .log_seeds
                .iter()
                .filter(|_| has(Power::Logs))
                .map(|seed| seed.expose().into())
                .collect(),
        };
        Ok(Zeroizing::new(format!("{PREFIX}{}", encoding::encode(&Zeroizing::new(to_json(&stored)?)))))
    }
}

/// A credential's text. No error quotes it.
impl FromStr for Login {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let text: Zeroizing<String> =
            Zeroizing::new(text.trim_start_matches('\u{feff}').split_whitespace().collect());
        let json =
            encoding::decode(text.strip_prefix(PREFIX).ok_or_else(damaged)?, "").map_err(|_| damaged())?;
        let stored: Stored = from_versioned(&Zeroizing::new(json), "the credential", VERSION)
            .map_err(|e| if e.code == tcx_pki::Code::UnsupportedVersion { e } else { damaged() })?;
        let (domain, key) =
            (Domain::from_der(&stored.root)?, SigningKey::from_seed(Secret::from_slice(&stored.key)?));
        let peer = domain.verify_undated(&stored.chain, Role::Owner)?;
        require!(peer.key == key.public(), BadCertificate, "the credential's certificate is for another key");
        let secret =
            |(&epoch, secret): (_, &Vec<u8>)| Ok(OwnerSecret { epoch, secret: Secret::from_slice(secret)? });
        let mut secrets = stored.epochs.iter().zip(&stored.secrets).map(secret);
        // With none, it has one that opens nothing.
        let none = || Ok(OwnerSecret { epoch: OwnerSecret::DELEGATED, secret: Secret::random() });
        let identity = Identity {
            name: peer.subject.name.clone(),
            credential: Credential { domain, key, chain: stored.chain.clone() },
            secret: secrets.next().unwrap_or_else(none)?,
            earlier_secrets: secrets.collect::<Result<_>>()?,
            deploy_address: stored.deploy_address.clone(),
        };
        let log_seeds =
            stored.log_seeds.iter().map(|seed| Secret::from_slice(seed)).collect::<Result<_>>()?;
        Ok(Self { identity, peer, log_recipient: stored.log_recipient, log_seeds })
    }
}

impl Deploy {
    /// The oldest first.
    pub async fn credentials(&self) -> Result<Vec<credential_list::Entry>> {
        Ok(ask(WHO, self.members.clone().list_credentials(Empty {})).await?.credentials)
    }

    pub async fn revoke_credential(&self, name: &tcx_pki::Name) -> Result<()> {
        ask(WHO, self.members.clone().revoke_credential(CredentialName { name: name.to_string() }))
            .await
            .map(drop)
    }
}

fn damaged() -> Refusal {
    refusal!(BadToken, "this is not a whole tcx credential; give all that `tcx credential create` printed")
}

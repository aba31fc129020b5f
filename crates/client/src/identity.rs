//! An enrolled party's keys, and the file that holds them.

mod renewal;

use std::{
    fs::{self, DirBuilder, File},
    io::{ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};
use tcx_layer::{Manifest, OwnerSecret};
use tcx_pki::{
    BoxKey, Chain, Credential, Domain, Name, Peer, Refusal, Result, Role, Secret, SigningKey, Token,
    encoding::{base64, base64_list, from_versions, to_json},
    records::Reader,
    refusal, require,
};
use tempfile::NamedTempFile;
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::enrol::enrol;

const FILE: &str = "identity.json";

/// An owner.
pub struct Identity {
    pub name: Name,
    pub credential: Credential,
    /// The root of every image key and of the log key. Nothing else can open what it sealed.
    pub secret: OwnerSecret,
    /// Those that it had before, which open what was sealed then.
    pub earlier_secrets: Vec<OwnerSecret>,
    pub deploy_address: String,
}

/// A host, and the owner that it acts as in local mode.
pub struct HostIdentity {
    pub credential: Credential,
    pub owner: Identity,
}

/// Version 2 has `earlier_secrets`.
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
    owner_chain: Chain,
    #[serde(with = "base64_list")]
    host_chain: Chain,
    epoch: u32,
    #[serde(with = "base64")]
    secret: Vec<u8>,
    /// In order, up to the epoch before this one.
    #[serde(default, with = "base64_list", skip_serializing_if = "Vec::is_empty")]
    earlier_secrets: Vec<Vec<u8>>,
}

impl Identity {
    pub async fn enrol(token: &Token, dir: &Path) -> Result<Self> {
        Stored::create(token, false, None, dir).await?.owner()
    }

    pub fn load(dir: &Path) -> Result<Self> {
        Stored::read(dir, "tcx enrol TOKEN")?.owner()
    }

    /// The key that opens this owner's logs.
    pub fn log_key(&self) -> BoxKey {
        log_key(&self.secret)
    }

    /// Opens this owner's logs, of every epoch.
    pub fn log_reader(&self) -> Reader {
        let reader = Reader::new(self.credential.domain.clone(), self.name.clone(), self.log_key());
        reader.with_earlier(self.earlier_secrets.iter().map(log_key).collect())
    }

    /// The key of an image that this owner sealed, in any epoch.
    pub fn image_key(&self, manifest: &Manifest) -> Result<Secret> {
        require!(
            self.secret.epoch < OwnerSecret::DELEGATED || manifest.epoch >= OwnerSecret::DELEGATED,
            WrongOwner,
            "the image was sealed with its owner's identity, which no credential can open; seal it with a credential, or unset TCX_CREDENTIAL"
        );
        let mut all = self.secrets().flat_map(|secret| [secret.clone(), secret.delegated()]);
        manifest.key(all.find(|secret| secret.epoch == manifest.epoch).as_ref().unwrap_or(&self.secret))
    }

    /// The present one first.
    pub(crate) fn secrets(&self) -> impl Iterator<Item = &OwnerSecret> {
        [&self.secret].into_iter().chain(&self.earlier_secrets)
    }

    /// What its own certificate says.
    pub fn certified(&self) -> Result<Peer> {
        self.credential.domain.verify_undated(&self.credential.chain, Role::Owner)
    }
}

fn log_key(secret: &OwnerSecret) -> BoxKey {
    BoxKey::from_seed(&log_seed(secret))
}

pub(crate) fn log_seed(OwnerSecret { epoch, secret }: &OwnerSecret) -> Secret {
    secret.derive("tcx v1 logs", &[&epoch.to_be_bytes()])
}

impl HostIdentity {
    pub async fn enrol(token: &Token, dir: &Path) -> Result<Self> {
        Self::enrol_as(token, dir, None).await
    }

    /// A token for several hosts needs `name`, and any other ignores it.
    pub async fn enrol_as(token: &Token, dir: &Path, name: Option<&Name>) -> Result<Self> {
        Stored::create(token, true, name, dir).await?.host()
    }

    pub fn load(dir: &Path) -> Result<Self> {
        Stored::read(dir, "tcx-host enrol TOKEN")?.host()
    }
}

impl Stored {
    /// The file is opened first, so that a token is not spent on keys that cannot be kept.
    async fn create(token: &Token, as_host: bool, name: Option<&Name>, dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        require!(
            !path.exists(),
            NameTaken,
            "{} already holds an identity, whose keys would be lost; move it away, or use another directory",
            path.display()
        );
        let unwritable = |e| io_failure("write", &path, &e);
        DirBuilder::new().recursive(true).mode(0o700).create(dir).map_err(unwritable)?;
        let mut file = NamedTempFile::new_in(dir).map_err(unwritable)?;

        let key = SigningKey::generate();
        let (domain, enrolment) = enrol(token, &key, as_host, name).await?;
        let stored = Self {
            version: 1,
            deploy_address: token.address.clone(),
            root: domain.der().into(),
            key: key.seed().expose().into(),
            owner_chain: enrolment.owner.unwrap_or_default().certificates,
            host_chain: enrolment.host.unwrap_or_default().certificates,
            epoch: 1,
            secret: <Secret>::random().expose().into(),
            earlier_secrets: Vec::new(),
        };
        file.write_all(&Zeroizing::new(to_json(&stored)?)).map_err(unwritable)?;
        file.persist_noclobber(&path)
            .map_err(|e| e.error)
            .and_then(|file| file.sync_all())
            .map_err(unwritable)?;
        File::open(dir).and_then(|dir| dir.sync_all()).map_err(unwritable)?;
        Ok(stored)
    }

    fn read(dir: &Path, cure: &str) -> Result<Self> {
        let path: PathBuf = dir.join(FILE);
        let bytes = fs::read(&path).map(Zeroizing::new).map_err(|e| match e.kind() {
            ErrorKind::NotFound => refusal!(
                Unauthenticated,
                "not enrolled: {} does not exist; get a token from the domain's operator, and run `{cure}`",
                path.display()
            ),
            _ => io_failure("read", &path, &e),
        })?;
        from_versions(&bytes, &path.display().to_string(), 1..=2)
    }

    fn credential(&self, chain: &Chain, role: Role) -> Result<(Name, Credential)> {
        let domain = Domain::from_der(&self.root)?;
        let key = SigningKey::from_seed(Secret::from_slice(&self.key)?);
        let peer = domain.verify_undated(chain, role)?;
        require!(
            peer.key == key.public(),
            BadCertificate,
            "the identity's certificate is for another key; restore the file from a backup"
        );
        Ok((peer.subject.name, Credential { domain, key, chain: chain.clone() }))
    }

    fn owner(&self) -> Result<Identity> {
        let (name, credential) = self.credential(&self.owner_chain, Role::Owner)?;
        let secret = OwnerSecret { epoch: self.epoch, secret: Secret::from_slice(&self.secret)? };
        let earlier = (0..self.epoch).rev().zip(self.earlier_secrets.iter().rev());
        let earlier =
            earlier.map(|(epoch, secret)| Ok(OwnerSecret { epoch, secret: Secret::from_slice(secret)? }));
        let earlier_secrets = earlier.collect::<Result<_>>()?;
        Ok(Identity {
            name,
            credential,
            secret,
            earlier_secrets,
            deploy_address: self.deploy_address.clone(),
        })
    }

    fn host(&self) -> Result<HostIdentity> {
        Ok(HostIdentity {
            credential: self.credential(&self.host_chain, Role::Host)?.1,
            owner: self.owner()?,
        })
    }
}

fn io_failure(verb: &str, path: &Path, error: &std::io::Error) -> Refusal {
    refusal!(Internal, "cannot {verb} {}: {error}", path.display())
}

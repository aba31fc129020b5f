//! The domains that this host is in. Each has an identity, a connection and a Root VM of its own.
//!
//! Only the first has local mode, remote mode and the warm pool.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use tcx_client::HostIdentity;
use tcx_pki::{Credential, Digest, Result, refusal, require};
use tcx_proto::{common::selector::Stored, deploy::Location, optional_digest};

use crate::{config::Config, deploy::DeployLink, root_vm::RootVm, vm::Record};

/// After this, a VM is launched for no grant, and its bind says what is wrong.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Membership {
    pub credential: Credential,
    pub deploy: DeployLink,
    pub root_vm: RootVm,
    /// Its id, unless it is the first.
    pub further: Option<Digest>,
    /// Holds its identity, its Root VM and its owners' volumes.
    pub dir: PathBuf,
}

/// There is at least one.
pub struct Domains(Vec<Arc<Membership>>);

pub fn directory(config: &Config, domain: Digest) -> PathBuf {
    config.state_dir.join("domains").join(domain.short())
}

/// Of each further domain that it is or was in.
pub fn directories(config: &Config) -> Vec<PathBuf> {
    let entries = fs::read_dir(config.state_dir.join("domains")).into_iter().flatten().flatten();
    let mut all: Vec<_> = entries.map(|entry| entry.path()).collect();
    all.sort();
    all
}

pub fn is_joined(dir: &Path) -> bool {
    dir.join("identity/identity.json").exists()
}

impl Membership {
    pub fn new(credential: Credential, address: String, dir: PathBuf, is_first: bool) -> Self {
        let further = (!is_first).then(|| credential.domain.id());
        Self {
            deploy: DeployLink::new(address, credential.clone()),
            root_vm: RootVm::default(),
            credential,
            further,
            dir,
        }
    }

    pub fn id(&self) -> Digest {
        self.credential.domain.id()
    }

    pub fn root_vm_name(&self) -> String {
        self.further.map_or_else(|| "root-vm".into(), |id| format!("root-vm-{}", id.short()))
    }

    async fn locate(&self, grant: &Stored) -> Option<Location> {
        let asked = self
            .deploy
            .relay(grant.clone(), |mut deploy, grant| async move { deploy.rpc.locate(grant).await });
        tokio::time::timeout(PATIENCE, asked).await.ok()?.ok()
    }
}

impl From<Membership> for Domains {
    fn from(first: Membership) -> Self {
        Self(vec![Arc::new(first)])
    }
}

impl Domains {
    pub fn load(config: &Config) -> Result<Self> {
        let load = |dir: PathBuf| {
            let (HostIdentity { credential, owner }, is_first) =
                (HostIdentity::load(&dir.join("identity"))?, dir == config.state_dir);
            Ok(Arc::new(Membership::new(credential, owner.deploy_address, dir, is_first)))
        };
        let further = directories(config).into_iter().filter(|dir| is_joined(dir));
        [config.state_dir.clone()].into_iter().chain(further).map(load).collect::<Result<_>>().map(Self)
    }

    pub fn first(&self) -> &Arc<Membership> {
        &self.0[0]
    }

    pub fn all(&self) -> &[Arc<Membership>] {
        &self.0
    }

    pub fn of(&self, record: &Record) -> Result<&Arc<Membership>> {
        let found = self.0.iter().find(|domain| domain.further == record.domain);
        found.ok_or_else(|| refusal!(WrongDomain, "this host has left the domain of VM {}", record.id))
    }

    /// By the beginning of its id.
    pub fn named(&self, id: &str) -> Result<&Arc<Membership>> {
        let found = self.0.iter().find(|domain| id.len() >= 12 && domain.id().to_string().starts_with(id));
        found.ok_or_else(|| {
            refusal!(WrongDomain, "this host is in no domain {id:.64}; give at least 12 hex digits of one that `tcx-host domain ls` shows")
        })
    }

    /// Whether a container could start in any of them: one vendor must not take a node from another.
    pub fn readiness(&self) -> Result<()> {
        self.0
            .iter()
            .map(|domain| domain.root_vm.readiness())
            .find(Result::is_ok)
            .unwrap_or_else(|| self.first().root_vm.readiness())
    }

    /// The domain of a VM for `grant`, and the grant that its launch data are to commit to. A wrong answer
    /// releases nothing, as only the grant's own domain can bind to it.
    pub async fn place(&self, grant: &Stored, named: &str) -> Result<(&Membership, Option<Digest>)> {
        let asked = match (named, optional_digest(&grant.domain)?) {
            ("", None) => self.0.iter().collect(),
            ("", Some(images)) => {
                vec![self.0.iter().find(|domain| domain.id() == images).unwrap_or(self.first())]
            }
            _ => vec![self.named(named)?],
        };
        let answers = join_all(asked.iter().map(|domain| domain.locate(grant))).await;
        choose(&answers, &grant.grant).map(|(index, pinned)| (&**asked[index], pinned))
    }
}

/// Among the `answers` of the domains that were asked, of which there is at least one.
fn choose(answers: &[Option<Location>], grant: &str) -> Result<(usize, Option<Digest>)> {
    let known = answers
        .iter()
        .enumerate()
        .filter_map(|(index, answer)| Some((index, answer.as_ref().filter(|own| own.is_known)?)));
    match known.collect::<Vec<_>>()[..] {
        [(index, answer)] => Ok((index, optional_digest(&answer.pinned_grant)?)),
        [] => {
            // An older service cannot say, and one that is away fails the start with its own reason.
            let silent = answers.iter().position(Option::is_none);
            require!(
                answers.len() == 1 || silent.is_some(),
                NoGrant,
                "none of this host's domains has grant {grant:.12}; join its owner's with `tcx-host domain add`"
            );
            Ok((silent.unwrap_or(0), None))
        }
        _ => Err(refusal!(
            AmbiguousGrant,
            "several of this host's domains claim grant {grant:.12}; name its own with the annotation io.tcx.domain"
        )),
    }
}

#[cfg(test)]
mod tests {
    use tcx_pki::Code;

    use super::*;

    #[test]
    fn a_grant_goes_to_the_one_domain_that_has_it_or_may_have_it() {
        let (no, yes) =
            (Some(Location::default()), Some(Location { is_known: true, pinned_grant: vec![1; 32] }));
        for (answers, expected) in [
            (vec![None, no.clone(), yes.clone()], Ok((2, Some(Digest([1; 32]))))),
            (vec![no.clone(), None], Ok((1, None))),
            (vec![no.clone()], Ok((0, None))),
            (vec![no.clone(), no], Err(Code::NoGrant)),
            (vec![yes.clone(), yes], Err(Code::AmbiguousGrant)),
        ] {
            assert_eq!(choose(&answers, "a").map_err(|refusal| refusal.code), expected);
        }
    }
}

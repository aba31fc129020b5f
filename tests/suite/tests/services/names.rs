//! Names at the Deploy Service, for a VM that its owner has taken over.

use std::time::Duration;

use tcx_client::Deploy;
use tcx_guest::Guest;
use tcx_pki::{Code, Credential, Registration, Result, Role, Subject, Time, Validity};
use tcx_proto::{common::Signed, deploy::NameQuery};
use tcx_transport::ask;

use crate::world::{Host, Scene, refused};

struct Named {
    scene: Scene,
    guest: Guest,
    receipt: Vec<u8>,
    host: Deploy,
}

impl Named {
    async fn new() -> Self {
        let scene = Scene::with(|terms| terms.network.add("name", "db").unwrap()).await;
        let (guest, receipt) = scene.taken_over().await;
        Self { guest, receipt, host: scene.host.agent_launch().relays.deploy, scene }
    }

    fn credential(&self) -> Credential {
        self.guest.certified().unwrap().0
    }

    fn registration(&self, name: &str, addresses: usize) -> Registration {
        let addresses = vec!["192.0.2.1:1".parse().unwrap(); addresses];
        Registration {
            version: 1,
            name: name.parse().unwrap(),
            addresses,
            unix_millis: self.scene.world.now().0 * 1000,
        }
    }

    async fn register(&self, registration: &Registration) -> Result<()> {
        let envelope = self.credential().sign(registration)?;
        ask("", self.host.directory.clone().register(Signed { envelope })).await.map(drop)
    }

    async fn holders(&self, owner: &str) -> usize {
        look_up(&self.host, owner, "db").await.unwrap()
    }
}

async fn look_up(deploy: &Deploy, owner: &str, name: &str) -> Result<usize> {
    let query = NameQuery { owner: owner.into(), name: name.into() };
    Ok(ask("", deploy.directory.clone().look_up(query)).await?.holders.len())
}

#[tokio::test]
async fn a_name_goes_with_its_lease_or_its_withdrawal_and_is_not_played_back() {
    let named = Named::new().await;
    let (world, first) = (&named.scene.world, named.registration("db", 1));
    named.register(&first).await.unwrap();
    assert_eq!([named.holders("alice").await, named.holders("bob").await], [1, 0]);
    world.pass(Duration::from_secs(31));
    named.register(&first).await.unwrap();
    assert_eq!(named.holders("alice").await, 0);

    let second = named.registration("db", 1);
    named.register(&second).await.unwrap();
    assert_eq!(named.holders("alice").await, 1);
    world.pass(Duration::from_secs(1));
    named.register(&named.registration("db", 0)).await.unwrap();
    named.register(&second).await.unwrap();
    assert_eq!(named.holders("alice").await, 0);
    world.pass(Duration::from_secs(61));
    refused(named.register(&second).await, Code::ReplayedEvidence, "held back");
}

#[tokio::test]
async fn only_a_granted_name_on_a_valid_host_is_kept_and_only_its_owner_lists_it() {
    let named = Named::new().await;
    let world = &named.scene.world;
    refused(named.register(&named.registration("web", 1)).await, Code::NotGranted, "the name web");
    refused(named.register(&named.registration("db", 9)).await, Code::Malformed, "too many");
    named.register(&named.registration("db", 1)).await.unwrap();

    let (alice, bob) =
        (named.scene.alice.deploy().await.unwrap(), world.owner("bob").await.deploy().await.unwrap());
    assert_eq!(look_up(&alice, "alice", "").await, Ok(1));
    refused(look_up(&bob, "alice", "").await, Code::WrongOwner, "only owner alice");
    refused(look_up(&bob, "alice", "db").await, Code::WrongRole, "a host");
    refused(look_up(&named.host, "alice", "").await, Code::WrongRole, "an owner");

    world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(named.register(&named.registration("db", 1)).await, Code::InvalidRootVm, "revoked");
}

#[tokio::test]
async fn a_receipt_counts_only_for_its_own_key_under_its_own_hosts_root_vm() {
    let named = Named::new().await;
    let (own, other_host) = (named.credential(), Host::start(&named.scene.world, "two").await);
    let judge = |root_vm: &Credential, key| {
        let always = Validity { from: Time(0), until: Time(u32::MAX.into()) };
        let chain = root_vm.issue(&Subject::new(Role::Vm, "a".parse().unwrap()), key, always).unwrap();
        own.domain.workload(own.domain.verify_undated(&chain, Role::Vm).unwrap(), Vec::new(), &named.receipt)
    };
    let (home, away) = (named.scene.host.root_vm_credential().await, other_host.root_vm_credential().await);
    assert_eq!(judge(&home, own.key.public()).unwrap().to_string(), "alice/db on one");
    refused(judge(&home, away.key.public()), Code::BadEvidence, "another VM's receipt");
    refused(judge(&away, own.key.public()), Code::WrongHost, "another host's Root VM");
}

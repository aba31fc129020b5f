//! What an owner checks of a remote host's VM, before it sends a key.

use tcx_client::Identity;
use tcx_pki::{Code, Digest, Result};
use tcx_policy::{ContainerRequest, Policy};
use tcx_proto::{
    agent::{Configure, Interface, Open, Prefix, request::Call},
    common::{Selector, selector::Choice},
};

use crate::world::{Scene, Vm, refused};

/// A one-off grant for `host` to run `command`, and its id.
fn one_off(owner: &Identity, host: &str, command: &str) -> (Selector, Digest) {
    let request = ContainerRequest { args: vec![command.into()], ..ContainerRequest::default() };
    let made = owner
        .one_off_on(
            Some(&host.parse().unwrap()),
            &Default::default(),
            [].into_iter().collect(),
            request,
            None,
        )
        .unwrap();
    let Some(Choice::OneOff(grant)) = &made.selector.choice else { panic!("a stored grant") };
    let id = Policy::open(&owner.credential.domain, grant).unwrap().id();
    (made.selector, id)
}

async fn bound(scene: &Scene, owner: &Identity, selector: Selector) -> Result<Vm> {
    let vm = scene.host.vm().await;
    vm.over_tls(&owner.credential, true).await.bind(selector).await.map(|_| vm)
}

async fn confirm(owner: &Identity, shown: &Vm, met: &Vm, grant: Digest) -> Result<()> {
    let key = met.agent.certify().await.map_or(Digest([0; 32]), |peer| peer.key.id());
    owner.confirm_bind(shown.owners_port(), &owner.deploy().await.unwrap(), key, grant).await
}

#[tokio::test]
async fn only_the_vm_that_was_met_and_bound_to_this_grant_is_confirmed() {
    let scene = Scene::new().await;
    let (alice, bob) = (&scene.alice, scene.world.owner("bob").await);
    let (selector, grant) = one_off(alice, "one", "a");
    let own = bound(&scene, alice, selector).await.unwrap();
    confirm(alice, &own, &own, grant).await.unwrap();

    let unbound = scene.host.vm().await;
    let bobs = bound(&scene, &bob, one_off(&bob, "one", "a").0).await.unwrap();
    let earlier = bound(&scene, alice, one_off(alice, "one", "b").0).await.unwrap();
    for (shown, met, words) in [
        (&unbound, &unbound, "not bound"),
        (&bobs, &bobs, "bound to owner bob"),
        (&earlier, &earlier, "bound to grant"),
        (&own, &bobs, "led to another"),
    ] {
        refused(confirm(alice, shown, met, grant).await, Code::BadEvidence, words);
    }

    let hosts_own = &scene.host.identity.owner;
    let (selector, local_grant) = one_off(hosts_own, "one", "a");
    let local = bound(&scene, hosts_own, selector).await.unwrap();
    refused(confirm(hosts_own, &local, &local, local_grant).await, Code::WrongOwner, "local mode");

    scene.world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(confirm(alice, &own, &own, grant).await, Code::BadEvidence, "revoked");
}

#[tokio::test]
async fn a_vm_of_another_host_than_the_chosen_one_is_not_bound() {
    let scene = Scene::new().await;
    refused(
        bound(&scene, &scene.alice, one_off(&scene.alice, "two", "a").0).await,
        Code::WrongHost,
        "(hosts)",
    );
}

#[tokio::test]
async fn the_frames_are_the_owners_and_never_go_back_to_the_card() {
    let scene = Scene::new().await;
    let vm = bound(&scene, &scene.alice, one_off(&scene.alice, "one", "a").0).await.unwrap();
    let mut owner = vm.over_tls(&scene.alice.credential, true).await;
    let frames = Open { frames: true, ..Open::default() };
    owner.call(Call::Configure(Configure { tunnelled: true, ..Configure::default() })).await.unwrap();
    refused(vm.as_host().await.open(frames.clone()).await, Code::NotGranted, "only the VM's owner");
    owner.open(frames).await.unwrap();
    refused(owner.call(Call::Configure(Configure::default())).await, Code::OutOfOrder, "another card");
}

#[tokio::test]
async fn the_hosts_address_is_none_of_the_sandboxs_own() {
    let scene = Scene::new().await;
    let vm = bound(&scene, &scene.alice, one_off(&scene.alice, "one", "a").0).await.unwrap();
    let mut owner = vm.over_tls(&scene.alice.credential, true).await;
    let addresses = vec![Prefix { address: vec![172, 17, 0, 2], length: 16 }];
    let with = |address: [u8; 4], tunnelled| {
        let interfaces = vec![Interface { addresses: addresses.clone(), ..Interface::default() }];
        Call::Configure(Configure {
            tunnelled,
            interfaces,
            host_address: address.into(),
            ..Configure::default()
        })
    };
    refused(owner.call(with([172, 17, 9, 9], true)).await, Code::NotGranted, "own networks");
    refused(owner.call(with([127, 0, 0, 1], true)).await, Code::Malformed, "cannot be");
    refused(owner.call(with([172, 18, 0, 2], false)).await, Code::Malformed, "cannot be");
    owner.call(with([172, 18, 0, 2], true)).await.unwrap();
    refused(owner.call(with([172, 18, 0, 3], true)).await, Code::OutOfOrder, "another card");
}

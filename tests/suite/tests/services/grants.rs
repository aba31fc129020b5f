//! Which grant a VM gets, and what owners can do to grants.

use tcx_client::Deploy;
use tcx_pki::{Code, Digest, Secret};
use tcx_policy::Grant;
use tcx_proto::{
    common::Signed,
    deploy::{PutGrantRequest, put_grant_request},
};
use tcx_transport::ask;

use crate::world::{HOUR, Image, Scene, World, refused};

#[tokio::test]
async fn with_no_grant_the_message_says_how_to_make_one() {
    let scene = Scene::new().await;
    refused(scene.bind(Image::of(&scene.alice).selector(None)).await, Code::NoGrant, "`tcx grant IMAGE`");
    refused(
        scene.bind(scene.image.selector(Some(Digest([0; 32])))).await,
        Code::NoGrant,
        "`tcx grant IMAGE`",
    );
    let foreign = Image::of(&World::new().await.owner("alice").await);
    refused(scene.bind(foreign.selector(None)).await, Code::WrongDomain, "another domain");
}

#[tokio::test]
async fn a_revoked_grant_starts_nothing_until_it_is_made_again() {
    let scene = Scene::new().await;
    let (running, deploy, id) =
        (scene.running().await, scene.alice.deploy().await.unwrap(), scene.grant.short());
    deploy.revoke_grant(&id).await.unwrap();
    for grant in [None, Some(scene.grant)] {
        refused(scene.bind(scene.image.selector(grant)).await, Code::RevokedGrant, &id);
    }
    refused(scene.alice.renew_grant(&deploy, &id, None).await, Code::RevokedGrant, "make it again");
    running.agent.certify().await.unwrap();

    assert_eq!(scene.image.grant(&scene.alice, None, |_| {}).await, scene.grant);
    scene.running().await;
    assert_eq!(deploy.grant(&id).await.unwrap().binds, 2);
}

#[tokio::test]
async fn a_grant_expires_by_the_services_clock_and_a_renewal_keeps_its_id() {
    let scene = Scene::new().await;
    let (deploy, id) = (scene.alice.deploy().await.unwrap(), scene.grant.short());
    let renew = async |expires| scene.alice.renew_grant(&deploy, &id, Some(expires)).await;
    assert_eq!(renew(scene.world.now().plus(HOUR)).await.unwrap(), scene.grant);
    scene.running().await;

    // The guests have not heard of this.
    let vm = scene.host.vm().await;
    scene.world.pass(HOUR);
    refused(vm.as_host().await.bind(scene.image.selector(None)).await, Code::ExpiredGrant, "tcx grant renew");
    assert_eq!(scene.world.binds(), 1);
    refused(renew(scene.world.now()).await, Code::ExpiredGrant, "later expiry");
    renew(scene.world.now().plus(HOUR)).await.unwrap();
    scene.running().await;
}

#[tokio::test]
async fn a_grant_can_name_its_hosts() {
    let scene = Scene::with(|terms| terms.hosts = Some(["two".parse().unwrap()].into())).await;
    refused(scene.bind(scene.image.selector(None)).await, Code::WrongHost, "not good for host one");
    scene.image.grant(&scene.alice, None, |terms| terms.hosts = Some(["one".parse().unwrap()].into())).await;
    scene.running().await;
}

#[tokio::test]
async fn of_several_grants_the_host_must_name_one_of_the_image() {
    let scene = Scene::new().await;
    let second = scene.image.grant(&scene.alice, None, |terms| terms.containers[0].stdin = true).await;
    refused(scene.bind(scene.image.selector(None)).await, Code::AmbiguousGrant, "io.tcx.grant");
    let bound = scene.host.vm().await.as_host().await.bind(scene.image.selector(Some(second))).await.unwrap();
    assert_eq!((bound.grant, &*bound.owner, &*bound.mode), (second.to_string(), "alice", "granted"));

    let elsewhere = Image::of(&scene.alice).grant(&scene.alice, None, |_| {}).await;
    refused(scene.bind(scene.image.selector(Some(elsewhere))).await, Code::WrongImage, "another image");
}

#[tokio::test]
async fn replacing_is_all_or_nothing() {
    let scene = Scene::new().await;
    let (deploy, mut terms) = (scene.alice.deploy().await.unwrap(), scene.image.terms(&scene.alice));
    terms.containers[0].args = vec!["next".into()];
    let replace =
        async |old: &str| scene.alice.put_grant(&deploy, &terms, None, &scene.image.sealed, Some(old)).await;
    refused(replace("0123456789ab").await, Code::NoGrant, "tcx grant ls");
    assert_eq!(deploy.grants().await.unwrap().len(), 1);
    let new = replace(&scene.grant.short()).await.unwrap();
    assert_eq!(replace(&new.short()).await.unwrap(), new);
    assert!(scene.running().await.machine.take().contains(&"create next with 2 keys".into()));
}

#[tokio::test]
async fn another_owner_gets_nothing_of_a_grant_or_its_image() {
    let scene = Scene::new().await;
    let mallory = scene.world.owner("mallory").await;
    let deploy = mallory.deploy().await.unwrap();
    assert!(deploy.grants().await.unwrap().is_empty());
    refused(deploy.revoke_grant(&scene.grant.short()).await, Code::NoGrant, "you have no grant");

    refused(
        mallory.own_image(scene.image.manifest.clone(), "app".into()),
        Code::WrongOwner,
        "only its owner can grant it",
    );
    refused(deploy.revoke_grant("").await, Code::Malformed, "first 12 hex digits");

    let own = Image::of(&mallory).grant(&mallory, None, |_| {}).await;
    refused(scene.bind(scene.image.selector(Some(own))).await, Code::WrongOwner, "another owner's");

    let terms = scene.image.terms(&mallory);
    refused(
        mallory.put_grant(&deploy, &terms, None, &scene.image.sealed, None).await,
        Code::WrongOwner,
        "sealed by owner alice",
    );
    refused(
        mallory.put_grant(&deploy, &terms, None, &[], None).await,
        Code::WrongImage,
        "not those that it names",
    );
    let in_her_name = scene.image.terms(&scene.alice);
    refused(
        mallory.put_grant(&deploy, &in_her_name, None, &scene.image.sealed, None).await,
        Code::WrongOwner,
        "mallory signed it",
    );
    let envelope = scene.alice.credential.sign(&Grant::new(&in_her_name, None).unwrap()).unwrap();
    refused(
        ask("", deploy.rpc.clone().renew_grant(Signed { envelope })).await,
        Code::WrongOwner,
        "signed by owner alice",
    );

    let host = Deploy::connect(&scene.world.address, &scene.host.identity.credential).await.unwrap();
    refused(host.grants().await, Code::WrongRole, "a host");
}

#[tokio::test]
async fn a_wrong_key_is_refused_when_it_is_stored() {
    let scene = Scene::new().await;
    let grant =
        scene.alice.credential.sign(&Grant::new(&scene.image.terms(&scene.alice), None).unwrap()).unwrap();
    let image = put_grant_request::Image {
        manifest: scene.image.manifest.clone(),
        key: Some((&Secret::random()).into()),
        reference: String::new(),
    };
    let request = PutGrantRequest { grant, images: vec![image], replaces: String::new() };
    refused(
        ask("", scene.alice.deploy().await.unwrap().rpc.put_grant(request)).await,
        Code::WrongImage,
        "does not open",
    );
    scene.running().await;
}

#[tokio::test]
async fn keys_and_grants_are_encrypted_at_rest() {
    let scene = Scene::new().await;
    let stored = scene.world.database.bytes().await;
    let holds = |bytes: &[u8]| stored.windows(bytes.len()).any(|window| window == bytes);
    assert!(holds(scene.grant.to_string().as_bytes()));
    assert!(!holds(scene.image.key.expose()));
    assert!(!holds(b"\"payload\"") && !holds(b"\"seed\""));
}

#[tokio::test]
async fn a_long_list_comes_whole() {
    let scene = Scene::new().await;
    let (deploy, other) = (scene.alice.deploy().await.unwrap(), Image::of(&scene.alice));
    for most in 1..=30 {
        other.grant(&scene.alice, None, |terms| terms.max_binds = Some(most)).await;
    }
    assert_eq!(
        (deploy.grants().await.unwrap().len(), deploy.grants_of(other.id).await.unwrap().len()),
        (31, 30)
    );
}

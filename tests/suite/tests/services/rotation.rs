//! Replacing an owner's key and the domain's intermediates, and keeping the root key offline.

use std::{fs, path::Path, sync::Arc, time::SystemTime};

use tcx_client::{Deploy, HostIdentity, Identity};
use tcx_deploy::{Founding, MasterKey, Member, Service};
use tcx_pki::{
    Code, Credential, Result, Role, SigningKey, Subject, Token, Validity,
    records::{Event, Output},
};
use tcx_policy::{ContainerRequest, Logs};
use tcx_proto::{
    agent::{Stdio, request::Call},
    common::Empty,
    deploy::{ReissueRequest, members_client::MembersClient},
};
use tcx_transport::{ask, channel, tls};

use crate::world::{Database, HOUR, Host, Image, SECRET, Scene, Vm, World, refused, serve};

async fn grants(owner: &Identity) -> Result<usize> {
    Ok(owner.deploy().await?.grants().await?.len())
}

async fn rotate(scene: &Scene) -> Identity {
    Identity::rotate(&scene.world.dir.path().join("alice")).await.unwrap()
}

async fn as_owner(vm: &Vm, owner: &Identity) -> Result<()> {
    vm.over_tls(&owner.credential, true).await.call(Call::ListChannels(Empty {})).await.map(drop)
}

async fn bind_one_off(host: &Host, owner: &Identity) -> Result<()> {
    let request = ContainerRequest { args: vec!["true".into()], ..Default::default() };
    let selector = owner.one_off(Vec::new(), request, None).unwrap().selector;
    host.vm().await.over_tls(&owner.credential, true).await.bind(selector).await.map(drop)
}

/// Asks for a certificate for `key`, with `prover`'s signature.
async fn reissue(address: &str, own: &Credential, key: &SigningKey, prover: &SigningKey) -> Result<()> {
    let io = tokio::net::TcpStream::connect(address).await.unwrap();
    let server = tls::Server { domain: own.domain.id(), role: Role::Service, now: None };
    let tls = tls::connect(io, server, Some(own)).await?;
    let request = ReissueRequest {
        key: key.public().0.into(),
        proof: prover.sign(Token::PROOF_KIND, &tls.session.binding),
    };
    ask("", MembersClient::new(channel(tls.io).await?).reissue(request)).await.map(drop)
}

fn copy_identity(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    fs::copy(from.join("identity.json"), to.join("identity.json")).unwrap();
}

#[tokio::test]
async fn after_an_owners_rotation_old_images_grants_and_logs_still_open() {
    let scene = Scene::new().await;
    let logged = Image::of(&scene.alice);
    logged.grant(&scene.alice, None, |terms| terms.logs = Logs::Owner(scene.alice.log_key().public())).await;
    let running = scene.running().await;
    rotate(&scene).await;
    let alice = rotate(&scene).await;
    assert_eq!(alice.secret.epoch, 3);
    assert_ne!(alice.log_key().public(), scene.alice.log_key().public());
    as_owner(&running, &alice).await.unwrap();

    let mut host = scene.bind(logged.selector(None)).await.unwrap().as_host().await;
    host.create(&logged.manifest, 2, &Default::default()).await.unwrap();
    let mut reader = Identity::load(&scene.world.dir.path().join("alice")).unwrap().log_reader();
    let events: Vec<_> =
        host.read(Stdio::Stdout).await.unwrap().lines().flat_map(|line| reader.line(line)).collect();
    assert!(
        matches!(&events[..], [_, Event::Data(Output::Stdout, data)] if data.ends_with(SECRET.as_bytes())),
        "{events:?}"
    );

    let sealed = [alice.own_image(scene.image.manifest.clone(), "app".into()).unwrap()];
    let again =
        Image { sealed, manifest: scene.image.manifest.clone(), key: scene.image.key.clone(), ..scene.image };
    let grant = again.grant(&alice, None, |terms| terms.max_binds = Some(1)).await;
    let mut host = scene.bind(again.selector(Some(grant))).await.unwrap().as_host().await;
    host.create(&again.manifest, 2, &Default::default()).await.unwrap();
    alice.open_own(&again.manifest).unwrap();
    refused(scene.alice.own_image(Image::of(&alice).manifest, "new".into()), Code::WrongOwner, "epoch 3");
}

#[tokio::test]
async fn a_retired_key_is_refused_by_the_service_and_by_new_vms() {
    let scene = Scene::new().await;
    let (old, open) = (&scene.alice, scene.alice.deploy().await.unwrap());
    copy_identity(&scene.world.dir.path().join("alice"), &scene.world.dir.path().join("stolen"));
    let new = rotate(&scene).await;
    refused(open.grants().await, Code::RetiredKey, "has been replaced");
    refused(bind_one_off(&scene.host, old).await, Code::RetiredKey, "has been replaced");
    refused(
        Identity::rotate(&scene.world.dir.path().join("stolen")).await,
        Code::RetiredKey,
        "has been replaced",
    );
    refused(
        Identity::renew(&scene.world.dir.path().join("stolen")).await,
        Code::RetiredKey,
        "has been replaced",
    );
    let back = &old.credential.key;
    refused(
        reissue(&scene.world.address, &new.credential, back, back).await,
        Code::RetiredKey,
        "retired already",
    );
    let vm = scene.running().await;
    refused(as_owner(&vm, old).await, Code::RetiredKey, "has been replaced");

    as_owner(&vm, &new).await.unwrap();
    bind_one_off(&scene.host, &new).await.unwrap();
    assert_eq!(grants(&new).await.unwrap(), 1);
}

#[tokio::test]
async fn a_rotation_whose_answer_was_lost_is_run_again() {
    let scene = Scene::new().await;
    let (dir, next) = (scene.world.dir.path().join("alice"), SigningKey::generate());
    fs::write(dir.join("next-key-1"), next.seed().expose()).unwrap();
    reissue(&scene.world.address, &scene.alice.credential, &next, &next).await.unwrap();
    refused(grants(&scene.alice).await, Code::RetiredKey, "run it again");
    let alice = rotate(&scene).await;
    assert_eq!((alice.credential.key.public(), grants(&alice).await.unwrap()), (next.public(), 1));

    // As if it had ended just before it removed the file.
    fs::write(dir.join("next-key-1"), next.seed().expose()).unwrap();
    assert_ne!(rotate(&scene).await.credential.key.public(), next.public());
    assert_eq!(fs::read_dir(dir).unwrap().count(), 1);
}

#[tokio::test]
async fn nobody_is_certified_for_anothers_key_and_a_host_keeps_its_own() {
    let scene = Scene::new().await;
    let (world, key, alice) = (&scene.world, SigningKey::generate(), &scene.alice.credential);
    refused(reissue(&world.address, alice, &key, &alice.key).await, Code::BadSignature, "");
    let HostIdentity { credential: host, owner } = &scene.host.identity;
    refused(reissue(&world.address, host, &key, &key).await, Code::WrongRole, "a host keeps its key");
    refused(reissue(&world.address, &owner.credential, &key, &key).await, Code::WrongRole, "tcx-host renew");
    world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(reissue(&world.address, host, &host.key, &host.key).await, Code::RevokedHost, "revoked");
}

#[tokio::test]
async fn after_the_intermediates_rotation_old_images_run_and_members_move_over() {
    let scene = Scene::new().await;
    let (world, dir) = (&scene.world, scene.world.dir.path());
    let second = HostIdentity::enrol(&world.token(Member::Host, "two"), &dir.join("two")).await.unwrap();
    let behind = || world.service.authority_state().unwrap().behind;
    refused(world.service.retire_intermediates(true), Code::NotFound, "comes first");
    world.service.rotate_intermediates(None).unwrap();
    let running = scene.running().await;
    scene.host.root_vm_launch().root_vm().await.unwrap();
    assert_eq!(grants(&scene.alice).await.unwrap(), 1);
    assert_eq!(behind().unwrap(), ["owner alice", "host one", "host two"]);
    refused(world.service.retire_intermediates(false), Code::OutOfOrder, "owner alice, host one");

    let (new_host, bob) = (Host::start(world, "three").await, world.owner("bob").await);
    let renewed = HostIdentity::renew(&dir.join("two")).await.unwrap();
    assert_eq!(behind().unwrap(), ["owner alice", "host one", "host two"]);
    let waiting = scene.host.vm().await;
    world.service.retire_intermediates(true).unwrap();
    assert_eq!(behind(), None);
    refused(grants(&scene.alice).await, Code::RetiredKey, "tcx identity renew");
    refused(bind_one_off(&new_host, &scene.alice).await, Code::RetiredKey, "tcx identity renew");
    refused(
        waiting.as_host().await.bind(scene.image.selector(None)).await,
        Code::RetiredKey,
        "tcx-host renew",
    );
    let time =
        async |host: &HostIdentity| Deploy::connect(&world.address, &host.credential).await?.now().await;
    refused(time(&second).await, Code::RetiredKey, "tcx-host renew");
    time(&renewed).await.unwrap();
    let mut old_voucher = new_host.root_vm_launch();
    old_voucher.relays.credential = second.credential.clone();
    refused(old_voucher.root_vm().await, Code::RetiredKey, "tcx-host renew");

    let alice = Identity::renew(&dir.join("alice")).await.unwrap();
    assert_eq!((grants(&alice).await.unwrap(), grants(&bob).await.unwrap()), (1, 0));
    as_owner(&running, &alice).await.unwrap();
    let mut host = new_host.vm().await.as_host().await;
    host.bind(scene.image.selector(None)).await.unwrap();
    host.create(&scene.image.manifest, 2, &Default::default()).await.unwrap();
}

#[tokio::test]
async fn a_rotation_ends_without_force_once_all_have_renewed() {
    let world = World::new().await;
    world.owner("alice").await;
    world.service.rotate_intermediates(None).unwrap();
    Host::start(&world, "one").await;
    Identity::renew(&world.dir.path().join("alice")).await.unwrap();
    world.service.retire_intermediates(false).unwrap();
}

#[tokio::test]
async fn the_keys_of_earlier_intermediates_give_no_way_back_in() {
    let scene = Scene::new().await;
    let world = &scene.world;
    let (old_service, old_ca) = (world.service_credential(), world.stored_credential(2));
    world.service.rotate_intermediates(None).unwrap();
    let validity = Validity { from: world.now().minus(HOUR), until: world.now().plus(HOUR) };
    let forged = old_ca.delegate(&Subject::new(Role::Owner, scene.alice.name.clone()), validity).unwrap();
    refused(
        reissue(&world.address, &forged, &forged.key, &forged.key).await,
        Code::RetiredKey,
        "another key on record",
    );

    let alice = Identity::renew(&world.dir.path().join("alice")).await.unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, now) = (listener.local_addr().unwrap().to_string(), world.now());
    tokio::spawn(async move {
        tls::accept(listener.accept().await.unwrap().0, &old_service, now).await.map(drop)
    });
    refused(Deploy::connect(&address, &alice.credential).await, Code::RetiredKey, "has replaced");
}

#[tokio::test]
async fn a_replica_follows_a_rotation() {
    let world = World::new().await;
    let address = serve(world.replica()).await;
    world.service.rotate_intermediates(None).unwrap();
    let alice = world.owner("alice").await;
    for _ in 0..600 {
        if let Ok(deploy) = Deploy::connect(&address, &alice.credential).await {
            return assert_eq!(deploy.grants().await.unwrap().len(), 0);
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    panic!("it still shows its old key");
}

#[tokio::test]
async fn an_offline_root_key_is_needed_for_a_rotation_and_is_never_stored() {
    let (scene, other) = (Scene::new().await, World::new().await);
    let (service, file) = (&scene.world.service, scene.world.dir.path().join("root.key"));
    refused(
        service.take_root_key(&scene.world.dir.path().join("master.key")),
        Code::Internal,
        "name a new file",
    );
    assert!(service.authority_state().unwrap().has_root_key);
    service.take_root_key(&file).unwrap();
    refused(service.take_root_key(&file), Code::NotFound, "offline already");
    scene.running().await;

    other.service.take_root_key(&other.dir.path().join("root.key")).unwrap();
    refused(service.rotate_intermediates(None), Code::NotFound, "--root-key");
    refused(
        service.rotate_intermediates(Some(&other.dir.path().join("root.key"))),
        Code::WrongDomain,
        "another domain's",
    );
    service.rotate_intermediates(Some(&file)).unwrap();
    assert!(!scene.world.replica().authority_state().unwrap().has_root_key);
    scene.running().await;
}

#[tokio::test]
async fn a_domain_can_begin_with_its_root_key_offline_and_on_one_machine() {
    let (database, dir) = (Database::new().await, tempfile::tempdir().unwrap());
    let (first, second) = (dir.path().join("first"), dir.path().join("second"));
    let found = |root_key| {
        let founding =
            Founding { address: "a:1", allow_sim: false, is_on_one_machine: true, root_key: Some(root_key) };
        Service::found(database.open(), MasterKey::generate(), Arc::new(SystemTime::now), founding)
    };
    let service = found(&first).unwrap();
    assert!(!service.authority_state().unwrap().has_root_key);
    assert!(service.domain().is_on_one_machine() && !World::new().await.service.domain().is_on_one_machine());
    service.rotate_intermediates(Some(&first)).unwrap();
    refused(found(&second), Code::NameTaken, "exists here already");
    assert!(!second.exists());
}

#[tokio::test]
async fn the_vm_of_a_retired_keys_one_off_grant_gets_nothing_more() {
    let (scene, mut network) = (Scene::new().await, tcx_policy::network::Network::default());
    network.add("key-service", "true").unwrap();
    let request = ContainerRequest { args: vec!["a".into()], ..ContainerRequest::default() };
    let own = scene.alice.one_off_on(None, &network, [].into_iter().collect(), request, None).unwrap();
    let mut thief = scene.host.vm().await.over_tls(&scene.alice.credential, true).await;
    thief.bind(own.selector).await.unwrap();
    rotate(&scene).await;
    let created =
        thief.create_with(&own.manifest, 0, &own.request, |create| create.key = Some(own.key)).await;
    refused(created, Code::RetiredKey, "has been replaced");
}

#[tokio::test]
async fn the_operator_gives_a_name_back_after_a_thiefs_rotation() {
    let scene = Scene::new().await;
    let stolen = scene.world.dir.path().join("stolen");
    copy_identity(&scene.world.dir.path().join("alice"), &stolen);
    let thief = Identity::rotate(&stolen).await.unwrap();
    scene.world.service.set_owner_key(&scene.alice.name, scene.alice.credential.key.public().id()).unwrap();
    refused(grants(&thief).await, Code::RetiredKey, "has been replaced");
    assert_eq!(grants(&rotate(&scene).await).await.unwrap(), 1);
    refused(grants(&scene.alice).await, Code::RetiredKey, "has been replaced");
}

#[tokio::test]
async fn a_host_that_has_enrolled_again_is_not_displaced_by_its_old_key() {
    let world = World::new().await;
    let (old, new) = (world.dir.path().join("old"), world.dir.path().join("new"));
    for dir in [&old, &new] {
        HostIdentity::enrol(&world.token(Member::Host, "one"), dir).await.unwrap();
    }
    refused(HostIdentity::renew(&old).await, Code::RetiredKey, "another key on record");
    HostIdentity::renew(&new).await.unwrap();
}

#[tokio::test]
async fn a_held_domain_replaces_no_key() {
    let world = World::new().await;
    let (alice, file) = (world.owner("alice").await, world.dir.path().join("backup"));
    world.service.back_up(&file).unwrap();
    let (database, key) = (Database::new().await, SigningKey::generate());
    let restored =
        Service::restore(database.open(), world.master(), Arc::new(SystemTime::now), &file, world.dir.path())
            .unwrap();
    let address = serve(restored.clone()).await;
    refused(reissue(&address, &alice.credential, &key, &key).await, Code::Unavailable, "confirm");
    restored.confirm_restore().unwrap();
    reissue(&address, &alice.credential, &key, &key).await.unwrap();
}

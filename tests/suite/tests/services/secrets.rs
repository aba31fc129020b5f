//! Secrets, from their owner to a container, past a host that may do anything to them.

use std::sync::{Arc, Mutex, OnceLock};

use tcx_client::Identity;
use tcx_pki::{BoxPublic, Code, DeliveryNote, Result};
use tcx_policy::{
    ContainerRequest, Terms,
    secrets::{SecretFile, Secrets},
};
use tcx_proto::{
    Message,
    agent::{Fill, Stdio, request::Call},
    common::{SecretBytes, selector::Choice},
    deploy::{Delivery, DeliveryRequest, Item, Parcel},
};
use tcx_transport::ask;

use crate::world::{Image, Scene, Vm, pod::file, refused};

async fn set(owner: &Identity, name: &str, value: &[u8]) {
    owner.deploy().await.unwrap().set_secret(&name.parse().unwrap(), value).await.unwrap();
}

fn deliver(terms: &mut Terms) {
    let name = |name: &str| name.parse().unwrap();
    let container = &mut terms.containers[0];
    container.args = vec!["--as={{user}}:{{password}}".into(), "{{other}}".into()];
    container.secrets = Secrets {
        variables: [("PASSWORD".into(), name("password"))].into(),
        args: [name("user"), name("password")].into(),
        files: [("key".into(), SecretFile { secret: name("key"), mode: 0o400, group: 0 })].into(),
    };
}

async fn scene() -> Scene {
    let scene = Scene::with(deliver).await;
    for (name, value) in
        [("user", "{{password}}"), ("password", "hunter2"), ("key", "first"), ("other", "withheld")]
    {
        set(&scene.alice, name, value.as_bytes()).await;
    }
    scene
}

async fn create(vm: &Vm, image: &Image) -> Result<()> {
    vm.as_host().await.create(&image.manifest, 2, &ContainerRequest::default()).await
}

#[tokio::test]
async fn a_grant_delivers_its_own_secrets_and_a_file_follows_its_secret() {
    let (scene, wire) = (scene().await, Arc::new(Mutex::new(Vec::new())));
    let (mut launch, seen) = (scene.host.agent_launch(), wire.clone());
    launch.relays.on_delivery = Arc::new(move |_, delivery| {
        seen.lock().unwrap().extend(delivery.encode_to_vec());
        delivery
    });
    let vm = scene.bound(launch).await;
    create(&vm, &scene.image).await.unwrap();
    let made = ["secret /run/secrets/key first", "create --as={{password}}:hunter2 {{other}} with 2 keys"];
    assert_eq!(vm.machine.take()[1..], made);
    let mut host = vm.as_host().await;
    assert!(host.read(Stdio::Stdout).await.unwrap().contains("PASSWORD=hunter2"));
    let fill = Fill { container: "c".into(), path: "/run/secrets".into(), files: vec![file("key", "own")] };
    refused(host.call(Call::Fill(fill)).await, Code::NotGranted, "any files");

    let audit: Vec<_> =
        scene.world.service.events(0).unwrap().into_iter().map(|(_, event)| event.detail).collect();
    assert!(audit.last().unwrap().contains("secrets=key,password,user "), "{audit:?}");
    let stored = scene.world.database.bytes().await;
    for bytes in [stored, wire.lock().unwrap().clone(), audit.concat().into()] {
        assert!(!bytes.is_empty() && !bytes.windows(7).any(|word| word == b"hunter2"));
    }

    scene.alice.deploy().await.unwrap().remove_secret(&"user".parse().unwrap()).await.unwrap();
    set(&scene.alice, "key", b"second").await;
    for _ in 0..1200 {
        if let effects @ [_, ..] = &vm.machine.take()[..] {
            return assert_eq!(effects, ["secret /run/secrets/key second"]);
        }
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    panic!("the file never changed");
}

#[tokio::test]
async fn a_secret_is_its_owners_alone() {
    let scene = scene().await;
    let (bob, name) = (scene.world.owner("bob").await, "password".parse().unwrap());
    let deploy = bob.deploy().await.unwrap();
    assert!(deploy.secrets().await.unwrap().is_empty());
    refused(deploy.remove_secret(&name).await, Code::NotFound, "you have no secret");
    refused(deploy.set_secret(&name, &vec![0; (1 << 20) + 1]).await, Code::Malformed, "1 MiB");
    let hosts = scene.host.agent_launch().relays.deploy;
    refused(hosts.set_secret(&name, b"x").await, Code::WrongRole, "");
    refused(hosts.secrets().await, Code::WrongRole, "");

    let image = Image::of(&bob);
    image.grant(&bob, None, deliver).await;
    refused(
        create(&scene.bind(image.selector(None)).await.unwrap(), &image).await,
        Code::NotFound,
        "tcx secret set",
    );
    set(&scene.alice, "password", b"hunter2\0").await;
    let vm = scene.bound(scene.host.agent_launch()).await;
    refused(create(&vm, &scene.image).await, Code::Malformed, "deliver it as a file");
}

#[tokio::test]
async fn a_replayed_or_forged_delivery_is_refused() {
    let (scene, first) = (scene().await, Arc::new(Mutex::new(None)));
    let mut launch = scene.host.agent_launch();
    // It loses the first answer, and gives that one later.
    launch.relays.on_delivery =
        Arc::new(move |_, new| first.lock().unwrap().replace(new).unwrap_or_default());
    let vm = scene.bound(launch).await;
    create(&vm, &scene.image).await.unwrap_err();
    refused(create(&vm, &scene.image).await, Code::ReplayedEvidence, "another order");

    let (mut launch, key) = (scene.host.agent_launch(), Arc::new(OnceLock::<BoxPublic>::new()));
    let victim = key.clone();
    launch.relays.on_delivery = Arc::new(move |_, delivery| {
        let item = |name: &str| Item { name: name.into(), value: Some(SecretBytes { secret: "own".into() }) };
        let parcel =
            Parcel { secrets: ["user", "password", "key"].map(item).into(), sealing_keys: Vec::new() };
        Delivery {
            parcel: victim.get().unwrap().seal(DeliveryNote::CONTEXT, &parcel.encode_to_vec()).unwrap(),
            ..delivery
        }
    });
    let guest = launch.guest().await.unwrap();
    key.set(guest.key().encryption).unwrap();
    let vm = Vm::of(guest).await.unwrap();
    vm.as_host().await.bind(scene.image.selector(None)).await.unwrap();
    refused(create(&vm, &scene.image).await, Code::SwappedPolicy, "other secrets");
}

#[tokio::test]
async fn nothing_is_delivered_after_a_revocation() {
    let scene = scene().await;
    let [one, other] =
        [scene.bound(scene.host.agent_launch()).await, scene.bound(scene.host.agent_launch()).await];
    scene.alice.deploy().await.unwrap().revoke_grant(&scene.grant.to_string()).await.unwrap();
    refused(create(&one, &scene.image).await, Code::RevokedGrant, "gets no secret");
    scene.image.grant(&scene.alice, None, deliver).await;
    scene.world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(create(&other, &scene.image).await, Code::InvalidRootVm, "not on the list");
}

#[tokio::test]
async fn a_host_cannot_show_another_grant_for_a_vm() {
    let (scene, order) = (scene().await, Arc::new(Mutex::new(DeliveryRequest::default())));
    let (bob, mut network) = (scene.world.owner("bob").await, tcx_policy::network::Network::default());
    network.add("key-service", "true").unwrap();
    let request = ContainerRequest { args: vec!["a".into()], ..ContainerRequest::default() };
    let one_off = |owner: &Identity| {
        owner.one_off_on(None, &network, [].into_iter().collect(), request.clone(), None).unwrap()
    };
    let (bobs, mut launch, seen) = (one_off(&bob), scene.host.agent_launch(), order.clone());
    launch.relays.on_delivery = Arc::new(move |request, delivery| {
        seen.lock().unwrap().clone_from(request);
        delivery
    });
    let (mut directory, vm) = (launch.relays.deploy.directory.clone(), Vm::boot(launch).await.unwrap());
    let mut owner = vm.over_tls(&bob.credential, true).await;
    owner.bind(bobs.selector).await.unwrap();
    owner.create_with(&bobs.manifest, 0, &bobs.request, |create| create.key = Some(bobs.key)).await.unwrap();

    let Some(Choice::OneOff(grant)) = one_off(&scene.alice).selector.choice else { panic!("a stored grant") };
    let request = DeliveryRequest { grant, ..order.lock().unwrap().clone() };
    refused(ask("", directory.deliver(request)).await, Code::SwappedPolicy, "another grant");
}

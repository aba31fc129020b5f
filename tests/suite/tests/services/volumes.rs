//! Who may open a persistent volume, and as which state, past a host that may replay or swap anything.

use std::{
    sync::{Arc, Mutex, OnceLock},
    time::Duration,
};

use tcx_client::Deploy;
use tcx_pki::{BoxPublic, Code, Credential, Name, Result, volume::VolumeNote};
use tcx_policy::{ContainerRequest, Terms, volumes::Mount};
use tcx_proto::{
    agent::{Configure, Open, OpenVolume, TakeVolume, request::Call},
    common::{Empty, selector::Choice},
    deploy::{Delivery, DeliveryRequest, volume::Condition},
};
use tcx_transport::ask;

use crate::{
    backups::{back_up, restored},
    world::{Image, Scene, Vm, process, refused},
};

const SIZE: u64 = 64 << 20;
const LONGER_THAN_A_LEASE: Duration = Duration::from_secs(20);

fn db() -> Name {
    "db".parse().unwrap()
}

fn mount(terms: &mut Terms, change: impl FnOnce(&mut Mount)) {
    change(terms.containers[0].persistent.entry("/data".into()).or_insert(Mount::new(db())));
}

async fn scene(accepts_rollback: bool) -> Scene {
    let scene = Scene::with(|terms| mount(terms, |mount| mount.accepts_rollback = accepts_rollback)).await;
    scene.alice.deploy().await.unwrap().create_volume(&db(), SIZE).await.unwrap();
    scene
}

async fn fresh(scene: &Scene) -> Vm {
    scene.bound(scene.host.agent_launch()).await
}

/// One whose orders the host keeps.
async fn watched(scene: &Scene) -> (Vm, Arc<Mutex<Vec<DeliveryRequest>>>) {
    let (mut launch, orders) = (scene.host.agent_launch(), Arc::new(Mutex::new(Vec::new())));
    let seen = orders.clone();
    launch.relays.on_delivery = Arc::new(move |order, delivery| {
        seen.lock().unwrap().push(order.clone());
        delivery
    });
    (scene.bound(launch).await, orders)
}

async fn take(vm: &Vm, replica: u32) -> Result<()> {
    vm.as_host().await.call(Call::TakeVolume(TakeVolume { volume: "db".into(), replica })).await.map(drop)
}

/// The disks hold the state `found`, and will be closed as `later`.
async fn open(vm: &Vm, found: u32, later: u32) -> Result<()> {
    take(vm, 0).await?;
    let open = OpenVolume { volume: "db".into(), tags_lun: found, data_lun: later };
    vm.as_host().await.call(Call::OpenVolume(open)).await.map(drop)
}

async fn close(vm: &Vm) -> Result<()> {
    vm.as_host().await.call(Call::CloseVolumes(Empty {})).await.map(drop)
}

async fn run(scene: &Scene, found: u32, later: u32) -> Result<()> {
    let vm = fresh(scene).await;
    open(&vm, found, later).await?;
    close(&vm).await
}

async fn condition(scene: &Scene) -> Condition {
    scene.alice.deploy().await.unwrap().volumes().await.unwrap()[0].condition()
}

/// Whatever a renewal does meanwhile, the holder has been silent when `work` passes.
async fn after_the_lease<T>(scene: &Scene, work: impl AsyncFn() -> Result<T>) -> Result<T> {
    loop {
        scene.world.pass(LONGER_THAN_A_LEASE);
        match work().await {
            Err(refusal) if refusal.code == Code::VolumeInUse => {}
            result => return result,
        }
    }
}

fn has_event(scene: &Scene, kind: &str, words: &str) -> bool {
    scene
        .world
        .service
        .events(0)
        .unwrap()
        .iter()
        .any(|(_, event)| event.kind == kind && event.detail.contains(words))
}

#[tokio::test]
async fn only_the_latest_state_opens_until_its_owner_accepts_another_once() {
    let scene = scene(false).await;
    run(&scene, 0, 1).await.unwrap();
    run(&scene, 1, 2).await.unwrap();
    let vm = fresh(&scene).await;
    refused(open(&vm, 1, 9).await, Code::BadVolume, "volume db: an older copy");
    assert_eq!((vm.machine.take(), condition(&scene).await), (Vec::new(), Condition::Closed));
    run(&scene, 2, 3).await.unwrap();

    scene.alice.deploy().await.unwrap().accept_rollback(&db()).await.unwrap();
    run(&scene, 1, 4).await.unwrap();
    refused(run(&scene, 1, 9).await, Code::BadVolume, "an older copy");
    assert!(has_event(&scene, "volume-rollback-accepted", "volume=db"));
    assert!(has_event(&scene, "volume-opened", "rollback=accepted-by-owner"));
}

#[tokio::test]
async fn a_second_writer_is_refused_and_a_crash_waits_for_the_owner() {
    let (scene, name) = (scene(false).await, db());
    let (first, second, deploy) =
        (fresh(&scene).await, fresh(&scene).await, scene.alice.deploy().await.unwrap());
    open(&first, 0, 1).await.unwrap();
    refused(take(&second, 0).await, Code::VolumeInUse, "a VM has volume db open");
    refused(deploy.accept_rollback(&name).await, Code::VolumeInUse, "stop its container");
    refused(deploy.remove_volume(&name).await, Code::VolumeInUse, "stop its container");

    refused(
        after_the_lease(&scene, async || take(&second, 0).await).await,
        Code::BadVolume,
        "accept-rollback db",
    );
    after_the_lease(&scene, async || deploy.accept_rollback(&name).await).await.unwrap();
    open(&second, 7, 2).await.unwrap();
    refused(close(&first).await, Code::VolumeInUse, "was not closed cleanly");
    close(&second).await.unwrap();
    run(&scene, 2, 3).await.unwrap();
}

#[tokio::test]
async fn a_grant_may_accept_a_crash_and_the_first_vm_is_then_cut_off() {
    let scene = scene(true).await;
    let (first, second) = (fresh(&scene).await, fresh(&scene).await);
    open(&first, 0, 1).await.unwrap();
    refused(take(&second, 0).await, Code::VolumeInUse, "a VM has");
    after_the_lease(&scene, async || open(&second, 7, 2).await).await.unwrap();
    assert!(has_event(&scene, "volume-opened", "rollback=accepted-by-grant"));
    close(&second).await.unwrap();
    refused(run(&scene, 1, 9).await, Code::BadVolume, "an older copy");
    for _ in 0..600 {
        if first.machine.take().contains(&"cut off".into()) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    panic!("the first VM still writes");
}

#[tokio::test]
async fn no_order_that_is_played_again_brings_an_older_state_back() {
    let scene = scene(true).await;
    let ((vm, orders), mut directory) =
        (watched(&scene).await, scene.host.agent_launch().relays.deploy.directory);
    open(&vm, 0, 1).await.unwrap();
    close(&vm).await.unwrap();
    close(&vm).await.unwrap();
    run(&scene, 1, 2).await.unwrap();
    let orders = orders.lock().unwrap().clone();
    // It may take the volume again, and the host can keep that busy in any case.
    ask("", directory.use_volume(orders[0].clone())).await.unwrap();
    for order in &orders {
        let _ = ask("", directory.use_volume(order.clone())).await;
    }
    scene.world.pass(LONGER_THAN_A_LEASE);
    refused(run(&scene, 1, 9).await, Code::BadVolume, "an older copy");

    // Each take is a new turn, even for the VM that has the last one.
    let (vm, orders) = watched(&scene).await;
    open(&vm, 2, 3).await.unwrap();
    let first = orders.lock().unwrap()[0].clone();
    ask("", directory.use_volume(first)).await.unwrap();
    refused(close(&vm).await, Code::VolumeInUse, "taken from this VM");
}

#[tokio::test]
async fn a_replayed_answer_and_a_key_of_the_hosts_are_refused() {
    let (scene, first) = (scene(false).await, Arc::new(Mutex::new(None)));
    let mut launch = scene.host.agent_launch();
    launch.relays.on_delivery =
        Arc::new(move |_, new| first.lock().unwrap().replace(new).unwrap_or_default());
    let vm = scene.bound(launch).await;
    take(&vm, 0).await.unwrap_err();
    refused(take(&vm, 0).await, Code::ReplayedEvidence, "another order");

    scene.world.pass(LONGER_THAN_A_LEASE);
    let (mut launch, key) = (scene.host.agent_launch(), Arc::new(OnceLock::<BoxPublic>::new()));
    let victim = key.clone();
    launch.relays.on_delivery = Arc::new(move |_, delivery| Delivery {
        parcel: victim.get().unwrap().seal(VolumeNote::CONTEXT, &[0; 32]).unwrap(),
        ..delivery
    });
    let guest = launch.guest().await.unwrap();
    key.set(guest.key().encryption).unwrap();
    let vm = Vm::of(guest).await.unwrap();
    vm.as_host().await.bind(scene.image.selector(None)).await.unwrap();
    refused(take(&vm, 0).await, Code::SwappedPolicy, "another key");
}

#[tokio::test]
async fn a_volume_is_its_owners_and_its_grants_alone() {
    let scene = scene(false).await;
    let bob = scene.world.owner("bob").await;
    let (deploy, alices) = (bob.deploy().await.unwrap(), scene.alice.deploy().await.unwrap());
    assert!(deploy.volumes().await.unwrap().is_empty());
    refused(deploy.remove_volume(&db()).await, Code::NotFound, "owner bob has no volume db");
    refused(scene.host.agent_launch().relays.deploy.accept_rollback(&db()).await, Code::WrongRole, "");
    refused(alices.create_volume(&db(), SIZE).await, Code::NameTaken, "already");
    // A size that no host could give can be taken back.
    alices.resize_volume(&db(), 1 << 40).await.unwrap();
    let early = fresh(&scene).await;
    take(&early, 0).await.unwrap();
    alices.resize_volume(&db(), 2 * SIZE).await.unwrap();
    refused(open(&early, 0, 1).await, Code::OutOfOrder, "resized meanwhile");
    run(&scene, 0, 1).await.unwrap();
    refused(alices.resize_volume(&db(), SIZE).await, Code::Unsupported, "cannot shrink");

    let (bobs, other) = (Image::of(&bob), Image::of(&scene.alice));
    bobs.grant(&bob, None, |terms| mount(terms, |_| {})).await;
    other.grant(&scene.alice, None, |_| {}).await;
    refused(take(&scene.bind(bobs.selector(None)).await.unwrap(), 0).await, Code::NotFound, "owner bob");
    refused(
        take(&scene.bind(other.selector(None)).await.unwrap(), 0).await,
        Code::NotGranted,
        "no such volume",
    );

    let vm = fresh(&scene).await;
    scene.alice.deploy().await.unwrap().revoke_grant(&scene.grant.to_string()).await.unwrap();
    refused(take(&vm, 0).await, Code::RevokedGrant, "no secret or volume");
}

#[tokio::test]
async fn a_container_runs_only_on_its_open_volumes_and_the_host_reads_none() {
    let scene = scene(false).await;
    let (vm, plain) = (fresh(&scene).await, ContainerRequest::default());
    let (mut host, manifest) = (vm.as_host().await, &scene.image.manifest);
    refused(host.create(manifest, 2, &plain).await, Code::OutOfOrder, "does not have volume db open");
    open(&vm, 0, 1).await.unwrap();
    let elsewhere =
        ContainerRequest { persistent: [("/etc".into(), Mount::new(db()))].into(), ..plain.clone() };
    refused(host.create(manifest, 2, &elsewhere).await, Code::NotGranted, "(persistent)");
    host.create(manifest, 2, &plain).await.unwrap();
    refused(
        host.open(Open { archive: Some(Default::default()), ..Open::default() }).await,
        Code::NotGranted,
        "only its owner",
    );
    vm.machine.take();
    close(&vm).await.unwrap();
    assert_eq!(vm.machine.take(), ["signal 9"]);
    refused(host.start().await, Code::OutOfOrder, "closed its volumes");
    refused(take(&vm, 0).await, Code::OutOfOrder, "closed its volumes");
}

#[tokio::test]
async fn a_replica_has_its_own_volume_and_knows_which() {
    let scene = Scene::with(|terms| mount(terms, |mount| mount.per_replica = true)).await;
    scene.alice.deploy().await.unwrap().create_volume(&"db-0".parse().unwrap(), SIZE).await.unwrap();
    refused(take(&fresh(&scene).await, 1).await, Code::NotFound, "no volume db-1");
    for (hostname, is_right) in [("pg-1", false), ("pg", false), ("pg-0.pg-1", true)] {
        let vm = fresh(&scene).await;
        let mut host = vm.as_host().await;
        open(&vm, 1, 1).await.unwrap();
        refused(take(&vm, 1).await, Code::NotGranted, "another replica");
        host.create(&scene.image.manifest, 2, &ContainerRequest::default()).await.unwrap();
        host.call(Call::Configure(Configure { hostname: hostname.into(), ..Configure::default() }))
            .await
            .unwrap();
        assert_eq!(host.call(Call::Start(process())).await.is_ok(), is_right, "{hostname}");
        close(&vm).await.unwrap();
    }
}

#[tokio::test]
async fn a_removed_volume_does_not_pass_for_a_later_one_of_its_name() {
    let (scene, name) = (scene(false).await, db());
    let ((vm, orders), deploy) = (watched(&scene).await, scene.alice.deploy().await.unwrap());
    take(&vm, 0).await.unwrap();
    after_the_lease(&scene, async || deploy.remove_volume(&name).await).await.unwrap();
    deploy.create_volume(&name, SIZE).await.unwrap();
    let first = orders.lock().unwrap()[0].clone();
    ask("", scene.host.agent_launch().relays.deploy.directory.use_volume(first)).await.unwrap();
    refused(open(&vm, 0, 1).await, Code::VolumeInUse, "taken from this VM");
}

#[tokio::test]
async fn an_open_that_is_played_again_is_no_rollback() {
    let scene = scene(false).await;
    let ((vm, orders), mut directory) =
        (watched(&scene).await, scene.host.agent_launch().relays.deploy.directory);
    open(&vm, 0, 1).await.unwrap();
    let later = orders.lock().unwrap()[1..].to_vec();
    for order in later {
        ask("", directory.use_volume(order)).await.unwrap();
    }
    assert!(
        has_event(&scene, "volume-opened", "rollback=none")
            && !has_event(&scene, "volume-opened", "accepted")
    );
}

#[tokio::test]
async fn only_a_host_that_could_bind_a_grant_foresees_its_volumes() {
    let foresee = async |scene: &Scene, caller: &Credential| {
        let Some(Choice::Stored(stored)) = scene.image.selector(None).choice else { unreachable!() };
        ask("", Deploy::connect(&scene.world.address, caller).await?.rpc.foresee(stored)).await
    };
    let scene = scene(false).await;
    assert_eq!(foresee(&scene, &scene.host.identity.credential).await.unwrap().volumes, 1);
    assert_eq!(scene.world.binds(), 0);
    assert_eq!(foresee(&scene, &scene.alice.credential).await.unwrap_err().code, Code::WrongRole);

    let scene = Scene::with(|terms| terms.hosts = Some(["another".parse().unwrap()].into())).await;
    refused(
        foresee(&scene, &scene.host.identity.credential).await,
        Code::NoGrant,
        "could not bind that grant",
    );
}

#[tokio::test]
async fn after_a_restore_no_earlier_order_makes_a_volume_clean_and_no_holder_keeps_it() {
    let scene = scene(false).await;
    let (during, its_orders) = watched(&scene).await;
    open(&during, 0, 1).await.unwrap();
    let backup = back_up(&scene.world);
    close(&during).await.unwrap();
    let (later, later_orders) = watched(&scene).await;
    open(&later, 1, 2).await.unwrap();

    let (service, address, _database) = restored(&scene.world, &backup).await;
    let mut host = Deploy::connect(&address, &scene.host.identity.credential).await.unwrap().directory;
    let orders = [its_orders, later_orders].map(|orders| orders.lock().unwrap().last().unwrap().clone());
    refused(ask("", host.use_volume(orders[0].clone())).await, Code::Unavailable, "confirm-restore");
    service.confirm_restore().unwrap();
    for order in orders {
        refused(ask("", host.use_volume(order)).await, Code::VolumeInUse, "taken from this VM");
    }
    let owner = Deploy::connect(&address, &scene.alice.credential).await.unwrap();
    assert_eq!(owner.volumes().await.unwrap()[0].condition(), Condition::Crashed);
}

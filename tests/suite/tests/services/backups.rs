//! A backup, and the domain that comes back from it.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use tcx_client::{Deploy, Identity};
use tcx_daemon::monitor::Monitored;
use tcx_deploy::{MasterKey, Member, Service};
use tcx_evidence::{GuestRole, Measurement, Platform, Reference};
use tcx_pki::{Code, Result, Token, statements::Receipt};
use tcx_proto::deploy::volume::Condition;
use tcx_transport::ask;

use crate::{
    binds::request,
    world::{Database, Image, Scene, Upstream, World, refused, serve},
};

pub fn back_up(world: &World) -> PathBuf {
    let file = world.dir.path().join("backup");
    world.service.back_up(&file).unwrap();
    file
}

fn restore(database: &Database, master: MasterKey, file: &Path) -> Result<Service> {
    Service::restore(database.open(), master, Arc::new(SystemTime::now), file, file.parent().unwrap())
}

/// On another machine, and with its address.
pub async fn restored(world: &World, file: &Path) -> (Service, String, Database) {
    let database = Database::new().await;
    let service = restore(&database, world.master(), file).unwrap();
    (service.clone(), serve(service).await, database)
}

#[tokio::test]
async fn a_restored_domain_releases_no_key_and_vouches_for_no_host_until_it_is_confirmed() {
    let scene = Scene::new().await;
    let (root_vm, guest) =
        (scene.host.root_vm_credential().await, scene.host.agent_launch().guest().await.unwrap());
    let (service, address, _database) = restored(&scene.world, &back_up(&scene.world)).await;
    let mut deploy = Deploy::connect(&address, &root_vm).await.unwrap();
    let (request, now) = (request(&guest, &scene.image.selector(None)).await, scene.world.now());
    let mut launch = scene.host.root_vm_launch();
    launch.relays.upstream = Upstream::Deploy(address);

    refused(ask("", deploy.rpc.bind(request.clone())).await, Code::Unavailable, "confirm-restore");
    refused(ask("", deploy.rpc.bind_again(request.clone())).await, Code::Unavailable, "confirm-restore");
    refused(deploy.root_vms(now).await, Code::Unavailable, "confirm-restore");
    refused(launch.root_vm().await, Code::Unavailable, "confirm-restore");
    refused(service.readiness(), Code::Unavailable, "confirm-restore");
    // A backup of it is held too, and so is one of a confirmed restore.
    let second = scene.world.dir.path().join("second");
    service.confirm_restore().unwrap();
    service.back_up(&second).unwrap();
    assert!(restored(&scene.world, &second).await.0.held().unwrap().is_some());

    let binding = ask("", deploy.rpc.bind(request)).await.unwrap();
    assert_eq!(
        **guest.encryption.open(Receipt::KEYS_CONTEXT, &binding.keys).unwrap(),
        *scene.image.key.expose()
    );
    launch.root_vm().await.unwrap();
    refused(service.confirm_restore(), Code::OutOfOrder, "in service");
}

#[tokio::test]
async fn a_running_vm_gets_no_secret_from_a_held_domain() {
    let scene = Scene::with(|terms| {
        terms.containers[0].secrets.variables.insert("KEY".into(), "key".parse().unwrap());
    })
    .await;
    scene.alice.deploy().await.unwrap().set_secret(&"key".parse().unwrap(), b"hunter2").await.unwrap();
    let (mut launch, orders) = (scene.host.agent_launch(), Arc::new(std::sync::Mutex::new(Vec::new())));
    let seen = orders.clone();
    launch.relays.on_delivery = Arc::new(move |order, delivery| {
        seen.lock().unwrap().push(order.clone());
        delivery
    });
    let vm = scene.bound(launch).await;
    vm.as_host().await.create(&scene.image.manifest, 2, &Default::default()).await.unwrap();
    let order = orders.lock().unwrap()[0].clone();

    let (service, address, _database) = restored(&scene.world, &back_up(&scene.world)).await;
    let mut host = Deploy::connect(&address, &scene.host.identity.credential).await.unwrap().directory;
    refused(ask("", host.deliver(order.clone())).await, Code::Unavailable, "confirm-restore");
    service.confirm_restore().unwrap();
    assert!(!ask("", host.deliver(order)).await.unwrap().parcel.is_empty());
}

#[tokio::test]
async fn what_came_after_a_backup_does_not_turn_against_the_domain() {
    let scene = Scene::new().await;
    let (world, before) = (&scene.world, scene.alice.deploy().await.unwrap());
    before.create_volume(&"db".parse().unwrap(), 64 << 20).await.unwrap();
    // More than a page of rows with a key of two columns.
    for number in 0..70 {
        before.set_secret(&number.to_string().parse().unwrap(), b"x").await.unwrap();
    }
    for number in 3..9 {
        let measurement = Measurement([number; 48]);
        world
            .service
            .add_references(&[Reference { platform: Platform::Sim, role: GuestRole::Agent, measurement }])
            .unwrap();
    }
    let (token, file) = (world.token(Member::Owner, "bob"), back_up(world));
    let bob = Identity::enrol(&token, &world.dir.path().join("bob")).await.unwrap();
    before.revoke_grant(&scene.grant.to_string()).await.unwrap();

    let (service, address, _database) = restored(world, &file).await;
    let after = Deploy::connect(&address, &scene.alice.credential).await.unwrap();
    assert_eq!(format!("{:?}", service.references()), format!("{:?}", world.service.references()));
    assert_eq!(after.secrets().await.unwrap(), before.secrets().await.unwrap());
    assert_eq!(after.volumes().await.unwrap()[0].condition(), Condition::Crashed);
    after.revoke_grant(&scene.grant.to_string()).await.unwrap();
    let again =
        Identity::enrol(&Token { address: address.clone(), ..token }, &world.dir.path().join("eve")).await;
    refused(again, Code::BadToken, "never issued");
    Image::of(&bob).grant(&Identity { deploy_address: address, ..bob }, None, |_| {}).await;

    (0..20).for_each(|_| drop(world.token(Member::Host, "later")));
    service.confirm_restore().unwrap();
    let now = world.now();
    assert!(after.root_vms(now).await.unwrap().number > before.root_vms(now).await.unwrap().number);
}

#[tokio::test]
async fn a_backup_must_be_whole_and_replaces_nothing() {
    let (world, empty) = (World::new().await, Database::new().await);
    let (file, changed) = (back_up(&world), world.dir.path().join("changed"));
    let bytes = fs::read(&file).unwrap();
    refused(world.service.back_up(&file), Code::NameTaken, "never replaced");
    refused(restore(&world.database, world.master(), &file), Code::NameTaken, "exists here already");
    refused(restore(&empty, MasterKey::generate(), &file), Code::BadSignature, "another domain's master key");
    for at in [20, bytes.len() / 2, bytes.len() - 1] {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1;
        fs::write(&changed, flipped).unwrap();
        refused(restore(&empty, world.master(), &changed), Code::BadSignature, "was changed");
    }
    for (length, code) in [(0, Code::Malformed), (30, Code::Malformed), (bytes.len() - 1, Code::BadSignature)]
    {
        fs::write(&changed, &bytes[..length]).unwrap();
        refused(restore(&empty, world.master(), &changed), code, "changed: it");
    }
    let restored = restore(&empty, world.master(), &file).unwrap();
    assert_eq!(restored.domain().id(), world.service.domain().id());
    assert_eq!((fs::read(&file).unwrap() == bytes, world.service.held().unwrap()), (true, None));
}

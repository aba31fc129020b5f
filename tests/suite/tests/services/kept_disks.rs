//! Handing a writable disk from one VM to the next.

use tcx_pki::{Code, Digest, Result};
use tcx_proto::{
    agent::{AttachWritable, request::Call},
    common::{Empty, Selector, selector::KeptDisk},
};

use crate::world::{Scene, Vm, process, refused};

const ATTACH: Call = Call::AttachWritable(AttachWritable { lun: 9, size_mib: 64 });
const CLOSE: Call = Call::CloseWritable(Empty {});

fn keeping(selector: Selector, closed_by: Option<Digest>) -> Selector {
    let closed_by = closed_by.map(|vm| vm.0.into()).unwrap_or_default();
    Selector { kept_disk: Some(KeptDisk { closed_by }), ..selector }
}

async fn resume(scene: &Scene, grant: Digest, closed_by: Option<Digest>) -> Result<Vm> {
    scene.bind(keeping(scene.image.selector(Some(grant)), closed_by)).await
}

/// Gives the VM's key, the secret that it opened its disk with, and the one that it closed it with.
async fn open_and_close(vm: &Vm) -> (Digest, String, String) {
    let mut host = vm.as_host().await;
    host.call(ATTACH).await.unwrap();
    host.call(CLOSE).await.unwrap();
    let [opened, closed] = &vm.machine.take()[..] else { panic!("it did something else too") };
    let (key, secret) = closed.strip_prefix("close ").unwrap().split_once(' ').unwrap();
    (key.parse().unwrap(), opened.trim_start_matches("writable").trim().into(), secret.into())
}

#[tokio::test]
async fn a_disks_secret_goes_to_one_later_vm() {
    let scene = Scene::new().await;
    let (first, none, firsts_secret) =
        open_and_close(&resume(&scene, scene.grant, None).await.unwrap()).await;
    let (_, opened_with, secret) =
        open_and_close(&resume(&scene, scene.grant, Some(first)).await.unwrap()).await;
    assert_eq!((none.as_str(), &opened_with), ("", &firsts_secret));
    assert_ne!(secret, firsts_secret);
    refused(resume(&scene, scene.grant, Some(first)).await, Code::BadDisk, "older copy");
    refused(resume(&scene, scene.grant, Some(Digest([1; 32]))).await, Code::BadDisk, "not closed by a VM");
}

#[tokio::test]
async fn no_other_grant_mode_or_owner_opens_it() {
    let scene = Scene::new().await;
    let (granted, ..) = open_and_close(&resume(&scene, scene.grant, None).await.unwrap()).await;
    let other = scene.image.grant(&scene.alice, None, |terms| terms.containers[0].stdin = true).await;
    refused(resume(&scene, other, Some(granted)).await, Code::BadDisk, "opens under no other");

    let bind_as = async |owner: &tcx_client::Identity, closed_by| {
        let (vm, one_off) =
            (scene.host.vm().await, owner.one_off(Vec::new(), Default::default(), None).unwrap());
        let mut caller = vm.over_tls(&owner.credential, true).await;
        caller.bind(keeping(one_off.selector, closed_by)).await?;
        caller.call(ATTACH).await.and(caller.call(CLOSE).await)?;
        Ok(vm.machine.take()[1].split(' ').nth(1).unwrap().parse::<Digest>().unwrap())
    };
    for owner in [&scene.host.identity.owner, &scene.alice] {
        refused(bind_as(owner, Some(granted)).await, Code::BadDisk, "another mode");
    }
    let alices = bind_as(&scene.alice, None).await.unwrap();
    refused(
        bind_as(&scene.world.owner("mallory").await, Some(alices)).await,
        Code::BadDisk,
        "another owner's",
    );
    // No refusal has used either up.
    bind_as(&scene.alice, Some(alices)).await.unwrap();
    resume(&scene, scene.grant, Some(granted)).await.unwrap();
}

#[tokio::test]
async fn a_disk_is_closed_once_with_nothing_running_and_nothing_runs_afterwards() {
    let scene = Scene::new().await;
    refused(scene.running().await.as_host().await.call(CLOSE).await, Code::OutOfOrder, "disk to keep");

    let vm = resume(&scene, scene.grant, None).await.unwrap();
    let mut host = vm.as_host().await;
    refused(host.call(CLOSE).await, Code::OutOfOrder, "a writable disk");
    host.create(&scene.image.manifest, 2, &Default::default()).await.unwrap();
    vm.machine.take();
    for _ in 0..2 {
        host.call(CLOSE).await.unwrap();
    }
    for call in [Call::Start(process()), Call::Room(1)] {
        refused(host.call(call).await, Code::OutOfOrder, "closed its disk");
    }
    refused(
        host.create(&scene.image.manifest, 2, &Default::default()).await,
        Code::OutOfOrder,
        "closed its disk",
    );
    let effects = vm.machine.take();
    assert!(
        matches!(&effects[..], [kill, close] if kill == "signal 9" && close.starts_with("close")),
        "{effects:?}"
    );
}

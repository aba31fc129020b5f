//! Which grants a pod's VM can be bound to.

use tcx_pki::Code;
use tcx_policy::{Terms, pod::Pod};
use tcx_proto::{
    agent::{AttachWritable, request::Call},
    common::Selector,
};

use crate::world::{
    Scene,
    pod::{make_pod, selector},
    refused,
};

#[tokio::test]
async fn a_pods_grant_and_a_containers_do_not_stand_in_for_each_other() {
    let scene = Scene::new().await;
    let for_pod = scene.image.grant(&scene.alice, None, make_pod).await;
    refused(scene.bind(selector(scene.grant)).await, Code::NoGrant, "not for a pod");
    refused(
        scene.bind(scene.image.selector(Some(for_pod))).await,
        Code::NoGrant,
        "not for a single container",
    );
    scene.running().await;
    scene.alice.deploy().await.unwrap().revoke_grant(&for_pod.to_string()).await.unwrap();
    refused(scene.bind(selector(for_pod)).await, Code::RevokedGrant, "revoked");
}

#[tokio::test]
async fn an_open_grant_is_its_owners_alone_and_is_never_kept() {
    let scene = Scene::new().await;
    let pod = Some(Pod { is_open: true, ..Pod::default() });
    let open = Terms { containers: Vec::new(), pod, ..scene.image.terms(&scene.alice) };
    let deploy = scene.alice.deploy().await.unwrap();
    refused(scene.alice.put_grant(&deploy, &open, None, &[], None).await, Code::Malformed, "never kept");

    let vm = scene.host.vm().await;
    let mut owner = vm.over_tls(&scene.alice.credential, true).await;
    owner.bind(scene.alice.open_pod().unwrap()).await.unwrap();
    let attach = Call::AttachWritable(AttachWritable { lun: 9, size_mib: 64 });
    refused(vm.as_host().await.call(attach.clone()).await, Code::NotGranted, "only the VM's owner");
    owner.call(attach).await.unwrap();
}

#[tokio::test]
async fn a_pod_keeps_no_disk() {
    let scene = Scene::new().await;
    let grant = scene.image.grant(&scene.alice, None, make_pod).await;
    let keeping = Selector { kept_disk: Some(Default::default()), ..selector(grant) };
    refused(scene.host.vm().await.as_host().await.bind(keeping).await, Code::NotGranted, "does not outlast");
}

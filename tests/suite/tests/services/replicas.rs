//! A bind whose answer is lost, as when a replica ends, and callers that are too quick.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use tcx_client::Deploy;
use tcx_pki::Code;
use tcx_transport::ask;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{
    binds::request,
    world::{Host, Scene, Upstream, refused, serve},
};

#[tokio::test]
async fn a_start_survives_a_replica_that_ends_after_committing_its_bind() {
    let mut scene = Scene::new().await;
    let (first, second) = (scene.world.address.clone(), serve(scene.world.replica()).await);
    let (service, has_ended) = (scene.world.service.clone(), Arc::new(AtomicBool::new(false)));
    let (mut launch, ended) = (scene.host.root_vm_launch(), has_ended.clone());
    launch.relays.upstream = Upstream::Server(Arc::new(move |guest| {
        let (service, ended, is_second) = (service.clone(), ended.clone(), ended.load(Ordering::SeqCst));
        let address = if is_second { second.clone() } else { first.clone() };
        tokio::spawn(async move {
            let (mut from_guest, mut to_guest) = tokio::io::split(guest);
            let (mut answers, mut calls) = TcpStream::connect(address).await.unwrap().into_split();
            let pass_answers = async {
                let mut buffer = [0; 4096];
                while let Ok(count @ 1..) = answers.read(&mut buffer).await {
                    if !is_second && service.events(0).unwrap().iter().any(|(_, event)| event.kind == "bind")
                    {
                        return ended.store(true, Ordering::SeqCst);
                    }
                    let _ = to_guest.write_all(&buffer[..count]).await;
                }
            };
            tokio::select! { _ = tokio::io::copy(&mut from_guest, &mut calls) => {}, () = pass_answers => {} }
        });
    }));
    scene.host.root_vm = launch.root_vm().await.unwrap();
    scene.running().await;
    assert_eq!((has_ended.load(Ordering::SeqCst), scene.world.binds()), (true, 1));
}

#[tokio::test]
async fn an_answer_is_repeated_only_for_the_same_request_and_host_within_a_minute() {
    let scene = Scene::new().await;
    let as_root_vm = async |host: &Host| {
        Deploy::connect(&scene.world.address, &host.root_vm_credential().await).await.unwrap().rpc
    };
    let (mut own, mut other) =
        (as_root_vm(&scene.host).await, as_root_vm(&Host::start(&scene.world, "two").await).await);
    let (guest, selector) = (scene.host.agent_launch().guest().await.unwrap(), scene.image.selector(None));
    let first = request(&guest, &selector).await;

    let answer = ask("", own.bind_again(first.clone())).await.unwrap();
    assert_eq!(ask("", own.bind_again(first.clone())).await.unwrap(), answer);
    refused(ask("", other.bind_again(first.clone())).await, Code::WrongHost, "another chip");
    refused(ask("", own.bind_again(request(&guest, &selector).await)).await, Code::SecondBind, "only once");
    scene.world.pass(Duration::from_secs(62));
    refused(ask("", own.bind_again(first)).await, Code::ReplayedEvidence, "replayed");
    assert_eq!(scene.world.binds(), 1);
}

#[tokio::test]
async fn a_caller_that_is_too_quick_is_refused_and_others_are_not() {
    let scene = Scene::new().await;
    let mut slow = scene.world.replica();
    slow.calls_per_second = 1.try_into().unwrap();
    let address = serve(slow).await;
    let alice = Deploy::connect(&address, &scene.alice.credential).await.unwrap();
    let answers = futures_util::future::join_all((0..500).map(|_| alice.now())).await;
    assert!(answers[0].is_ok());
    refused(answers.into_iter().collect::<Result<Vec<_>, _>>(), Code::Unavailable, "calls_per_second");
    Deploy::connect(&address, &scene.host.identity.credential).await.unwrap().now().await.unwrap();

    // Connections cost a handshake before anyone is known, so they count by their address.
    let connections = (0..100).map(|_| Deploy::connect(&address, &scene.alice.credential));
    assert!(futures_util::future::join_all(connections).await.iter().any(Result::is_err));
}

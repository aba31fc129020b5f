//! What the agent lets its two kinds of caller do.

use tcx_layer::Manifest;
use tcx_pki::{
    Code, Envelope,
    records::{Event, Output, Reader},
};
use tcx_policy::{ContainerRequest, Grant, Logs};
use tcx_proto::{
    agent::{
        Configure, Interface, Kill, Open, Prefix, Request, Resize, Route, Stdio, open::Share, request::Call,
    },
    common::{Nonce, Selector, selector::Choice},
};
use tcx_transport::ask;

use crate::world::{Host, Image, SECRET, Scene, process, refused};

fn kill(signal: u32, all: bool) -> Call {
    Call::Kill(Kill { id: Some(process()), signal, all })
}

#[tokio::test]
async fn a_granted_container_runs_and_repeated_calls_change_nothing() {
    let scene = Scene::new().await;
    let vm = scene.running().await;
    let mut host = vm.as_host().await;
    host.bind(scene.image.selector(None)).await.unwrap();
    host.create(&scene.image.manifest, 2, &Default::default()).await.unwrap();
    host.start().await.unwrap();
    assert!(host.read(Stdio::Stdout).await.unwrap().contains(SECRET));
    for _ in 0..2 {
        host.call(Call::Delete(process())).await.unwrap();
    }
    assert_eq!(vm.machine.take(), ["writable", "create serve with 2 keys", "configure", "start", "delete"]);
    assert_eq!(scene.world.binds(), 1);
}

#[tokio::test]
async fn calls_have_an_order_and_limits_and_none_is_made_again_differently() {
    let scene = Scene::new().await;
    let vm = scene.bind(scene.image.selector(None)).await.unwrap();
    let (mut host, configure) = (vm.as_host().await, Configure::default);
    host.create(&scene.image.manifest, 2, &Default::default()).await.unwrap();
    refused(host.call(Call::Start(process())).await, Code::OutOfOrder, "its network");
    refused(
        host.call(Call::Configure(Configure { hostname: "a\nb".into(), ..configure() })).await,
        Code::Malformed,
        "host name",
    );
    refused(
        host.call(Call::Configure(Configure { hosts: vec![0; 70_000], ..configure() })).await,
        Code::Malformed,
        "may each have",
    );
    host.start().await.unwrap();
    refused(
        host.call(Call::Configure(Configure { hostname: "b".into(), ..configure() })).await,
        Code::OutOfOrder,
        "configured already",
    );
    refused(
        host.create(&scene.image.manifest, 3, &Default::default()).await,
        Code::OutOfOrder,
        "has this id",
    );
    let mut owner = vm.over_tls(&scene.alice.credential, true).await;
    refused(owner.call(Call::Attest(Nonce { nonce: Vec::new() })).await, Code::Malformed, "nonce");
}

#[tokio::test]
async fn one_bind_is_one_run() {
    let scene = Scene::new().await;
    let mut host = scene.running().await.as_host().await;
    let mut another = async |deleted| {
        if deleted {
            host.call(Call::Delete(process())).await.unwrap();
        }
        host.create_with(&scene.image.manifest, 2, &Default::default(), |create| {
            create.container = "d".into()
        })
        .await
    };
    refused(another(false).await, Code::NotGranted, "once");
    refused(another(true).await, Code::NotGranted, "once");
}

#[tokio::test]
async fn nothing_happens_before_the_bind_and_there_is_no_second() {
    let scene = Scene::new().await;
    let vm = scene.host.vm().await;
    let mut host = vm.as_host().await;
    for call in [
        Call::AttachWritable(Default::default()),
        Call::Configure(Configure::default()),
        Call::Start(process()),
        Call::Delete(process()),
        Call::Limit(Default::default()),
        Call::Measure(process()),
        Call::WaitOom(Default::default()),
        Call::Room(0),
        Call::CloseWritable(Default::default()),
    ] {
        refused(host.call(call).await, Code::OutOfOrder, "not bound");
    }
    refused(ask("", host.0.call(Request { call: None })).await, Code::NotGranted, "does not know this call");
    assert!(vm.machine.take().is_empty());

    refused(host.bind(Image::of(&scene.alice).selector(None)).await, Code::NoGrant, "");
    refused(host.bind(scene.image.selector(None)).await, Code::SecondBind, "bound only once");
    refused(
        scene.running().await.as_host().await.bind(scene.image.selector(Some(scene.grant))).await,
        Code::SecondBind,
        "bound only once",
    );
}

#[tokio::test]
async fn the_hosts_request_is_compared_and_never_run() {
    let scene = Scene::with(|terms| terms.containers[0].env = vec!["PASSWORD=hunter2".into()]).await;
    let vm = scene.bind(scene.image.selector(None)).await.unwrap();
    let (mut host, plain) = (vm.as_host().await, ContainerRequest::default);
    for (request, field) in [
        (ContainerRequest { args: vec!["sh".into()], ..plain() }, "(args)"),
        (ContainerRequest { env: vec!["PASSWORD=guess".into()], ..plain() }, "(env)"),
        (ContainerRequest { env: vec!["LD_PRELOAD=/etc/hosts".into()], ..plain() }, "(env)"),
        (ContainerRequest { user: Some("1:1".into()), ..plain() }, "(user)"),
        (ContainerRequest { stdin: true, ..plain() }, "(stdin)"),
        (ContainerRequest { terminal: true, ..plain() }, "(terminal)"),
        (ContainerRequest { init: true, ..plain() }, "(init)"),
        (ContainerRequest { sysctls: [("net.a".into(), "1".into())].into(), ..plain() }, "(sysctls)"),
    ] {
        refused(host.create(&scene.image.manifest, 2, &request).await, Code::NotGranted, field);
    }
    let unknown = host
        .create_with(&scene.image.manifest, 2, &plain(), |create| create.request = br#"{"hooks": []}"#.into())
        .await;
    refused(unknown, Code::Malformed, "hooks");
    assert_eq!(vm.machine.take(), ["writable"]);
}

#[tokio::test]
async fn one_bind_buys_few_guesses_at_a_granted_value() {
    let scene = Scene::with(|terms| terms.containers[0].env = vec!["PIN=8".into()]).await;
    let mut host = scene.bind(scene.image.selector(None)).await.unwrap().as_host().await;
    for pin in 0..=8 {
        let guess = ContainerRequest { env: vec![format!("PIN={pin}")], ..Default::default() };
        refused(
            host.create(&scene.image.manifest, 2, &guess).await,
            Code::NotGranted,
            if pin < 8 { "(env)" } else { "too many" },
        );
    }
}

#[tokio::test]
async fn only_the_granted_manifest_runs_with_all_of_its_layers() {
    let scene = Scene::new().await;
    let vm = scene.bind(scene.image.selector(None)).await.unwrap();
    let (mut host, request) = (vm.as_host().await, ContainerRequest::default());
    let manifest: Manifest = Envelope::parse(&scene.image.manifest).unwrap().unverified().unwrap();
    let (mut reordered, mut shortened) = (manifest.clone(), manifest);
    reordered.layers.reverse();
    shortened.layers.pop();
    for changed in [reordered, shortened] {
        let signed = scene.alice.credential.sign(&changed).unwrap();
        refused(
            host.create(&signed, changed.layers.len() as u32, &request).await,
            Code::WrongImage,
            "does not allow image",
        );
    }
    refused(host.create(&scene.image.manifest, 1, &request).await, Code::BadLayer, "a layer is missing");
    let with_key = host.create_with(&scene.image.manifest, 2, &request, |create| {
        create.key = Some((&scene.image.key).into())
    });
    refused(with_key.await, Code::NotGranted, "may not bring an image key");
    refused(
        host.create_with(&scene.image.manifest, 2, &request, |create| create.container = "../c".into()).await,
        Code::Malformed,
        "id",
    );
    assert_eq!(vm.machine.take(), ["writable"]);
}

#[tokio::test]
async fn the_host_gets_no_input_signal_or_evidence_beyond_the_grant() {
    let scene = Scene::with(|terms| terms.containers[0].signals = [10].into()).await;
    let vm = scene.running().await;
    let mut host = vm.as_host().await;
    vm.machine.take();
    refused(host.read(Stdio::Stdin).await, Code::NotGranted, "(stdin)");
    refused(host.read(Stdio::Unspecified).await, Code::NotGranted, "does not know this stream");
    refused(host.call(kill(1, false)).await, Code::NotGranted, "SIGHUP");
    refused(host.call(kill(15, true)).await, Code::NotGranted, "every process");
    refused(
        host.call(Call::Resize(Resize { id: Some(process()), rows: 1, columns: 1 })).await,
        Code::NotGranted,
        "(terminal)",
    );
    refused(
        host.call(Call::Attest(Nonce { nonce: vec![0; 32] })).await,
        Code::Unauthenticated,
        "only an owner",
    );
    for call in [kill(10, false), kill(15, false), kill(9, true)] {
        host.call(call).await.unwrap();
    }
    vm.over_tls(&scene.alice.credential, true).await.call(kill(1, false)).await.unwrap();
    assert_eq!(vm.machine.take(), ["signal 10", "signal 15", "signal 9", "signal 1"]);
}

#[tokio::test]
async fn the_host_cannot_lead_loopback_addresses_to_itself() {
    let scene = Scene::new().await;
    let vm = scene.bind(scene.image.selector(None)).await.unwrap();
    let mut host = vm.as_host().await;
    for address in [vec![127, 0, 0, 2], std::net::Ipv6Addr::LOCALHOST.octets().into()] {
        let prefix = Prefix { length: 8 * address.len() as u32, address };
        let route = Route { destination: Some(prefix.clone()), gateway: Vec::new() };
        for interface in [
            Interface { addresses: vec![prefix], ..Default::default() },
            Interface { routes: vec![route], ..Default::default() },
        ] {
            refused(
                host.call(Call::Configure(Configure {
                    interfaces: vec![Interface { name: "a".into(), ..Default::default() }, interface],
                    ..Default::default()
                }))
                .await,
                Code::NotGranted,
                "loopback",
            );
        }
    }
    assert!(vm.machine.take().is_empty());
}

#[tokio::test]
async fn the_host_names_no_interface_that_is_a_path_or_a_setting_for_all() {
    let mut host = Scene::new().await.running().await.as_host().await;
    let named = |name: &str| Interface { name: name.into(), ..Default::default() };
    for names in [&["lo"][..], &["all"], &["default"], &[".."], &["a/../lo"], &["eth0", ""]] {
        let interfaces = names.iter().copied().map(named).collect();
        refused(
            host.call(Call::Configure(Configure { interfaces, ..Default::default() })).await,
            Code::Malformed,
            "interface",
        );
    }
    let interfaces = (0..33).map(|number| named(&format!("eth{number}"))).collect();
    refused(
        host.call(Call::Configure(Configure { interfaces, ..Default::default() })).await,
        Code::Unsupported,
        "32 networks",
    );
}

#[tokio::test]
async fn the_host_may_change_the_resolver_and_not_the_hosts_file() {
    let vm = Scene::new().await.running().await;
    let mut host = vm.as_host().await;
    vm.machine.take();
    host.call(Call::Configure(Configure { hosts: b"10.0.0.1 a".into(), ..Default::default() }))
        .await
        .unwrap();
    assert!(vm.machine.take().is_empty());
    host.call(Call::Configure(Configure { resolv_conf: b"search a".into(), ..Default::default() }))
        .await
        .unwrap();
    assert_eq!(vm.machine.take(), ["configure"]);
}

#[tokio::test]
async fn the_host_serves_only_the_shares_that_the_grant_names() {
    let scene =
        Scene::with(|terms| terms.containers[0].shares = [("/in".into(), Default::default())].into()).await;
    let mut host = scene.bind(scene.image.selector(None)).await.unwrap().as_host().await;
    let share =
        |path: &str| Open { share: Some(Share { path: path.into(), ..Share::default() }), ..Open::default() };
    refused(host.open(share("/bin")).await, Code::NotGranted, "(shares)");
    host.open(share("/in")).await.unwrap();
    let asking = |path: &str, writable| ContainerRequest {
        shares: [(path.into(), writable)].into(),
        ..Default::default()
    };
    for request in [asking("/bin", false), asking("/in", true)] {
        refused(host.create(&scene.image.manifest, 2, &request).await, Code::NotGranted, "(shares)");
    }
    host.create(&scene.image.manifest, 2, &asking("/in", false)).await.unwrap();
}

#[tokio::test]
async fn over_tls_only_the_vms_own_owner_is_obeyed() {
    let scene = Scene::new().await;
    let (vm, mallory) = (scene.running().await, scene.world.owner("mallory").await);
    for (credential, show, code) in [
        (&mallory.credential, true, Code::WrongOwner),
        (&scene.host.identity.credential, true, Code::WrongRole),
        (&scene.alice.credential, false, Code::Unauthenticated),
    ] {
        let mut caller = vm.over_tls(credential, show).await;
        refused(caller.call(kill(9, false)).await, code, "");
        refused(caller.read(Stdio::Stdout).await, code, "");
    }
}

#[tokio::test]
async fn output_is_sealed_to_the_owner() {
    let scene = Scene::new().await;
    let image = Image::of(&scene.alice);
    image.grant(&scene.alice, None, |terms| terms.logs = Logs::Owner(scene.alice.log_key().public())).await;
    let mut host = scene.bind(image.selector(None)).await.unwrap().as_host().await;
    host.create(&image.manifest, 2, &Default::default()).await.unwrap();
    let log = host.read(Stdio::Stdout).await.unwrap();
    assert!(!log.contains(SECRET));
    assert_eq!(host.read(Stdio::Stderr).await.unwrap(), "");

    let mut reader =
        Reader::new(scene.alice.credential.domain.clone(), scene.alice.name.clone(), scene.alice.log_key());
    let events: Vec<_> = log.lines().flat_map(|line| reader.line(line)).collect();
    assert!(
        matches!(&events[..], [Event::Opened(_), Event::Data(Output::Stdout, data)] if data.ends_with(SECRET.as_bytes())),
        "{events:?}"
    );
    reader.finish().unwrap();
}

#[tokio::test]
async fn a_one_off_grant_is_its_owners_alone() {
    let scene = Scene::new().await;
    let request = ContainerRequest { args: vec!["true".into()], ..Default::default() };
    for (owner, mode) in [(&scene.host.identity.owner, "local"), (&scene.alice, "remote")] {
        let (vm, one_off) =
            (scene.host.vm().await, owner.one_off(Vec::new(), request.clone(), None).unwrap());
        let (mut host, mut caller) = (vm.as_host().await, vm.over_tls(&owner.credential, true).await);
        refused(host.bind(one_off.selector.clone()).await, Code::WrongOwner, "over mutual TLS");
        assert_eq!(caller.bind(one_off.selector).await.unwrap().mode, mode);
        caller
            .create_with(&one_off.manifest, 0, &one_off.request, |create| create.key = Some(one_off.key))
            .await
            .unwrap();
        refused(host.start().await, Code::NotGranted, "only the VM's owner");
        for call in [Call::Limit(Default::default()), Call::Measure(process())] {
            refused(host.call(call).await, Code::NotGranted, "only the VM's owner");
        }
        refused(
            host.open(Open { resolver: true, ..Open::default() }).await,
            Code::NotGranted,
            "only the VM's owner",
        );
        refused(host.read(Stdio::Stdout).await, Code::NotGranted, "only the VM's owner");
        caller.start().await.unwrap();
    }

    let neighbour = Host::start(&scene.world, "two").await.identity.owner;
    let mut caller = scene.host.vm().await.over_tls(&neighbour.credential, true).await;
    refused(
        caller.bind(neighbour.one_off(Vec::new(), request, None).unwrap().selector).await,
        Code::WrongHost,
        "its own host",
    );
}

#[tokio::test]
async fn a_host_that_grants_itself_a_sealed_image_gets_no_key() {
    let scene = Scene::new().await;
    let (owner, vm) = (&scene.host.identity.owner, scene.host.vm().await);
    let grant = owner.credential.sign(&Grant::new(&scene.image.terms(owner), None).unwrap()).unwrap();
    let mut caller = vm.over_tls(&owner.credential, true).await;
    caller.bind(Selector { choice: Some(Choice::OneOff(grant)), kept_disk: None }).await.unwrap();
    refused(caller.create(&scene.image.manifest, 2, &Default::default()).await, Code::NotGranted, "no key");
}

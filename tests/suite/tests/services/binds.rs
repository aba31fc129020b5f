//! The bind, when a Root VM or a VM has been taken over.

use std::sync::Arc;

use tcx_client::Deploy;
use tcx_evidence::{Purpose, host_data, snp};
use tcx_guest::Guest;
use tcx_pki::{
    BoxKey, Code, Credential, Result, Role, Secret, Subject, Time, Validity, random, statements::Receipt,
};
use tcx_policy::Grant;
use tcx_proto::{
    Message, Reply,
    common::{BindRequest, Binding, Chain, Selector, Version},
    root_vm::{
        CertifyRequest, Injection,
        root_vm_client::RootVmClient,
        root_vm_server::{self, RootVmServer},
    },
};
use tcx_root_vm::RootVm;
use tcx_transport::{ask, serve};
use tonic::Request;

use crate::world::{Host, Launch, Scene, Upstream, Vm, refused};

pub async fn request(guest: &Guest, selector: &Selector) -> BindRequest {
    let (nonce, selector) = (random(), selector.encode_to_vec());
    let attestation = guest.attest(Purpose::Bind { nonce: &nonce, selector: &selector }).await.unwrap();
    BindRequest { attestation: Some(attestation.into()), nonce: nonce.into(), selector }
}

async fn bind(scene: &Scene, caller: &Credential, request: BindRequest) -> Result<Binding> {
    let before = scene.world.binds();
    let outcome = ask("", Deploy::connect(&scene.world.address, caller).await?.rpc.bind(request)).await;
    assert_eq!(scene.world.binds(), before + usize::from(outcome.is_ok()));
    outcome
}

/// The scene, a Root VM's certificate, and a request of a fresh VM.
async fn ready() -> (Scene, Credential, BindRequest) {
    let scene = Scene::new().await;
    let root_vm = scene.host.root_vm_credential().await;
    let request =
        request(&scene.host.agent_launch().guest().await.unwrap(), &scene.image.selector(None)).await;
    (scene, root_vm, request)
}

#[tokio::test]
async fn only_the_vm_can_open_the_keys() {
    let scene = Scene::new().await;
    let (root_vm, guest) =
        (scene.host.broken_root_vm().await, scene.host.agent_launch().guest().await.unwrap());
    let binding =
        bind(&scene, &root_vm.certified().unwrap().0, request(&guest, &scene.image.selector(None)).await)
            .await
            .unwrap();
    assert_eq!(
        **guest.encryption.open(Receipt::KEYS_CONTEXT, &binding.keys).unwrap(),
        *scene.image.key.expose()
    );
    assert!(root_vm.encryption.open(Receipt::KEYS_CONTEXT, &binding.keys).is_err());
    assert!(!binding.encode_to_vec().windows(32).any(|bytes| bytes == scene.image.key.expose()));
}

#[tokio::test]
async fn a_root_vm_cannot_put_in_its_own_key_or_choice() {
    let (scene, root_vm, request) = ready().await;
    let mut own_key = request.clone();
    own_key.attestation.as_mut().unwrap().encryption_key =
        BoxKey::from_seed(&Secret::random()).public().0.into();
    let own_choice =
        BindRequest { selector: scene.image.selector(Some(scene.grant)).encode_to_vec(), ..request.clone() };
    let own_nonce = BindRequest { nonce: vec![0; 32], ..request.clone() };
    for changed in [own_key, own_choice, own_nonce] {
        refused(
            bind(&scene, &root_vm, changed).await,
            Code::ReplayedEvidence,
            "another key, connection or request",
        );
    }
    bind(&scene, &root_vm, request).await.unwrap();
}

#[tokio::test]
async fn only_a_root_vms_certificate_asks_for_a_bind() {
    let (scene, _, request) = ready().await;
    refused(
        bind(&scene, &scene.host.identity.credential, request.clone()).await,
        Code::WrongRole,
        "a host cannot be used as that of a Root VM",
    );
    refused(
        bind(&scene, &scene.alice.credential, request).await,
        Code::WrongRole,
        "an owner cannot be used as that of a Root VM",
    );
}

#[tokio::test]
async fn a_root_vm_binds_only_on_its_own_standing_host() {
    let (scene, root_vm, request) = ready().await;
    let other = Host::start(&scene.world, "two").await.root_vm_credential().await;
    refused(bind(&scene, &other, request.clone()).await, Code::WrongHost, "another chip");
    scene.world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    refused(bind(&scene, &root_vm, request).await, Code::RevokedHost, "host one was revoked");
    let (_, last) = scene.world.service.events(0).unwrap().pop().unwrap();
    assert!(
        last.kind == "bind-refused" && last.actor == "one" && last.detail.contains("revoked-host"),
        "{last:?}"
    );
}

#[tokio::test]
async fn a_vm_binds_once_whatever_evidence_it_brings() {
    let scene = Scene::new().await;
    let (root_vm, launch, selector) =
        (scene.host.root_vm_credential().await, scene.host.agent_launch(), scene.image.selector(None));
    let guest = launch.guest().await.unwrap();
    let first = request(&guest, &selector).await;
    bind(&scene, &root_vm, first.clone()).await.unwrap();
    refused(bind(&scene, &root_vm, first).await, Code::ReplayedEvidence, "used for a bind already");
    refused(
        bind(&scene, &root_vm, request(&guest, &selector).await).await,
        Code::SecondBind,
        "bound only once",
    );
    // Its owner has taken it over, and makes new keys in it.
    refused(
        bind(&scene, &root_vm, request(&launch.guest().await.unwrap(), &selector).await).await,
        Code::SpentVm,
        "spent",
    );
}

#[tokio::test]
async fn a_vm_spends_itself_straight_after_its_binds_evidence_even_if_that_is_refused() {
    let scene = Scene::new().await;
    let launch = scene.host.agent_launch();
    let vm = Vm::boot(launch.clone()).await.unwrap();
    assert_eq!(*launch.reports.lock().unwrap(), (None, 1));
    refused(vm.as_host().await.bind(scene.image.selector(Some(scene.image.id))).await, Code::NoGrant, "");
    assert_eq!(*launch.reports.lock().unwrap(), (Some(2), 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn racing_binds_do_not_pass_a_grants_cap() {
    let scene = Scene::with(|terms| terms.max_binds = Some(2)).await;
    let mut callers = Vec::new();
    for _ in 0..6 {
        callers.push(scene.host.vm().await.as_host().await);
    }
    let outcomes = futures_util::future::join_all(
        callers.iter_mut().map(|caller| caller.bind(scene.image.selector(None))),
    )
    .await;
    assert_eq!((outcomes.iter().flatten().count(), scene.world.binds()), (2, 2));
    refused(scene.bind(scene.image.selector(None)).await, Code::ExhaustedGrant, "max_binds");
}

#[tokio::test]
async fn a_vm_that_was_launched_for_a_grant_takes_no_other() {
    let scene = Scene::new().await;
    let other = scene.image.grant(&scene.alice, None, |terms| terms.containers[0].stdin = true).await;
    let launch = pinned_launch(&scene);
    let attempt = async |grant| {
        Vm::boot(launch.clone()).await.unwrap().as_host().await.bind(scene.image.selector(Some(grant))).await
    };
    refused(attempt(other).await, Code::NotGranted, "launched for another grant than");
    assert_eq!(scene.world.binds(), 0);
    attempt(scene.grant).await.unwrap();
}

#[tokio::test]
async fn a_vm_cannot_renew_with_anothers_receipt() {
    let (scene, root_vm, request) = ready().await;
    let receipt = bind(&scene, &root_vm, request).await.unwrap().receipt;
    let guest = scene.host.agent_launch().guest().await.unwrap();
    let (channel, session) = guest.upstream(Role::RootVm, None).await.unwrap();
    let attestation =
        Some(guest.attest(Purpose::Certify { session: &session.binding }).await.unwrap().into());
    refused(
        ask("", RootVmClient::new(channel).certify(CertifyRequest { attestation, receipt })).await,
        Code::BadEvidence,
        "another VM's receipt",
    );
}

type Change = Arc<dyn Fn(&mut Binding, &mut Chain) + Send + Sync>;

/// A Root VM that changes what it injects.
#[derive(Clone)]
struct Swapper(RootVm, Change);

#[tonic::async_trait]
impl root_vm_server::RootVm for Swapper {
    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        self.0.hello(request).await
    }

    async fn certify(&self, request: Request<CertifyRequest>) -> Reply<Chain> {
        self.0.certify(request).await
    }

    async fn bind(&self, request: Request<BindRequest>) -> Reply<Injection> {
        let mut injection = self.0.bind(request).await?;
        let Injection { binding, chain } = injection.get_mut();
        self.1(binding.as_mut().unwrap(), chain.as_mut().unwrap());
        Ok(injection)
    }
}

#[tokio::test]
async fn a_root_vm_that_swaps_anything_is_found_out() {
    let (scene, root_vm, earlier) = ready().await;
    let earlier = bind(&scene, &root_vm, earlier).await.unwrap();
    let mut terms = scene.image.terms(&scene.alice);
    terms.containers[0].args = vec!["sh".into()];
    let looser = scene.alice.credential.sign(&Grant::new(&terms, None).unwrap()).unwrap();
    let (domain, keys) = (root_vm.domain.clone(), earlier.keys.clone());
    let resigned = move |receipt: &[u8]| {
        root_vm.sign(&domain.open_undated::<Receipt>(receipt).unwrap().document).unwrap()
    };
    let changes: [(Change, &str); 4] = [
        (Arc::new(move |binding, _| binding.grant = looser.clone()), "another policy"),
        (Arc::new(move |binding, _| binding.keys = keys.clone()), "other keys"),
        (Arc::new(move |binding, _| *binding = earlier.clone()), "the receipt of another bind"),
        (Arc::new(move |binding, _| binding.receipt = resigned(&binding.receipt)), "did not sign"),
    ];

    for (change, words) in changes {
        let vm = behind_a_swapper(&scene, scene.host.agent_launch(), change).await;
        let mut host = vm.as_host().await;
        refused(host.bind(scene.image.selector(None)).await, Code::SwappedPolicy, words);
        refused(
            host.create(&scene.image.manifest, 2, &Default::default()).await,
            Code::OutOfOrder,
            "not bound",
        );
        assert!(vm.machine.take().is_empty());
    }
}

#[tokio::test]
async fn a_vm_takes_no_certificate_for_another_key() {
    let scene = Scene::new().await;
    let subject = Subject::new(Role::Vm, "other".parse().unwrap());
    let foreign = scene
        .host
        .root_vm_credential()
        .await
        .delegate(&subject, Validity { from: Time(0), until: Time(u64::MAX) })
        .unwrap()
        .chain;
    let vm = behind_a_swapper(
        &scene,
        scene.host.agent_launch(),
        Arc::new(move |_, chain| chain.certificates = foreign.clone()),
    )
    .await;
    refused(vm.as_host().await.bind(scene.image.selector(None)).await, Code::BadCertificate, "another key");
}

#[tokio::test]
async fn not_even_the_deploy_service_swaps_a_grant_that_was_named_or_pinned() {
    let scene = Scene::new().await;
    let (service, mut terms) = (scene.world.service_credential(), scene.image.terms(&scene.alice));
    terms.containers[0].stdin = true;
    let looser = Grant::new(&terms, None).unwrap();
    let (id, signed) = (looser.id(), scene.alice.credential.sign(&looser).unwrap());
    let swap: Change = Arc::new(move |binding, _| {
        let receipt = Receipt {
            grant: id,
            ..service.domain.open_undated::<Receipt>(&binding.receipt).unwrap().document
        };
        (binding.receipt, binding.grant) = (service.sign(&receipt).unwrap(), signed.clone());
    });
    let bind = async |launch, grant| {
        behind_a_swapper(&scene, launch, swap.clone())
            .await
            .as_host()
            .await
            .bind(scene.image.selector(grant))
            .await
    };
    refused(
        bind(scene.host.agent_launch(), Some(scene.grant)).await,
        Code::SwappedPolicy,
        "than the one asked for",
    );
    refused(bind(pinned_launch(&scene), None).await, Code::NotGranted, "launched for another grant");
}

async fn behind_a_swapper(scene: &Scene, mut launch: Launch, change: Change) -> Vm {
    let (broken, swapper) = (scene.host.broken_root_vm().await, Swapper(scene.host.root_vm.clone(), change));
    launch.relays.upstream = Upstream::Server(Arc::new(move |io| {
        let (broken, server) = (broken.clone(), RootVmServer::new(swapper.clone()));
        tokio::spawn(async move {
            let (io, session) = broken.accept(io).await.unwrap();
            serve(io, server, Some(session)).await;
        });
    }));
    Vm::boot(launch).await.unwrap()
}

fn pinned_launch(scene: &Scene) -> Launch {
    let mut launch =
        scene.host.agent_launch().with(snp::HOST_DATA, &host_data(scene.image.domain, Some(scene.grant)));
    launch.relays.pinned_grant = Some(scene.grant);
    launch
}

//! What `tcx attest` concludes.

use tcx_client::{
    Identity,
    attest::{Expectation, Report, attest},
};
use tcx_evidence::{Outcome, Purpose};
use tcx_pki::{
    Code, Digest, Role, SigningKey, Subject, Validity,
    statements::{Mode, Receipt},
};
use tcx_proto::{
    Reply,
    agent::{self, Frame, Proof, agent_server, request::Call, response::Answer},
    common::Version,
    reply,
};
use tcx_transport::{Io, Session, serve, tls};
use tonic::{Request, Status, Streaming};

use crate::world::{HOUR, Scene};

fn of(owner: &Identity) -> Expectation {
    Expectation { owner: owner.name.clone(), grant: None, image: None }
}

async fn verdict(io: impl Io, scene: &Scene, expected: Expectation) -> Report {
    attest(io, &scene.alice, &scene.alice.deploy().await.unwrap(), &expected).await.unwrap()
}

fn failures(report: &Report) -> Vec<(&str, Code)> {
    let failed: Vec<_> = report
        .checks
        .iter()
        .filter(|check| check.result == Outcome::Fail)
        .map(|check| (check.name, check.code.unwrap()))
        .collect();
    assert_eq!(report.ok, failed.is_empty());
    failed
}

#[tokio::test]
async fn the_vm_must_be_bound_as_expected() {
    let scene = Scene::new().await;
    let (vm, alice) = (scene.running().await, || of(&scene.alice));
    let report = verdict(
        vm.owners_port(),
        &scene,
        Expectation { grant: Some(scene.grant.short()), image: Some(scene.image.id), ..alice() },
    )
    .await;
    assert!(
        report.ok && !report.confidential && report.verdict.contains("simulated: not confidential"),
        "{report:?}"
    );

    for (expected, failure) in [
        (of(&scene.host.identity.owner), ("owner", Code::WrongOwner)),
        (Expectation { grant: Some("0".repeat(12)), ..alice() }, ("grant", Code::NotGranted)),
        (Expectation { image: Some(Digest([0; 32])), ..alice() }, ("image", Code::WrongImage)),
    ] {
        assert_eq!(failures(&verdict(vm.owners_port(), &scene, expected).await), [failure]);
    }
    assert_eq!(
        failures(&verdict(scene.host.vm().await.owners_port(), &scene, alice()).await),
        [("owner", Code::NoGrant)]
    );
}

#[tokio::test]
async fn a_verdict_follows_the_domains_present_state() {
    let scene = Scene::new().await;
    let vm = scene.running().await;
    let check = async || verdict(vm.owners_port(), &scene, of(&scene.alice)).await;
    scene.world.pass(25 * HOUR);
    assert_eq!(failures(&check().await), [("platform", Code::ExpiredCertificate)]);
    scene.host.root_vm.attest().await.unwrap();
    vm.agent.certify().await.unwrap();
    assert_eq!(failures(&check().await), []);

    let service = &scene.world.service;
    service.revoke_host(&"one".parse().unwrap()).unwrap();
    assert_eq!(failures(&check().await), [("root_vm", Code::InvalidRootVm)]);
    service.remove_references(&service.references().unwrap()[0].release).unwrap();
    assert_eq!(failures(&check().await), [("measurement", Code::UnknownMeasurement)]);
}

/// It ends TLS under a certificate from a broken Root VM, and shows a real guest's evidence of what it likes.
#[derive(Clone)]
struct Impostor {
    guest: std::sync::Arc<tcx_guest::Guest>,
    is_fresh: bool,
    receipt: Vec<u8>,
    images: Vec<Digest>,
}

#[tonic::async_trait]
impl agent_server::Agent for Impostor {
    type StreamStream = futures_util::stream::Empty<Result<Frame, Status>>;

    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn call(&self, request: Request<agent::Request>) -> Reply<agent::Response> {
        let session = if self.is_fresh { Session::of(&request).unwrap().binding } else { [0; 32] };
        let Some(Call::Attest(nonce)) = request.into_inner().call else { panic!("not a challenge") };
        let attestation = self
            .guest
            .attest(Purpose::Prove {
                nonce: &nonce.nonce,
                session: &session,
                receipt: &self.receipt,
                images: &self.images,
            })
            .await
            .unwrap();
        reply(Ok(agent::Response {
            answer: Some(Answer::Proof(Proof {
                attestation: Some(attestation.into()),
                receipt: self.receipt.clone(),
                images: self.images.iter().map(|id| id.0.into()).collect(),
            })),
        }))
    }

    async fn stream(&self, _: Request<Streaming<Frame>>) -> Reply<Self::StreamStream> {
        Err(Status::unimplemented(""))
    }
}

#[tokio::test]
async fn a_root_vms_word_is_not_enough() {
    let scene = Scene::new().await;
    let (root_vm, now) = (scene.host.root_vm_credential().await, scene.world.now());
    let guest = std::sync::Arc::new(scene.host.agent_launch().guest().await.unwrap());
    let key = SigningKey::generate();
    let chain = root_vm
        .issue(
            &Subject::new(Role::Vm, "a".parse().unwrap()),
            key.public(),
            Validity { from: now, until: now.plus(HOUR) },
        )
        .unwrap();
    let credential = tcx_pki::Credential { key, chain, ..root_vm };
    for (is_fresh, code) in [(false, Code::ReplayedEvidence), (true, Code::BadEvidence)] {
        let ((near, far), credential) = (tokio::io::duplex(1 << 16), credential.clone());
        let server = agent_server::AgentServer::new(Impostor {
            guest: guest.clone(),
            is_fresh,
            receipt: Vec::new(),
            images: Vec::new(),
        });
        tokio::spawn(async move {
            let (io, session) = tls::accept(far, &credential, now).await.unwrap();
            serve(io, server, Some(session)).await;
        });
        assert_eq!(failures(&verdict(near, &scene, of(&scene.alice)).await), [("platform", code)]);
    }
}

#[tokio::test]
async fn a_vm_that_was_taken_over_can_claim_only_its_own_receipt_and_its_images() {
    let scene = Scene::new().await;
    let (root_vm, now, service) =
        (scene.host.root_vm_credential().await, scene.world.now(), scene.world.service_credential());
    let guest = std::sync::Arc::new(scene.host.agent_launch().guest().await.unwrap());
    let subject = Subject::new(Role::Vm, "a".parse().unwrap());
    guest
        .adopt(
            root_vm
                .issue(
                    &subject,
                    guest.key().signing,
                    Validity { from: now.minus(HOUR), until: now.plus(HOUR) },
                )
                .unwrap(),
            Role::Vm,
        )
        .unwrap();
    let (own, other) = (guest.key(), scene.host.agent_launch().guest().await.unwrap().key());
    let (owner, granted, zero) = (&scene.alice.name, vec![scene.image.id], Digest([0; 32]));
    for (vm, images, failed) in [
        (own, granted.clone(), vec![]),
        (other, granted.clone(), vec![("owner", Code::BadEvidence)]),
        (own, vec![], vec![("image", Code::WrongImage)]),
        (own, vec![zero], vec![("image", Code::WrongImage)]),
    ] {
        let receipt = Receipt {
            names: Vec::new(),
            version: 1,
            vm,
            nonce: zero.0,
            owner: owner.clone(),
            grant: scene.grant,
            images: granted.clone(),
            mode: Mode::Granted,
            host: owner.clone(),
            time: now,
            keys: zero,
        };
        let impostor = Impostor {
            guest: guest.clone(),
            is_fresh: true,
            receipt: service.sign(&receipt).unwrap(),
            images,
        };
        let (near, far) = tokio::io::duplex(1 << 16);
        tokio::spawn(async move {
            let guest = impostor.guest.clone();
            let (io, session) = guest.accept(far).await.unwrap();
            serve(io, agent_server::AgentServer::new(impostor), Some(session)).await;
        });
        assert_eq!(failures(&verdict(near, &scene, of(&scene.alice)).await), failed);
    }
}

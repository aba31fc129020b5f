//! The socket for applications: evidence, and sealing.

use std::sync::Arc;

use tcx_client::{
    Identity,
    attest::{Expectation, Report},
};
use tcx_evidence::{Attestation, Evidence, Expected, GuestRole, Purpose, Statement};
use tcx_pki::{Code, Digest};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
};

use crate::{
    world::{Host, Image, Vm, refused},
    wrapped::Pair,
};

async fn running(host: &Host, owner: &Arc<Identity>, rules: &str) -> Vm {
    let (image, vm) = (Image::of(owner), host.vm().await);
    let rules = rules.split(", ").map(|rule| rule.split_once(' ').unwrap());
    image
        .grant(owner, None, |terms| rules.for_each(|(key, value)| terms.network.add(key, value).unwrap()))
        .await;
    let mut caller = vm.as_host().await;
    caller.bind(image.selector(None)).await.unwrap();
    caller.create(&image.manifest, 2, &Default::default()).await.unwrap();
    vm
}

/// The body, or the status and the error.
async fn http(vm: &Vm, line: &str, body: &[u8]) -> Result<Vec<u8>, String> {
    let mut socket = UnixStream::connect(vm.machine.wires.socket().with_extension("api")).await.unwrap();
    let head = format!("{line} HTTP/1.0\r\nContent-Length: {}\r\n\r\n", body.len());
    socket.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
    let mut response = Vec::new();
    socket.read_to_end(&mut response).await.unwrap();
    let body = response.split_off(response.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
    match String::from_utf8_lossy(&response[9..12]) {
        status if status == "200" => Ok(body),
        status => Err(format!("{status} {}", String::from_utf8_lossy(&body))),
    }
}

async fn statement(vm: &Vm, data: &[u8]) -> Statement {
    Statement::parse(&http(vm, "POST /v1/attest", data).await.unwrap()).unwrap()
}

#[tokio::test]
async fn a_bundle_verifies_only_as_it_was_made() {
    let pair = Pair::new().await;
    let [own, other] =
        [&pair.alice, &pair.bob].map(|owner| running(&pair.hosts[0], owner, "attestation true"));
    let (own, domain) = (own.await, pair.world.service.domain().id());
    let (made, others) = (statement(&own, b"data").await, statement(&other.await, b"data").await);
    let expected = Expectation { owner: pair.alice.name.clone(), grant: None, image: Some(made.images[0]) };
    let failure = |statement: &Statement, domain| {
        Report::of_statement(statement, domain, &expected, pair.world.now())
            .checks
            .iter()
            .find_map(|check| check.code)
    };
    assert!(
        made.data.starts_with(b"data\0")
            && Report::of_statement(&made, domain, &expected, pair.world.now()).ok
    );
    assert_eq!(failure(&made, Digest([0; 32])), Some(Code::WrongDomain));
    for (changed, code) in [
        (Statement { data: [0; 64], ..made.clone() }, Code::ReplayedEvidence),
        (Statement { images: others.images.clone(), ..made.clone() }, Code::ReplayedEvidence),
        (Statement { receipt: made.receipt.clone(), ..others.clone() }, Code::ReplayedEvidence),
        (Statement { chain: others.chain.clone(), ..made.clone() }, Code::BadEvidence),
        (others, Code::WrongOwner),
    ] {
        assert_eq!(failure(&changed, domain), Some(code));
    }
    // Bob has taken a VM over, and has its processor name Alice's key.
    let purpose = Purpose::Application { data: &[1; 64], receipt: &made.receipt, images: &made.images };
    let tcx_evidence::Evidence { report, certificates, collateral, .. } =
        pair.hosts[0].agent_launch().processor.evidence(&purpose.report_data(&made.key)).unwrap();
    let forged = Statement { data: [1; 64], report, certificates, collateral, ..made.clone() };
    assert_eq!(failure(&forged, domain), Some(Code::BadSignature));
    assert!(http(&own, "POST /v1/attest", &[0; 65]).await.unwrap_err().contains("the limit is 64"));
    assert!(http(&own, "GET /v1/random", &[]).await.unwrap_err().starts_with("403 "));

    pair.world.service.revoke_host(&"one".parse().unwrap()).unwrap();
    assert_eq!(failure(&statement(&own, b"").await, domain), Some(Code::InvalidRootVm));
    pair.world.pass(std::time::Duration::from_secs(601));
    assert_eq!(failure(&made, domain), Some(Code::InvalidRootVm));
    let root_vms = statement(&own, b"").await.root_vms;
    assert_eq!(failure(&Statement { root_vms, ..made }, domain), Some(Code::BadSignature));
}

#[tokio::test]
async fn an_applications_evidence_never_passes_for_the_agents() {
    let pair = Pair::new().await;
    let vm = running(&pair.hosts[0], &pair.alice, "attestation true").await;
    let Statement { key, receipt, images, .. } = statement(&vm, b"").await;
    let (now, session) = (pair.world.now(), &[0; 32]);
    let references = pair.alice.deploy().await.unwrap().references(now).await.unwrap();
    for purpose in [
        Purpose::Certify { session },
        Purpose::Bind { nonce: session, selector: &[] },
        Purpose::Prove { nonce: session, session, receipt: &receipt, images: &images },
    ] {
        let Statement { format, report, certificates, collateral, .. } =
            statement(&vm, &purpose.report_data(&key)).await;
        let evidence = Evidence { format, report, certificates, collateral };
        let expected =
            Expected { domain: pair.world.service.domain().id(), role: GuestRole::Agent, purpose, now };
        refused(
            references.verify(&Attestation { key, pinned_grant: None, evidence }, expected),
            Code::ReplayedEvidence,
            "",
        );
    }
}

#[tokio::test]
async fn sealed_data_opens_on_any_host_and_for_no_other_owner_or_workload() {
    let pair = Pair::new().await;
    let first = running(&pair.hosts[0], &pair.alice, "name db, key tls").await;
    let sealed = http(&first, "POST /v1/seal", &[7; 1 << 20]).await.unwrap();
    let next = running(&pair.hosts[1], &pair.alice, "name db, key tls").await;
    assert_eq!(http(&next, "POST /v1/unseal", &sealed).await.unwrap(), [7; 1 << 20]);
    let public = http(&first, "GET /v1/keys/tls", &[]).await.unwrap();
    assert_eq!(http(&next, "GET /v1/keys/tls", &[]).await.unwrap(), public);
    assert!(http(&next, "POST /v1/attest", &[]).await.unwrap_err().starts_with("403 "));

    for (owner, rules, words) in [
        (&pair.bob, "name db, key tls", "another owner's"),
        (&pair.alice, "name web, key tls", "this workload is only name:web"),
        (&pair.alice, "key tls", "this workload is only grant:"),
    ] {
        let other = running(&pair.hosts[0], owner, rules).await;
        assert!(http(&other, "POST /v1/unseal", &sealed).await.unwrap_err().contains(words));
        assert_ne!(http(&other, "GET /v1/keys/tls", &[]).await.unwrap(), public);
    }
}

//! What a client in no domain can rely on: the launch data, the TLS port, and the owner's closed doors.

use std::{net::SocketAddr, process::Command, time::Duration};

use tcx_client::{
    export::Export,
    outside::{self, Demands},
};
use tcx_deploy::store::ServedNameRow;
use tcx_evidence::{Challenge, Measurement, Outcome, Served, snp};
use tcx_pki::{
    Code, Digest,
    encoding::to_json,
    served::{self, ServedKey},
    warrants::CertificateOrder,
};
use tcx_policy::{Terms, network::Door};
use tcx_proto::{
    agent::{AttachWritable, Configure, Kill, Open, Stdio, open::History, request::Call},
    common::{Empty, Selector, Signed, selector::KeptDisk},
};
use tcx_transport::tls::public::{self, EVIDENCE, Hello, Shown, Unverified};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    credentials::exec,
    world::{Image, Scene, Vm, World, process, refused},
};

const PORT: u16 = 16443;
const NAME: &str = "api.example";
const STRICT: &str = "verifiable true, deny-owner all";

/// `rules` are `KEY VALUE`, between commas and spaces.
fn serving(rules: &str) -> impl FnOnce(&mut Terms) {
    let rules = format!("tls {PORT}, tls-name {NAME}, {rules}");
    move |terms| {
        for (key, value) in rules.split(", ").map(|rule| rule.split_once(' ').unwrap()) {
            terms.network.add(key, value).unwrap();
        }
    }
}

struct Service {
    scene: Scene,
    vm: Vm,
    export: Export,
    /// How many of the program's connections have been ended by the agent.
    ended: tokio::sync::watch::Receiver<usize>,
}

impl Service {
    async fn with(rules: &str) -> Self {
        Self::of(Scene::with(serving(rules)).await, true).await
    }

    async fn of(scene: Scene, is_pinned: bool) -> Self {
        let vm = scene
            .bound(if is_pinned { scene.host.launch_for(scene.grant) } else { scene.host.agent_launch() })
            .await;
        vm.as_host().await.call(Call::Configure(Configure::default())).await.unwrap();
        let program = TcpListener::bind(vm.machine.wires.app(PORT)).await.unwrap();
        let (count, ended) = tokio::sync::watch::channel(0);
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = program.accept().await {
                let _ = stream.write_all(b"answer").await.and(stream.shutdown().await);
                let _ = stream.read_to_end(&mut Vec::new()).await;
                count.send_modify(|count| *count += 1);
            }
        });
        Self { export: export(&scene, scene.grant).await, scene, vm, ended }
    }

    fn address(&self) -> SocketAddr {
        self.vm.machine.wires.front(PORT)
    }

    /// The checks that fail. If none does, the program must answer on that connection.
    async fn failures(&self, at: SocketAddr, exports: &[Export], demands: Demands) -> Vec<&'static str> {
        let io = TcpStream::connect(at).await.unwrap();
        let (finding, io) =
            outside::verify((io, NAME), exports, &demands, self.scene.world.now()).await.unwrap();
        let failed = finding.checks.iter().filter(|check| check.result == Outcome::Fail);
        let failed: Vec<_> = failed.map(|check| check.name).collect();
        assert_eq!([finding.ok, io.is_some(), finding.pin.is_some()], [failed.is_empty(); 3], "{finding:?}");
        assert!(!finding.confidential);
        if let Some(mut io) = io {
            let mut answer = [0; 6];
            io.read_exact(&mut answer).await.unwrap();
            assert_eq!(&answer, b"answer");
        }
        failed
    }

    async fn against(&self, export: &Export) -> Vec<&'static str> {
        self.failures(self.address(), std::slice::from_ref(export), lenient()).await
    }

    /// Through a proxy that ends TLS with a key of its own, and answers with `evidence` for the nonce.
    async fn through(
        &self,
        evidence: impl AsyncFnOnce([u8; 32], [u8; 32], Digest) -> Served,
    ) -> Vec<&'static str> {
        let (listener, key) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), ServedKey::generate().unwrap());
        let proxy = async {
            let (alice, request) = (&self.scene.alice, key.request(Vec::new()).unwrap());
            let dates = served::describe(&alice.credential.chain[0]).unwrap().1;
            let chain = alice.credential.issue_served(&request, (&alice.name, vec![NAME.into()]), dates);
            let shown = Shown::new(&key, chain.unwrap()).unwrap();
            let hello = Hello::read(listener.accept().await.unwrap().0).await.unwrap();
            let ((mut io, session), mut nonce) =
                (hello.answer(shown, Some(EVIDENCE)).await.unwrap(), [0; 32]);
            io.read_exact(&mut nonce).await.unwrap();
            let json = to_json(&evidence(nonce, session, key.id()).await).unwrap();
            io.write_all(&[&u32::try_from(json.len()).unwrap().to_be_bytes()[..], &json, b"answer"].concat())
                .await
                .unwrap();
            io.flush().await.unwrap();
            io
        };
        let exports = [self.export.clone()];
        tokio::join!(self.failures(listener.local_addr().unwrap(), &exports, lenient()), proxy).0
    }

    async fn evidence(&self, nonce: [u8; 32]) -> Served {
        let stream = TcpStream::connect(self.address()).await.unwrap();
        let Unverified { mut io, .. } = public::connect(stream, NAME).await.unwrap();
        io.write_all(&nonce).await.unwrap();
        io.flush().await.unwrap();
        Served::parse(&framed(io).await).unwrap()
    }
}

async fn framed(mut io: impl AsyncRead + Unpin) -> Vec<u8> {
    let mut bytes = vec![0; io.read_u32().await.unwrap() as usize];
    io.read_exact(&mut bytes).await.unwrap();
    bytes
}

async fn export(scene: &Scene, grant: Digest) -> Export {
    let export = scene.alice.deploy().await.unwrap().export(&[grant.to_string()]).await.unwrap();
    Export::parse(&to_json(&export).unwrap()).unwrap()
}

fn lenient() -> Demands {
    Demands { allow_sim: true, ..Demands::default() }
}

#[tokio::test]
async fn only_the_expected_release_domain_and_grant_pass() {
    let service = Service::with(STRICT).await;
    let Service { scene, export: own, .. } = &service;
    assert_eq!(service.against(own).await, [""; 0]);

    let other_image =
        export(scene, Image::of(&scene.alice).grant(&scene.alice, None, serving(STRICT)).await).await;
    assert_eq!(service.against(&other_image).await, ["grant"]);
    assert_eq!(service.failures(service.address(), &[other_image, own.clone()], lenient()).await, [""; 0]);

    let elsewhere = Scene::with(serving(STRICT)).await;
    assert_eq!(service.against(&export(&elsewhere, elsewhere.grant).await).await, ["domain"]);

    let mut release = own.references.values.clone();
    release[0].measurement = Measurement([7; 48]);
    let (exports, release) = (std::slice::from_ref(own), Some(release));
    assert_eq!(
        service.failures(service.address(), exports, Demands { release, ..lenient() }).await,
        ["release"]
    );
    assert_eq!(service.failures(service.address(), exports, Demands::default()).await, ["platform"]);
}

#[tokio::test]
async fn a_grant_that_lets_its_owner_in_passes_only_by_the_clients_leave() {
    for (denied, open) in
        [("cp,port-forward", Door::Exec), ("exec,port-forward", Door::Cp), ("exec,cp", Door::PortForward)]
    {
        let service = Service::with(&format!("verifiable true, deny-owner {denied}")).await;
        assert_eq!(service.against(&service.export).await, ["owner"]);
        let demands = Demands { allow_owner: [open].into(), ..lenient() };
        assert_eq!(
            service.failures(service.address(), std::slice::from_ref(&service.export), demands).await,
            [""; 0]
        );
    }
}

#[tokio::test]
async fn the_deploy_services_word_on_the_grant_is_not_enough() {
    // Even if it is pinned, a VM of this grant could have a disk that the service wrote.
    for is_pinned in [false, true] {
        let service = Service::of(Scene::with(serving("deny-owner all")).await, is_pinned).await;
        assert_eq!(service.against(&service.export).await, ["grant"]);
    }
}

#[tokio::test]
async fn replayed_relayed_and_rewritten_evidence_fails() {
    let service = Service::with(STRICT).await;
    let recorded = service.evidence([1; 32]).await;
    assert_eq!(service.through(async |_, _, _| recorded).await, ["nonce", "connection"]);
    assert_eq!(service.through(async |nonce, _, _| service.evidence(nonce).await).await, ["connection"]);

    // Each of the three is in the report.
    for changed in 0..3 {
        let rewritten = async |nonce, session, served| {
            let mut genuine = service.evidence(if changed == 0 { [1; 32] } else { nonce }).await;
            match changed {
                0 => genuine.challenge.nonce = nonce,
                1 => genuine.challenge.session = session,
                _ => genuine.challenge.served = served,
            }
            genuine
        };
        assert_eq!(service.through(rewritten).await, ["platform"]);
    }
}

#[tokio::test]
async fn an_export_cannot_show_other_terms_than_its_grants() {
    let scene = Scene::with(serving("verifiable true, deny-owner cp")).await;
    let text = String::from_utf8(to_json(&export(&scene, scene.grant).await).unwrap()).unwrap();
    let (domain, other) = (scene.image.domain.to_string(), Digest([1; 32]).to_string());
    refused(
        Export::parse(text.replace(r#"["cp"]"#, r#"["exec"]"#).as_bytes()),
        Code::Malformed,
        "not those of grant",
    );
    let without_image = text.replacen(&scene.image.id.to_string(), &other, 1);
    refused(Export::parse(without_image.as_bytes()), Code::Malformed, "images are not those");
    refused(Export::parse(text.replacen(&domain, &other, 1).as_bytes()), Code::Malformed, "not its domain's");
    refused(
        Export::parse(text.replacen(r#""version":1"#, r#""version":2"#, 1).as_bytes()),
        Code::UnsupportedVersion,
        "",
    );
}

#[tokio::test]
async fn a_verifiable_grant_binds_only_a_vm_that_was_launched_for_it_with_a_new_disk() {
    let scene = Scene::with(serving(STRICT)).await;
    let keeping = |closed_by: &[u8]| Selector {
        kept_disk: Some(KeptDisk { closed_by: closed_by.into() }),
        ..scene.image.selector(None)
    };
    refused(scene.bind(scene.image.selector(None)).await, Code::NotGranted, "was not launched for it");
    let boot = async |grant| Vm::boot(scene.host.launch_for(grant)).await.unwrap().as_host().await;
    refused(
        boot(Digest([1; 32])).await.bind(scene.image.selector(None)).await,
        Code::NotGranted,
        "another grant",
    );
    refused(boot(scene.grant).await.bind(keeping(&[1; 32])).await, Code::NotGranted, "no earlier VM's disk");
    assert_eq!(scene.world.binds(), 0);

    let mut host = boot(scene.grant).await;
    assert!(!host.bind(keeping(&[])).await.unwrap().keeps_disk);
    host.call(Call::AttachWritable(AttachWritable { lun: 9, size_mib: 64 })).await.unwrap();
    refused(host.call(Call::CloseWritable(Empty {})).await, Code::OutOfOrder, "disk to keep");
}

#[tokio::test]
async fn each_door_that_a_grant_closes_is_closed_to_its_owner_and_no_other_is() {
    for closed in Door::ALL {
        let scene = Scene::with(|terms| terms.network.deny_owner = [closed].into()).await;
        let vm = scene.running().await;
        let mut alice = vm.over_tls(&scene.alice.credential, true).await;
        let history = Open { id: Some(process()), history: Some(History::default()), ..Open::default() };
        let signal = Call::Kill(Kill { id: Some(process()), signal: 10, all: false });
        for (door, outcome) in [
            (Door::Exec, alice.call(exec(false)).await.err()),
            (Door::Cp, alice.call(exec(true)).await.err()),
            (Door::Cp, alice.open(Open { archive: Some(Default::default()), ..Open::default() }).await.err()),
            (Door::PortForward, alice.open(Open { forward: 80, ..Open::default() }).await.err()),
            (Door::Logs, alice.open(history).await.err()),
            (Door::Logs, alice.read(Stdio::Stdout).await.err()),
            (Door::Logs, alice.call(Call::ListChannels(Empty {})).await.err()),
        ] {
            let is_denied =
                outcome.as_ref().is_some_and(|e| e.message.contains(&format!("denies its owner {door}")));
            assert_eq!(is_denied, door == closed, "{door} with {closed} closed: {outcome:?}");
        }
        assert_eq!(alice.call(signal).await.is_err(), closed == Door::Exec);
    }
}

#[tokio::test]
async fn nothing_reaches_a_tls_port_in_the_clear() {
    let service = Service::with(STRICT).await;
    let (mut stream, mut answer) = (TcpStream::connect(service.address()).await.unwrap(), Vec::new());
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
    let _ = stream.read_to_end(&mut answer).await;
    assert_eq!(answer, b"");
}

#[tokio::test]
async fn a_name_is_one_owners_and_acme_needs_a_server() {
    let world = World::new().await;
    let put = async |owner: &tcx_client::Identity, rules| {
        let image = Image::of(owner);
        let mut terms = image.terms(owner);
        serving(rules)(&mut terms);
        owner.put_grant(&owner.deploy().await.unwrap(), &terms, None, &image.sealed, None).await
    };
    let (alice, bob) = (world.owner("alice").await, world.owner("bob").await);
    refused(
        put(&world.enrol_host("one").await.unwrap().owner, STRICT).await,
        Code::WrongRole,
        "a host gets no",
    );
    refused(put(&alice, "acme true").await, Code::Unsupported, "acme.directory");
    put(&alice, STRICT).await.unwrap();
    put(&alice, "acme false").await.unwrap();
    refused(put(&bob, STRICT).await, Code::NameTaken, "another owner of this domain serves api.example");
}

#[tokio::test]
async fn what_is_as_good_as_exec_counts_as_exec() {
    let changes: [fn(&mut Terms); 2] = [
        |terms| terms.containers[0].stdin = true,
        |terms| terms.containers[0].capabilities.extend(["CAP_SYS_ADMIN".into()]),
    ];
    for change in changes {
        let scene = Scene::with(|terms| {
            serving(STRICT)(terms);
            change(terms);
        });
        let service = Service::of(scene.await, true).await;
        assert_eq!(service.against(&service.export).await, ["owner"]);
    }
}

#[tokio::test]
async fn the_owners_file_cannot_let_a_readable_vm_pass_or_lower_the_clients_floor() {
    let mut service = Service::with(STRICT).await;
    let acceptance = &mut service.export.references.acceptance;
    (acceptance.allow_debug, acceptance.vmpl) = (true, None);
    let debug = (0x30000 | snp::POLICY_DEBUG).to_le_bytes();
    for (field, value, failed) in [
        (snp::VMPL, &[0; 4][..], &[][..]),
        (snp::VMPL, &[1, 0, 0, 0], &["platform"]),
        (snp::POLICY, &debug, &["platform"]),
    ] {
        let guest =
            service.scene.host.launch_for(service.scene.grant).with(field, value).guest().await.unwrap();
        let answer = async |nonce, session, served| {
            let challenge = Challenge { nonce, session, served };
            Served::new(challenge, guest.attest(challenge.purpose()).await.unwrap())
        };
        assert_eq!(service.through(answer).await, failed);
    }
    let demands = Demands { floors: vec!["Milan:snp=255".parse().unwrap()], ..lenient() };
    assert_eq!(
        service.failures(service.address(), std::slice::from_ref(&service.export), demands).await,
        ["platform"]
    );
}

#[tokio::test]
async fn an_owner_who_drives_the_vm_can_promise_nothing() {
    let scene = Scene::new().await;
    for (key, value) in [("deny-owner", "exec"), ("verifiable", "true")] {
        let mut network = tcx_policy::network::Network::default();
        network.add(key, value).unwrap();
        let selector = scene
            .alice
            .one_off_on(None, &network, [].into_iter().collect(), Default::default(), None)
            .unwrap()
            .selector;
        let mut caller = scene.host.vm().await.over_tls(&scene.alice.credential, true).await;
        refused(caller.bind(selector).await, Code::NotGranted, "would promise nothing");
    }
}

#[tokio::test]
async fn silent_strangers_make_way_and_a_program_can_shed_a_client() {
    let mut service = Service::with(STRICT).await;
    let mut silent = Vec::new();
    for _ in 0..300 {
        silent.push(TcpStream::connect(service.address()).await.unwrap());
    }
    let io = TcpStream::connect(service.address()).await.unwrap();
    let exports = [service.export.clone()];
    let (_, held) =
        outside::verify((io, NAME), &exports, &lenient(), service.scene.world.now()).await.unwrap();
    assert_eq!(silent[100].try_read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
    assert_eq!(silent[0].read(&mut [0]).await.unwrap_or(0), 0);
    let shed = service.ended.wait_for(|count| *count == 1);
    assert!(tokio::time::timeout(Duration::from_secs(120), shed).await.is_ok() && held.is_some());
}

#[tokio::test]
async fn a_vm_that_was_taken_over_gets_only_its_grants_certificate() {
    let order = async |scene: Scene, by_acme| {
        let (guest, key) = (scene.taken_over().await.0, ServedKey::generate().unwrap());
        let order = CertificateOrder {
            version: 1,
            request: key.request(vec!["bank.example".into()]).unwrap(),
            by_acme,
        };
        let envelope = guest.certified().unwrap().0.sign(&order).unwrap();
        let chain =
            tcx_transport::ask("", guest.warrants().await?.certify(Signed { envelope })).await?.certificates;
        assert_eq!(served::describe(&chain[0]).unwrap().0, key.id());
        Ok(String::from_utf8_lossy(&chain[0]).into_owned())
    };
    let served = || Scene::with(serving("acme false"));
    let certificate = order(served().await, false).await.unwrap();
    assert!(certificate.contains(NAME) && !certificate.contains("bank"));
    refused(order(served().await, true).await, Code::NotGranted, "no such certificate");
    refused(order(Scene::new().await, false).await, Code::NotGranted, "no such certificate");
}

#[tokio::test]
async fn a_vm_answers_no_acme_challenge_for_another_owners_name() {
    let service = Service::with(STRICT).await;
    let row = ServedNameRow {
        owner: "bob".parse().unwrap(),
        expires: tcx_pki::Time(1 << 40),
        challenge: Some(Digest([1; 32])),
    };
    service
        .scene
        .world
        .database
        .open()
        .transaction(&mut |tables| tables.put_served_name("bob.example", &row))
        .unwrap();
    let address = service.address().to_string();
    let is_shown = move |protocol: &str| {
        let arguments = ["s_client", "-connect", &address, "-servername", "bob.example", "-alpn", protocol];
        String::from_utf8_lossy(&Command::new("openssl").args(arguments).output().unwrap().stdout)
            .contains("BEGIN CERTIFICATE")
    };
    assert_eq!(
        tokio::task::spawn_blocking(move || ["http/1.1", "acme-tls/1"].map(is_shown)).await.unwrap(),
        [true, false]
    );
}

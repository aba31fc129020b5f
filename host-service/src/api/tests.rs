use tcx_pki::{Code, Credential, Digest, Subject, Time, Validity};
use tcx_proto::host::{
    DiskName, Piece, Start, attach_disks_request::Layer, host_client::HostClient, speed_client::SpeedClient,
    start, tenancy_client::TenancyClient, tunnel::Open,
};
use tcx_transport::{ask, channel, serve, tls};
use tonic::transport::Channel;

use super::*;
use crate::{collateral::Collateral, platform::Processor, user::User};

const ALWAYS: Validity = Validity { from: Time(0), until: Time(1) };

/// A host that can boot nothing.
struct Scene {
    root: Credential,
    parts: Parts,
    _dir: tempfile::TempDir,
}

struct Client {
    host: HostClient<Channel>,
    tenancy: TenancyClient<Channel>,
    speed: SpeedClient<Channel>,
}

fn member(root: &Credential, roles: [Role; 2], name: &str) -> Credential {
    let subject = |role| Subject::new(role, name.parse().unwrap());
    roles.into_iter().fold(root.clone(), |issuer, role| issuer.delegate(&subject(role), ALWAYS).unwrap())
}

impl Scene {
    async fn with(more: &str) -> Self {
        let (dir, root) = (tempfile::tempdir().unwrap(), Credential::new_root(ALWAYS).unwrap());
        let credential = member(&root, [Role::HostCa, Role::Host], "a");
        let text =
            format!("platform = 'sim'\nstate_dir = {:?}\ncollateral.fetch = false\n{more}", dir.path());
        let config = toml::from_str(&text).unwrap();
        let host = Host {
            metrics: Default::default(),
            processor: Processor::open(&config).unwrap(),
            collateral: Collateral::open(&config).unwrap(),
            user: User { uid: 1, gid: 1 },
            domains: Membership::new(credential, String::new(), dir.path().into(), true).into(),
            config,
        };
        Self { root, parts: Parts::open(Arc::new(host)).await.unwrap(), _dir: dir }
    }

    async fn connect(&self, caller: Option<&Credential>) -> Client {
        self.connect_among(&[self.parts.host.domains.first()], self.root.domain.id(), caller).await
    }

    async fn connect_among(
        &self,
        domains: &[&Arc<Membership>],
        domain: Digest,
        caller: Option<&Credential>,
    ) -> Client {
        let (near, far) = tokio::io::duplex(1 << 16);
        let wanted = tls::Server { domain, role: Role::Host, now: Some(Time(0)) };
        let credentials: Vec<_> = domains.iter().map(|domain| (&domain.credential, Time(0))).collect();
        let (connected, (io, session, index)) =
            tokio::try_join!(tls::connect(near, wanted, caller), tls::accept_among(far, &credentials))
                .unwrap();
        tokio::spawn(serve(io, self.parts.server(Caller::Remote(session, domains[index].clone())), None));
        let channel = channel(connected.io).await.unwrap();
        Client {
            host: HostClient::new(channel.clone()),
            speed: SpeedClient::new(channel.clone()),
            tenancy: TenancyClient::new(channel),
        }
    }

    async fn owner(&self, name: &str) -> Client {
        self.connect(Some(&member(&self.root, [Role::OwnerCa, Role::Owner], name))).await
    }
}

async fn refusals_of_changes(client: &mut Client) -> [Code; 10] {
    [
        ask("", client.host.acquire(AcquireRequest::default())).await.unwrap_err(),
        ask("", client.host.attach_disks(AttachDisksRequest::default())).await.unwrap_err(),
        ask("", client.host.label(LabelRequest::default())).await.unwrap_err(),
        ask("", client.host.wait(VmId::default())).await.unwrap_err(),
        ask("", client.host.release(VmId::default())).await.unwrap_err(),
        ask("", client.tenancy.renew(VmId::default())).await.unwrap_err(),
        ask("", client.tenancy.upload(futures_util::stream::empty())).await.unwrap_err(),
        ask("", client.tenancy.discard(DiskName::default())).await.unwrap_err(),
        ask("", client.tenancy.expose(VmId::default())).await.unwrap_err(),
        ask("", client.tenancy.get_quota(Empty {})).await.unwrap_err(),
    ]
    .map(|refusal| refusal.code)
}

#[tokio::test]
async fn by_default_an_owner_may_only_look_and_call_as_an_owner() {
    let scene = Scene::with("").await;
    let mut client = scene.owner("a").await;
    ask("", client.host.list(Empty {})).await.unwrap();
    assert_eq!(refusals_of_changes(&mut client).await, [Code::WrongRole; 10]);
    let mut host = scene.connect(Some(&scene.parts.host.domains.first().credential)).await;
    assert_eq!(ask("", host.host.list(Empty {})).await.unwrap_err().code, Code::WrongRole);
    assert_eq!(
        ask("", scene.connect(None).await.host.list(Empty {})).await.unwrap_err().code,
        Code::Unauthenticated
    );
}

#[tokio::test]
async fn only_the_owners_that_a_host_takes_change_anything() {
    for (terms, stranger) in [("[remote]", "other.host"), ("remote.owners = ['alice']", "bob")] {
        let scene = Scene::with(terms).await;
        assert_eq!(refusals_of_changes(&mut scene.owner(stranger).await).await, [Code::WrongOwner; 10]);
        assert_eq!(refusals_of_changes(&mut scene.connect(None).await).await, [Code::Unauthenticated; 10]);
        assert_eq!(ask("", scene.owner("alice").await.tenancy.get_quota(Empty {})).await.unwrap().host, "a");
    }
}

#[tokio::test]
async fn an_owner_names_nothing_of_the_hosts_and_stays_within_its_quota() {
    let scene = Scene::with("remote = { memory_mib = 100, vcpus = 1 }").await;
    let mut alice = scene.owner("alice").await;
    let small = AcquireRequest { id: "a".into(), memory_mib: 100, ..AcquireRequest::default() };
    for (request, code) in [
        (AcquireRequest { memory_mib: 101, ..small.clone() }, Code::OverQuota),
        (AcquireRequest { vcpus: 2, ..small.clone() }, Code::OverQuota),
        (AcquireRequest { cgroup: "/system".into(), ..small.clone() }, Code::Malformed),
        (AcquireRequest { id: "../a".into(), ..small.clone() }, Code::Malformed),
    ] {
        assert_eq!(ask("", alice.host.acquire(request)).await.unwrap_err().code, code);
    }
    let network = ask("", alice.host.attach_network(AttachNetworkRequest::default())).await.unwrap_err();
    let plain = tunnel::open(&mut alice.host, Open { id: "a".into(), as_owner: false }).await.unwrap_err();
    assert_eq!([network.code, plain.code], [Code::WrongRole; 2]);
}

#[tokio::test]
async fn an_owner_attaches_only_its_own_layers_and_sees_only_its_own_vms() {
    let scene = Scene::with("[remote]").await;
    let Parts { host, fleet, tenants } = &scene.parts;
    let (alice, digest) = ("alice".parse().unwrap(), Digest::of(b"bobs").to_string());
    let piece = Piece { digest: digest.clone(), size: 1, offset: 0, data: "x".into() };
    let mut bob = scene.owner("bob").await;
    assert_eq!(ask("", bob.tenancy.upload(futures_util::stream::iter([piece]))).await.unwrap().bytes, 1);

    let lease = Some(crate::vm::Lease { owner: Name::clone(&alice), id: "a".into(), attempt: String::new() });
    let (id, size) = (qualified(&alice, "a"), Size { memory_mib: 64, vcpus: 1 });
    let mut record = Record { lease, ..Record::new(host, &id, Guest::Agent, size, None) };
    record.labels.owner = "bob".into();
    let (vm, tenant) = (fleet.pretend(record), tenants.admit(&alice).unwrap().0);
    let layer = |path: &str| vec![Layer { digest: digest.clone(), path: path.into() }];
    for (request, code) in [
        (AttachDisksRequest { layers: layer(""), ..Default::default() }, Code::BadLayer),
        (AttachDisksRequest { layers: layer("/etc/passwd"), ..Default::default() }, Code::WrongRole),
        (AttachDisksRequest { writable_path: "/etc/passwd".into(), ..Default::default() }, Code::WrongRole),
    ] {
        assert_eq!(tenant.find_disks(vm.clone(), request).await.unwrap_err().code, code);
    }
    let disk = |writable_mib, name: &str| {
        let request = AttachDisksRequest { writable_mib, kept_as: name.into(), ..Default::default() };
        tenant.find_disks(vm.clone(), request)
    };
    assert_eq!(disk(64, "a").await.unwrap(), disk(64, "a").await.unwrap());
    for (mib, name) in [(1024, "a"), (64, "b"), (64, "")] {
        assert_eq!(disk(mib, name).await.unwrap_err().code, Code::OutOfOrder);
    }

    assert_eq!(ask("", scene.owner("alice").await.host.list(Empty {})).await.unwrap().vms[0].id, "a");
    assert!(ask("", bob.host.list(Empty {})).await.unwrap().vms.is_empty());
    for id in ["a".into(), id] {
        let refusals = [
            ask("", bob.host.wait(VmId { id: id.clone() })).await.unwrap_err(),
            ask("", bob.tenancy.renew(VmId { id: id.clone() })).await.unwrap_err(),
            ask("", bob.tenancy.expose(VmId { id: id.clone() })).await.unwrap_err(),
            ask("", bob.host.label(LabelRequest { id: id.clone(), labels: None })).await.unwrap_err(),
            ask("", bob.host.attach_disks(AttachDisksRequest { id: id.clone(), ..Default::default() }))
                .await
                .unwrap_err(),
            tunnel::open(&mut bob.host, Open { id: id.clone(), as_owner: true }).await.unwrap_err(),
        ];
        assert!(refusals.iter().all(|refusal| refusal.code == Code::NotFound), "{refusals:?}");
        // Nothing would end this VM, so a release that reached it would never return.
        ask("", bob.host.release(VmId { id })).await.unwrap();
    }
}

#[tokio::test]
async fn an_owner_that_has_used_its_turns_holds_up_only_itself() {
    let scene = Scene::with("remote.vcpus = 0").await;
    let tenant = scene.parts.tenants.admit(&"alice".parse().unwrap()).unwrap().0;
    let mut turns = Vec::new();
    for _ in 0..2 {
        turns.push(tenant.turn_to_boot().await.unwrap());
        turns.extend([tenant.turn_to_upload().await.unwrap(), tenant.turn_to_upload().await.unwrap()]);
    }
    let call = |mut client: Client| {
        let request = AcquireRequest { id: "a".into(), ..AcquireRequest::default() };
        let boot = async move { ask("", client.host.acquire(request)).await.unwrap_err().code };
        let upload =
            async move { ask("", client.tenancy.upload(futures_util::stream::empty())).await.unwrap() };
        (tokio::spawn(boot), tokio::spawn(upload))
    };
    let (alices, bobs) = (call(scene.owner("alice").await), call(scene.owner("bob").await));
    assert_eq!((bobs.0.await.unwrap(), bobs.1.await.unwrap().bytes), (Code::OverQuota, 0));
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    assert!(!alices.0.is_finished() && !alices.1.is_finished());
    turns.clear();
    assert_eq!((alices.0.await.unwrap(), alices.1.await.unwrap().bytes), (Code::OverQuota, 0));
}

#[tokio::test]
async fn an_owners_own_quota_counts_the_vms_that_the_host_starts_too() {
    let scene = Scene::with("max_vms = 3\nremote.vms = 9\nquotas.alice = { vms = 1, disk_mib = 7 }").await;
    let Parts { host, fleet, .. } = &scene.parts;
    let size = Size { memory_mib: 64, vcpus: 1 };
    let started = |id| fleet.pretend(Record::new(host, id, Guest::Agent, size, None));
    let label =
        |vm: &Vm, owner: &str| fleet.label(vm, Labels { owner: owner.into(), ..Labels::default() }.into());
    let (first, second) = (started("a"), started("b"));
    assert_eq!([label(&first, "alice"), label(&first, "alice")], [Ok(()), Ok(())]);
    assert!(label(&second, "alice").unwrap_err().message.contains("2 VMs for owner alice"));
    label(&second, "bob").unwrap();

    let (mut alice, request) =
        (scene.owner("alice").await, AcquireRequest { id: "c".into(), ..Default::default() });
    let quota = ask("", alice.tenancy.get_quota(Empty {})).await.unwrap();
    assert_eq!(
        (quota.used.unwrap().vms, quota.limit.unwrap().disk_mib, quota.limit.unwrap().vcpus),
        (1, 7, 32)
    );
    assert!(
        ask("", alice.host.acquire(request.clone()))
            .await
            .unwrap_err()
            .message
            .contains("quota on this host is 1")
    );
    started("c");
    assert!(
        ask("", scene.owner("bob").await.host.acquire(request))
            .await
            .unwrap_err()
            .message
            .contains("max_vms")
    );
    let fits = |wanted| crate::quota::require_capacity(&host.config, Some(3), wanted).is_ok();
    assert_eq!([2, 3].map(fits), [true, false]);
}

#[tokio::test]
async fn an_owner_reports_only_its_own_start_and_reads_no_others() {
    let scene = Scene::with("[remote]").await;
    let Parts { host, fleet, .. } = &scene.parts;
    let lease = crate::vm::Lease { owner: "alice".parse().unwrap(), id: "a".into(), attempt: String::new() };
    let record = Record::new(
        host,
        &qualified(&lease.owner, "a"),
        Guest::Agent,
        Size { memory_mib: 1, vcpus: 1 },
        None,
    );
    fleet.pretend(Record { lease: Some(lease), ..record });
    let start = |name: &str| Start {
        id: "a".into(),
        phases: vec![start::Phase { name: name.into(), microseconds: u64::MAX }],
        ..Start::default()
    };

    let (mut alice, mut bob) = (scene.owner("alice").await.speed, scene.owner("bob").await.speed);
    assert_eq!(ask("", bob.started(start("bind"))).await.unwrap_err().code, Code::NotFound);
    assert_eq!(ask("", alice.started(start("\x1b[2J"))).await.unwrap_err().code, Code::Malformed);
    for _ in 0..2 {
        ask("", alice.started(start("bind"))).await.unwrap();
    }
    assert_eq!(fleet.starts.list().len(), 1);
    assert_eq!(ask("", alice.list_starts(Empty {})).await.unwrap_err().code, Code::WrongRole);
    assert_eq!(ask("", alice.get_pool(Empty {})).await.unwrap_err().code, Code::WrongRole);
}

#[tokio::test]
async fn an_owner_of_a_further_domain_is_not_its_namesake_of_the_first() {
    let scene = Scene::with("[remote]").await;
    let (Parts { host, fleet, .. }, root) = (&scene.parts, Credential::new_root(ALWAYS).unwrap());
    let further = Arc::new(Membership::new(
        member(&root, [Role::HostCa, Role::Host], "a"),
        String::new(),
        "/".into(),
        false,
    ));
    for (id, domain) in [("first", None), ("further", further.further)] {
        let mut record =
            Record { domain, ..Record::new(host, id, Guest::Agent, Size { memory_mib: 1, vcpus: 1 }, None) };
        record.labels.owner = "alice".into();
        fleet.pretend(record);
    }
    let domains = [host.domains.first(), &further];
    let alice = member(&root, [Role::OwnerCa, Role::Owner], "alice");
    let mut namesake = scene.connect_among(&domains, root.domain.id(), Some(&alice)).await;
    for (client, own, other) in
        [(&mut scene.owner("alice").await, "first", "further"), (&mut namesake, "further", "first")]
    {
        let seen = ask("", client.host.list(Empty {})).await.unwrap().vms;
        assert_eq!(seen.iter().map(|vm| &vm.id).collect::<Vec<_>>(), [own]);
        let opened = tunnel::open(&mut client.host, Open { id: other.into(), as_owner: true }).await;
        assert_eq!(opened.unwrap_err().code, Code::NotFound);
    }
    assert_eq!(refusals_of_changes(&mut namesake).await, [Code::WrongDomain; 10]);
}

#[tokio::test]
async fn an_owners_credential_changes_nothing() {
    let scene = Scene::with("[remote]").await;
    let subject = |role| Subject::new(role, "alice".parse().unwrap());
    let (authority, key) =
        (scene.root.delegate(&subject(Role::OwnerCa), ALWAYS).unwrap(), tcx_pki::SigningKey::generate());
    let scope = tcx_pki::Scope::parse("ci", "seal,grant,logs,exec").unwrap();
    let chain = authority.issue_within(&subject(Role::Owner), Some(&scope), key.public(), ALWAYS).unwrap();
    let mut client = scene.connect(Some(&Credential { key, chain, ..authority })).await;
    assert_eq!(refusals_of_changes(&mut client).await, [Code::NotGranted; 10]);
}

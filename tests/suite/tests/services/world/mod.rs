//! A domain, with owners and hosts.

mod database;
mod host;
mod machine;
pub mod pod;
mod vm;
mod wires;
pub mod workload;

use std::{
    fmt::Debug,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

pub use database::Database;
pub use host::{Host, Launch, Upstream};
use tcx_client::{HostIdentity, Identity, SealedImage};
use tcx_deploy::{MasterKey, Member, Service};
use tcx_evidence::{GuestRole, Measurement, Platform, Purpose, Reference};
use tcx_guest::Guest;
use tcx_layer::{Contents, Geometry, ImageConfig, Kind, Layer, Manifest};
use tcx_pki::{Code, Credential, Digest, Result, Role, Secret, SigningKey, Time, Token};
use tcx_policy::{ContainerGrant, Logs, Terms};
use tcx_proto::{
    Message,
    common::{
        BindRequest, Selector,
        selector::{Choice, Stored},
    },
    root_vm::root_vm_client::RootVmClient,
};
use tempfile::TempDir;
use tokio::net::TcpListener;
pub use vm::{Vm, process};

pub const AGENT: Measurement = Measurement([1; 48]);
pub const ROOT_VM: Measurement = Measurement([2; 48]);
pub const HOUR: Duration = Duration::from_secs(3600);
/// In the configuration of every image.
pub const SECRET: &str = "TOKEN=hunter2";

pub struct World {
    pub service: Service,
    pub address: String,
    pub dir: TempDir,
    pub database: Database,
    ahead: Arc<Mutex<Duration>>,
}

pub struct Image {
    pub sealed: [SealedImage; 1],
    pub id: Digest,
    pub domain: Digest,
    pub manifest: Vec<u8>,
    pub key: Secret,
}

/// The usual beginning: a host with its Root VM, and an image that alice has granted.
pub struct Scene {
    pub world: World,
    pub host: Host,
    pub alice: Identity,
    pub image: Image,
    pub grant: Digest,
}

impl World {
    pub async fn new() -> Self {
        let world = Self::empty(true).await;
        let reference = |role, measurement| Reference { platform: Platform::Sim, role, measurement };
        world
            .service
            .add_references(&[reference(GuestRole::Agent, AGENT), reference(GuestRole::RootVm, ROOT_VM)])
            .unwrap();
        world
    }

    pub async fn empty(allow_sim: bool) -> Self {
        let (dir, ahead) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(Duration::ZERO)));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let database = Database::new().await;
        let master = MasterKey::read_or_create(&dir.path().join("master.key")).unwrap();
        let offset = ahead.clone();
        let clock = Arc::new(move || SystemTime::now() + *offset.lock().unwrap());
        let service = Service::create(database.open(), master, clock, &address, allow_sim).unwrap();
        tokio::spawn(service.clone().listen(listener));
        Self { service, address, dir, database, ahead }
    }

    pub fn master(&self) -> MasterKey {
        MasterKey::read(&self.dir.path().join("master.key")).unwrap()
    }

    /// Another process on the same database.
    pub fn replica(&self) -> Service {
        Service::open(self.database.open(), self.master(), Arc::new(SystemTime::now)).unwrap()
    }

    pub fn now(&self) -> Time {
        (SystemTime::now() + *self.ahead.lock().unwrap()).into()
    }

    /// Moves the Deploy Service's clock, and no other.
    pub fn pass(&self, time: Duration) {
        *self.ahead.lock().unwrap() += time;
    }

    pub fn token(&self, member: Member, name: &str) -> Token {
        self.service.token(member, name.parse().unwrap(), HOUR).unwrap()
    }

    pub async fn owner(&self, name: &str) -> Identity {
        Identity::enrol(&self.token(Member::Owner, name), &self.dir.path().join(name)).await.unwrap()
    }

    pub async fn enrol_host(&self, name: &str) -> Result<HostIdentity> {
        let token = self.service.token(Member::Host, name.parse()?, HOUR)?;
        HostIdentity::enrol(&token, tempfile::tempdir().unwrap().path()).await
    }

    /// What whoever runs the Deploy Service can take from its files.
    pub fn service_credential(&self) -> Credential {
        self.stored_credential(1)
    }

    /// The same, for the service's key or one of the CAs' after it.
    pub fn stored_credential(&self, index: usize) -> Credential {
        let master = std::fs::read_to_string(self.dir.path().join("master.key")).unwrap();
        let master: Secret =
            Secret::from_slice(&master.split_whitespace().nth(1).unwrap().parse::<Digest>().unwrap().0)
                .unwrap();
        let sealed = self.service.settings().unwrap().authority;
        let (nonce, ciphertext) = sealed.split_first_chunk().unwrap();
        let stored: serde_json::Value =
            serde_json::from_slice(&master.decrypt(*nonce, b"certificate authority", ciphertext).unwrap())
                .unwrap();
        let (service, bytes) = (&stored["keys"][index], |value: &serde_json::Value| {
            tcx_pki::encoding::decode(value.as_str().unwrap(), "").unwrap()
        });
        let key = SigningKey::from_seed(Secret::from_slice(&bytes(&service["seed"])).unwrap());
        Credential { domain: self.service.domain().clone(), key, chain: vec![bytes(&service["chain"][0])] }
    }

    /// How many binds were committed. Keys leave in no other way.
    pub fn binds(&self) -> usize {
        self.service.events(0).unwrap().iter().filter(|(_, event)| event.kind == "bind").count()
    }
}

impl Image {
    /// Two sealed layers that no other image has.
    pub fn of(owner: &Identity) -> Self {
        let layers =
            [(); 2].map(|()| Layer::new(Geometry::new(Kind::Sealed, 1).unwrap(), Digest(tcx_pki::random())));
        let config =
            ImageConfig { cmd: vec!["serve".into()], env: vec![SECRET.into()], ..ImageConfig::default() };
        let contents = Contents { config, layer_keys: vec![Some(Secret::random()), Some(Secret::random())] };
        let domain = owner.credential.domain.id();
        let unsigned =
            Manifest::seal(domain, owner.name.clone(), &owner.secret, layers.into(), &contents).unwrap();
        let manifest = owner.credential.sign(&unsigned).unwrap();
        let sealed = owner.own_image(manifest.clone(), "app".into()).unwrap();
        Self { id: sealed.id, domain, sealed: [sealed], manifest, key: unsigned.key(&owner.secret).unwrap() }
    }

    pub fn terms(&self, owner: &Identity) -> Terms {
        Terms {
            domain: self.domain,
            owner: owner.name.clone(),
            containers: vec![ContainerGrant::new(self.id)],
            logs: Logs::Host,
            hosts: None,
            max_binds: None,
            network: Default::default(),
            pod: None,
        }
    }

    pub async fn grant(
        &self,
        owner: &Identity,
        expires: Option<Time>,
        change: impl FnOnce(&mut Terms),
    ) -> Digest {
        let mut terms = self.terms(owner);
        change(&mut terms);
        owner.put_grant(&owner.deploy().await.unwrap(), &terms, expires, &self.sealed, None).await.unwrap()
    }

    pub fn selector(&self, grant: Option<Digest>) -> Selector {
        let grant = grant.map(|id| id.to_string()).unwrap_or_default();
        Selector {
            choice: Some(Choice::Stored(Stored {
                image: self.id.0.into(),
                grant,
                domain: self.domain.0.into(),
            })),
            kept_disk: None,
        }
    }
}

impl Scene {
    pub async fn new() -> Self {
        Self::with(|_| {}).await
    }

    pub async fn with(change: impl FnOnce(&mut Terms)) -> Self {
        let world = World::new().await;
        let (host, alice) = (Host::start(&world, "one").await, world.owner("alice").await);
        let image = Image::of(&alice);
        let grant = image.grant(&alice, None, change).await;
        Self { world, host, alice, image, grant }
    }

    /// A new VM's attempt to be bound. If it is refused, no key has left.
    pub async fn bind(&self, selector: Selector) -> Result<Vm> {
        let (vm, before) = (self.host.vm().await, self.world.binds());
        let outcome = vm.as_host().await.bind(selector).await;
        assert_eq!(self.world.binds(), before + usize::from(outcome.is_ok()));
        outcome.map(|_| vm)
    }

    /// A VM whose container has started.
    pub async fn running(&self) -> Vm {
        let vm = self.bind(self.image.selector(None)).await.unwrap();
        let mut host = vm.as_host().await;
        host.create(&self.image.manifest, 2, &Default::default()).await.unwrap();
        host.start().await.unwrap();
        vm
    }

    /// A bound VM that the test acts for, and its receipt.
    pub async fn taken_over(&self) -> (Guest, Vec<u8>) {
        let (guest, nonce, selector) = (
            self.host.agent_launch().guest().await.unwrap(),
            [1; 32],
            self.image.selector(None).encode_to_vec(),
        );
        let attestation = guest.attest(Purpose::Bind { nonce: &nonce, selector: &selector }).await.unwrap();
        let request = BindRequest { attestation: Some(attestation.into()), nonce: nonce.into(), selector };
        let mut root_vm = RootVmClient::new(guest.upstream(Role::RootVm, None).await.unwrap().0);
        let injection = tcx_transport::ask("", root_vm.bind(request)).await.unwrap();
        guest.adopt(injection.chain.unwrap().certificates, Role::Vm).unwrap();
        (guest, injection.binding.unwrap().receipt)
    }

    /// Boots `launch` and binds it to the grant for this scene's image.
    pub async fn bound(&self, launch: Launch) -> Vm {
        let vm = Vm::boot(launch).await.unwrap();
        vm.as_host().await.bind(self.image.selector(None)).await.unwrap();
        vm
    }
}

/// Gives its address.
pub async fn serve(service: Service) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap().to_string();
    tokio::spawn(service.listen(listener));
    address
}

/// Checks the code, and that the message says `words`.
#[track_caller]
pub fn refused<T>(result: Result<T>, code: Code, words: impl AsRef<str> + Debug) {
    let refusal = result.err().unwrap_or_else(|| panic!("expected a refusal with {code} and {words:?}"));
    assert!(
        refusal.code == code && refusal.message.contains(words.as_ref()),
        "expected {code} and {words:?}: {refusal}"
    );
    assert!(!refusal.message.contains("hunter2"), "{refusal}");
}

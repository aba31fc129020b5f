//! A host: a chip, and the relays that the Host Service would give its guests.

use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use tcx_client::{Deploy, HostIdentity};
use tcx_evidence::{Evidence, Measurement, Purpose, host_data, snp};
use tcx_guest::{Guest, Processor};
use tcx_pki::{Credential, Digest, Domain, Result, Role, Secret, statements::Voucher};
use tcx_proto::{
    Reply,
    common::{self, Chain, Empty, Nonce, Signed, Version},
    deploy::{
        AcmeChallenge, Delivery, DeliveryRequest, Holders, NameQuery, RootVmRequest, ServedName,
        deploy_client::DeployClient, directory_server, warrants_server,
    },
    guest_host::{KeyId, LaunchData, Progress, guest_host_server},
    ports::HostPort,
    reply,
};
use tcx_root_vm::RootVm;
use tcx_sim::Chip;
use tcx_transport::{Io, ask, either, serve};
use tokio::{io::DuplexStream, net::TcpStream};
use tonic::Request;

use super::{AGENT, ROOT_VM, Vm, World};

pub struct Host {
    pub chip: Chip,
    pub identity: HostIdentity,
    pub root_vm: RootVm,
    relays: Relays,
}

/// Where a guest's call to the next link of the chain leads.
#[derive(Clone)]
pub enum Upstream {
    Deploy(String),
    Server(Arc<dyn Fn(DuplexStream) + Send + Sync>),
}

type Meddling = dyn Fn(&DeliveryRequest, Delivery) -> Delivery + Send + Sync;

/// All that a host chooses when it starts a guest.
#[derive(Clone)]
pub struct Launch {
    pub processor: tcx_sim::Guest,
    pub relays: Relays,
    /// How many reports had been made when the guest spent itself, and how many in all.
    pub reports: Arc<Mutex<(Option<u32>, u32)>>,
}

#[derive(Clone)]
pub struct Relays {
    pub domain: Domain,
    pub pinned_grant: Option<Digest>,
    pub upstream: Upstream,
    /// An answer to give to every question about the time.
    pub stale_time: Option<Signed>,
    /// It signs the vouchers.
    pub credential: Credential,
    /// In place of the processor's own.
    pub crl: Option<Vec<u8>>,
    /// A question to look up in place of every other.
    pub other_name: Option<NameQuery>,
    /// What it does to each delivery of secrets.
    pub on_delivery: Arc<Meddling>,
    /// If it is set, the first clearance is given again in answer to every inquiry.
    pub first_clearance: Option<Arc<Mutex<Option<Signed>>>>,
    pub deploy: Deploy,
}

impl Host {
    pub async fn start(world: &World, name: &str) -> Self {
        Self::on(world, name, Chip::from_seed(&Secret::random())).await.unwrap()
    }

    pub async fn on(world: &World, name: &str, chip: Chip) -> Result<Self> {
        let identity = world.enrol_host(name).await?;
        let relays = Relays {
            domain: world.service.domain().clone(),
            pinned_grant: None,
            upstream: Upstream::Deploy(world.address.clone()),
            stale_time: None,
            credential: identity.credential.clone(),
            crl: None,
            other_name: None,
            on_delivery: Arc::new(|_, delivery| delivery),
            first_clearance: None,
            deploy: Deploy::connect(&world.address, &identity.credential).await.unwrap(),
        };
        let root_vm = Launch::new(&chip, ROOT_VM, relays.clone()).root_vm().await?;
        Ok(Self { chip, identity, root_vm, relays })
    }

    pub fn root_vm_launch(&self) -> Launch {
        Launch::new(&self.chip, ROOT_VM, self.relays.clone())
    }

    pub fn agent_launch(&self) -> Launch {
        let root_vm = self.root_vm.clone();
        let upstream = Upstream::Server(Arc::new(move |io| drop(tokio::spawn(root_vm.clone().serve(io)))));
        Launch::new(&self.chip, AGENT, Relays { upstream, ..self.relays.clone() })
    }

    /// With the grant in its launch data.
    pub fn launch_for(&self, grant: Digest) -> Launch {
        let mut launch = self.agent_launch();
        launch.processor = self.chip.launch(AGENT, host_data(self.relays.domain.id(), Some(grant)));
        launch.relays.pinned_grant = Some(grant);
        launch
    }

    pub async fn vm(&self) -> Vm {
        Vm::boot(self.agent_launch()).await.unwrap()
    }

    /// An attested Root VM that has been taken over: the test acts for it.
    pub async fn broken_root_vm(&self) -> Arc<Guest> {
        let guest = self.root_vm_launch().guest().await.unwrap();
        let (channel, session) = guest.upstream(Role::Service, None).await.unwrap();
        let attestation = guest.attest(Purpose::Certify { session: &session.binding }).await.unwrap();
        let request =
            RootVmRequest { attestation: Some(attestation.into()), voucher: guest.voucher().await.unwrap() };
        let chain = ask("", DeployClient::new(channel).attest_root_vm(request)).await.unwrap();
        guest.adopt(chain.certificates, Role::RootVm).unwrap();
        Arc::new(guest)
    }

    pub async fn root_vm_credential(&self) -> Credential {
        self.broken_root_vm().await.certified().unwrap().0
    }
}

impl Launch {
    fn new(chip: &Chip, measurement: Measurement, relays: Relays) -> Self {
        Self {
            processor: chip.launch(measurement, host_data(relays.domain.id(), None)),
            relays,
            reports: Arc::default(),
        }
    }

    /// With one field of its reports changed.
    pub fn with(self, field: std::ops::Range<usize>, value: &[u8]) -> Self {
        Self { processor: self.processor.with(field, value), ..self }
    }

    pub async fn guest(&self) -> Result<Guest> {
        let guest = Guest::start(Arc::new(self.relays.clone()), Box::new(self.clone())).await?;
        guest.sync_time().await.map(|_| guest)
    }

    pub async fn root_vm(&self) -> Result<RootVm> {
        let root_vm = RootVm::new(self.guest().await?);
        root_vm.attest().await.map(|_| root_vm)
    }
}

#[async_trait]
impl Processor for Launch {
    async fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence> {
        self.reports.lock().unwrap().1 += 1;
        self.processor.evidence(report_data)
    }

    async fn launch_data(&self) -> Result<Vec<u8>> {
        Ok(self.processor.evidence(&[0; 64])?.report[snp::HOST_DATA].into())
    }

    fn spend(&self) -> Result<()> {
        let mut reports = self.reports.lock().unwrap();
        reports.0 = Some(reports.1);
        Ok(())
    }
}

#[async_trait]
impl tcx_guest::Host for Relays {
    async fn dial(&self, port: HostPort) -> Result<Box<dyn Io>> {
        let (near, far) = tokio::io::duplex(1 << 16);
        match (port, &self.upstream) {
            (HostPort::Upstream, Upstream::Deploy(address)) => {
                let stream = TcpStream::connect(address).await.unwrap();
                stream.set_nodelay(true).unwrap();
                return Ok(Box::new(stream));
            }
            (HostPort::Upstream, Upstream::Server(server)) => server(far),
            _ => {
                let directory = directory_server::DirectoryServer::new(self.clone());
                let warrants = warrants_server::WarrantsServer::new(self.clone());
                tokio::spawn(serve(
                    far,
                    either(
                        directory,
                        either(warrants, guest_host_server::GuestHostServer::new(self.clone())),
                    ),
                    None,
                ));
            }
        }
        Ok(Box::new(near))
    }
}

#[async_trait]
impl guest_host_server::GuestHost for Relays {
    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn launch(&self, _: Request<Empty>) -> Reply<LaunchData> {
        reply(Ok(LaunchData {
            is_for_pool: false,
            root: self.domain.der().into(),
            grant: self.pinned_grant.map(|id| id.0.into()).unwrap_or_default(),
        }))
    }

    async fn time(&self, request: Request<Nonce>) -> Reply<Signed> {
        match &self.stale_time {
            Some(signed) => reply(Ok(signed.clone())),
            None => self.deploy.rpc.clone().time(request.into_inner()).await,
        }
    }

    async fn endorse(&self, request: Request<common::Evidence>) -> Reply<common::Evidence> {
        let evidence = request.into_inner();
        reply(Ok(common::Evidence {
            collateral: self.crl.clone().unwrap_or(evidence.collateral),
            ..evidence
        }))
    }

    async fn vouch(&self, request: Request<KeyId>) -> Reply<Signed> {
        let voucher = Voucher { version: 1, root_vm: Digest::from_slice(&request.get_ref().id).unwrap() };
        reply(Ok(Signed { envelope: self.credential.sign(&voucher).unwrap() }))
    }

    async fn report(&self, _: Request<Progress>) -> Reply<Empty> {
        reply(Ok(Empty {}))
    }
}

#[async_trait]
impl directory_server::Directory for Relays {
    async fn root_vms(&self, request: Request<Empty>) -> Reply<Signed> {
        self.deploy.directory.clone().root_vms(request.into_inner()).await
    }

    async fn register(&self, request: Request<Signed>) -> Reply<Empty> {
        self.deploy.directory.clone().register(request.into_inner()).await
    }

    async fn look_up(&self, request: Request<NameQuery>) -> Reply<Holders> {
        self.deploy.directory.clone().look_up(self.other_name.clone().unwrap_or(request.into_inner())).await
    }

    async fn references(&self, request: Request<Empty>) -> Reply<Signed> {
        self.deploy.directory.clone().references(request.into_inner()).await
    }

    async fn deliver(&self, request: Request<DeliveryRequest>) -> Reply<Delivery> {
        let delivery = self.deploy.directory.clone().deliver(request.get_ref().clone()).await?;
        reply(Ok((self.on_delivery)(request.get_ref(), delivery.into_inner())))
    }

    async fn use_volume(&self, request: Request<DeliveryRequest>) -> Reply<Delivery> {
        let delivery = self.deploy.directory.clone().use_volume(request.get_ref().clone()).await?;
        reply(Ok((self.on_delivery)(request.get_ref(), delivery.into_inner())))
    }
}

#[async_trait]
impl warrants_server::Warrants for Relays {
    async fn clear(&self, request: Request<Signed>) -> Reply<Signed> {
        let kept = self.first_clearance.clone().unwrap_or_default();
        let earlier = kept.lock().unwrap().clone();
        let answer = match earlier {
            Some(answer) => answer,
            None => self.deploy.warrants.clone().clear(request.into_inner()).await?.into_inner(),
        };
        reply(Ok(kept.lock().unwrap().insert(answer).clone()))
    }

    async fn certify(&self, request: Request<Signed>) -> Reply<Chain> {
        self.deploy.warrants.clone().certify(request.into_inner()).await
    }

    async fn challenge(&self, request: Request<ServedName>) -> Reply<AcmeChallenge> {
        self.deploy.warrants.clone().challenge(request.into_inner()).await
    }
}

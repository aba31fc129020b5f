//! PID 1 of the Root VM. It is attested by the Deploy Service, attests its host's container
//! VMs, and injects what the Deploy Service releases to them. It keeps nothing that it cannot
//! lose, and it reads no image key.
#![forbid(unsafe_code)]

mod health;
mod service;

use std::sync::{Arc, Mutex, PoisonError};

use tcx_evidence::{Attestation, Attested, Chip, Expected, GuestRole, Purpose, References};
use tcx_guest::{Guest, pid1::or_stop, renewal_pause, vsock};
use tcx_pki::{Code, Credential, Peer, Result, Role, refusal, require};
use tcx_proto::{
    common::{Empty, Version},
    deploy::{RootVmRequest, deploy_client::DeployClient},
    exit::Stop,
    ports,
    root_vm::root_vm_server::RootVmServer,
};
use tcx_transport::{CALL_TIMEOUT, Io, Session, ask, greet, serve_narrowly};
use tonic::transport::Channel;

const DEPLOY: &str = "the Deploy Service";
const MAX_REQUEST: usize = 1 << 20;

pub async fn main(guest: Guest) -> Stop {
    let root = RootVm::new(guest);
    let server = root.clone();
    or_stop(vsock::listen(ports::ROOT_VM, move |io| server.clone().serve(io)), Stop::Setup);
    or_stop(vsock::listen(tcx_transport::health::PORT, health::answer), Stop::Setup);
    loop {
        let outcome = root.attest().await;
        root.guest.report(&outcome).await;
        tokio::time::sleep(renewal_pause(&outcome, root.guest.clock.now())).await;
    }
}

#[derive(Clone)]
pub struct RootVm {
    guest: Arc<Guest>,
    standing: Arc<Mutex<Option<Standing>>>,
}

/// What the Root VM judges other guests by.
#[derive(Clone)]
struct Standing {
    references: Arc<References>,
    chip: Chip,
}

impl RootVm {
    pub fn new(guest: Guest) -> Self {
        Self { guest: Arc::new(guest), standing: Arc::default() }
    }

    /// Gets or renews the Root VM's CA certificate, and the domain's reference values.
    pub async fn attest(&self) -> Result<Peer> {
        self.guest.sync_time().await?;
        let (mut deploy, session) = self.deploy(None).await?;
        let purpose = Purpose::Certify { session: &session.binding };
        let attestation = self.guest.attest(purpose).await?;
        let request = RootVmRequest {
            attestation: Some(attestation.clone().into()),
            voucher: self.guest.voucher().await?,
        };
        let chain = ask(DEPLOY, deploy.attest_root_vm(request)).await?;

        let references = self.references(&mut deploy).await?;
        let chip = references.verify(&attestation, self.expected(GuestRole::RootVm, purpose))?.chip;
        *self.standing() = Some(Standing { references, chip });
        self.guest.adopt(chain.certificates, Role::RootVm)
    }

    /// Serves one container VM's connection, which is for one request. An owner may have taken that VM over.
    pub async fn serve(self, io: impl Io) {
        if let Ok((io, session)) = self.guest.accept(io).await {
            let server = RootVmServer::new(self).max_decoding_message_size(MAX_REQUEST);
            let _ = tokio::time::timeout(3 * CALL_TIMEOUT, serve_narrowly(io, server, Some(session))).await;
        }
    }

    /// Verifies a container VM's evidence, and that it runs on this Root VM's chip.
    async fn verify(&self, attestation: &Attestation, purpose: Purpose<'_>) -> Result<Attested> {
        let mut standing = self
            .standing()
            .clone()
            .ok_or_else(|| refusal!(Unavailable, "the Root VM has not been attested yet"))?;
        let attested = match standing.references.verify(attestation, self.expected(GuestRole::Agent, purpose))
        {
            // The operator may have added a release, or changed what is accepted, since the last renewal.
            Err(refusal) if !matches!(refusal.code, Code::BadEvidence | Code::ReplayedEvidence) => {
                standing.references = self.references(&mut self.deploy(None).await?.0).await?;
                *self.standing() = Some(standing.clone());
                standing.references.verify(attestation, self.expected(GuestRole::Agent, purpose))
            }
            verdict => verdict,
        };
        let attested = attested.map_err(|e| e.context("the Root VM refused the VM"))?;
        require!(
            attested.chip == standing.chip,
            WrongHost,
            "the Root VM refused the VM: it runs on another host's chip"
        );
        Ok(attested)
    }

    async fn deploy(&self, credential: Option<&Credential>) -> Result<(DeployClient<Channel>, Session)> {
        let (channel, session) = self.guest.upstream(Role::Service, credential).await?;
        let mut deploy = DeployClient::new(channel);
        greet(DEPLOY, deploy.hello(Version::ours())).await?;
        Ok((deploy, session))
    }

    async fn references(&self, deploy: &mut DeployClient<Channel>) -> Result<Arc<References>> {
        let signed = ask(DEPLOY, deploy.references(Empty {})).await?;
        Ok(Arc::new(self.guest.domain.open(&signed.envelope, self.guest.clock.now())?.document))
    }

    fn expected<'a>(&self, role: GuestRole, purpose: Purpose<'a>) -> Expected<'a> {
        Expected { domain: self.guest.domain.id(), role, purpose, now: self.guest.clock.now() }
    }

    fn standing(&self) -> std::sync::MutexGuard<'_, Option<Standing>> {
        self.standing.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

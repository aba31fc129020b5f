//! A guest's keys, domain and time.

use std::{
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use tcx_evidence::{Attestation, Evidence, Purpose, host_data};
use tcx_pki::{
    BoxKey, Chain, Credential, Digest, Domain, GuestKey, Peer, Result, Role, Secret, SigningKey, Time,
    refusal, require,
};
use tcx_proto::{
    common::{self, Empty},
    deploy::{directory_client::DirectoryClient, warrants_client::WarrantsClient},
    guest_host::{KeyId, Progress, progress::State},
    optional_digest,
    ports::HostPort,
};
use tcx_transport::{Clock, Io, Session, channel, tls};
use tonic::transport::Channel;

use crate::{Host, Processor, host_link::HostLink};

pub struct Guest {
    pub domain: Domain,
    pub pinned_grant: Option<Digest>,
    /// The host's word that the VM will wait in its warm pool.
    pub is_for_pool: bool,
    pub clock: Clock,
    pub encryption: BoxKey,
    signing: SigningKey,
    certified: RwLock<Option<(Credential, Peer)>>,
    host: HostLink,
    processor: Box<dyn Processor>,
}

impl Guest {
    /// Makes this boot's keys, and learns the domain from the host: the launch data says
    /// whether the host told the truth.
    pub async fn start(host: Arc<dyn Host>, processor: Box<dyn Processor>) -> Result<Self> {
        let host = HostLink::new(host);
        let launch = host.ask(Empty {}, |mut host, empty| async move { host.launch(empty).await }).await?;
        let (domain, pinned_grant) = (Domain::from_der(&launch.root)?, optional_digest(&launch.grant)?);
        require!(
            processor.launch_data().await?.starts_with(&host_data(domain.id(), pinned_grant)),
            WrongDomain,
            "the VM was launched for another domain than the host now names"
        );
        let (signing, encryption) = (SigningKey::generate(), BoxKey::from_seed(&Secret::random()));
        Ok(Self {
            domain,
            pinned_grant,
            is_for_pool: launch.is_for_pool,
            clock: Clock::default(),
            encryption,
            signing,
            certified: RwLock::default(),
            host,
            processor,
        })
    }

    pub fn key(&self) -> GuestKey {
        GuestKey { signing: self.signing.public(), encryption: self.encryption.public() }
    }

    pub async fn attest(&self, purpose: Purpose<'_>) -> Result<Attestation> {
        let bare = self.processor.evidence(&purpose.report_data(&self.key())).await?;
        // This is the last evidence that can bind, and it has not left the VM yet.
        if let Purpose::Bind { .. } = purpose {
            self.processor.spend()?;
        }
        let own = common::Evidence::from(bare.clone());
        let endorsed = self.host.ask(own, |mut host, own| async move { host.endorse(own).await }).await?;
        let evidence =
            Evidence { certificates: endorsed.certificates, collateral: endorsed.collateral, ..bare };
        Ok(Attestation { key: self.key(), pinned_grant: self.pinned_grant, evidence })
    }

    /// The host's word that this guest is its Root VM.
    pub async fn voucher(&self) -> Result<Vec<u8>> {
        let key = KeyId { id: self.signing.public().id().0.into() };
        Ok(self.host.ask(key, |mut host, key| async move { host.vouch(key).await }).await?.envelope)
    }

    /// Takes the Deploy Service's time, through the host.
    pub async fn sync_time(&self) -> Result<Time> {
        let time = |nonce| self.host.ask(nonce, |mut host, nonce| async move { host.time(nonce).await });
        self.clock.sync(&self.domain, time).await
    }

    /// The Deploy Service's, through the host.
    pub async fn directory(&self) -> Result<DirectoryClient<Channel>> {
        self.host.connect().await.map(DirectoryClient::new)
    }

    /// The same.
    pub async fn warrants(&self) -> Result<WarrantsClient<Channel>> {
        self.host.connect().await.map(WarrantsClient::new)
    }

    /// Connects to the next link of the chain of trust, which must have `role`.
    pub async fn upstream(&self, role: Role, credential: Option<&Credential>) -> Result<(Channel, Session)> {
        let server = tls::Server { domain: self.domain.id(), role, now: Some(self.clock.now()) };
        let connected =
            async { tls::connect(self.host.dial(HostPort::Upstream).await?, server, credential).await };
        let connected = connected.await.map_err(|e| e.context(format!("cannot reach {role}")))?;
        Ok((channel(connected.io).await?, connected.session))
    }

    /// Checks a certificate that was issued to this guest, and uses it from now on.
    pub fn adopt(&self, chain: Chain, role: Role) -> Result<Peer> {
        let own = self.domain.verify(&chain, role, self.clock.now())?;
        require!(
            own.key == self.signing.public(),
            BadCertificate,
            "the guest was issued a certificate for another key"
        );
        let credential = Credential { domain: self.domain.clone(), key: self.signing.clone(), chain };
        *self.certified.write().unwrap_or_else(PoisonError::into_inner) = Some((credential, own.clone()));
        Ok(own)
    }

    /// The current certificate, and what it says.
    pub fn certified(&self) -> Result<(Credential, Peer)> {
        let certified = self.certified.read().unwrap_or_else(PoisonError::into_inner);
        certified.clone().ok_or_else(|| refusal!(Unavailable, "the guest has not been attested yet"))
    }

    /// The server's side of TLS, under the current certificate.
    pub async fn accept(&self, io: impl Io) -> Result<(impl Io, Session)> {
        tls::accept(io, &self.certified()?.0, self.clock.now()).await
    }

    /// Tells the host how an attempt to be certified ended. It may have stopped listening.
    pub async fn report<T>(&self, outcome: &Result<T>) {
        let state = match outcome {
            Ok(_) => State::Ready(Empty {}),
            Err(refusal) => State::Refused(refusal.clone().into()),
        };
        let progress = Progress { state: Some(state) };
        let _ =
            self.host.ask(progress, |mut host, progress| async move { host.report(progress).await }).await;
    }
}

/// How long to wait before renewing: half of what is left of the certificate, or a moment
/// after a failure.
pub fn renewal_pause(outcome: &Result<Peer>, now: Time) -> Duration {
    match outcome {
        Ok(own) => (now.until(own.validity.until) / 2).max(Duration::from_secs(1)),
        Err(_) => Duration::from_secs(3),
    }
}

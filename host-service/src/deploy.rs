//! The Host Service's own connection to the Deploy Service.

use std::time::{Duration, SystemTime};

use tcx_client::Deploy;
use tcx_pki::{Code, Credential, Result, Time};
use tcx_proto::{
    Reply,
    common::{Nonce, Signed},
    deploy::Announcement,
};
use tcx_transport::{Clock, ask, deadline};
use tokio::{net::TcpStream, sync::watch};

const WHO: &str = "the Deploy Service";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct DeployLink {
    address: String,
    credential: Credential,
    latest: watch::Sender<Option<Deploy>>,
    clock: Clock,
}

impl DeployLink {
    pub fn new(address: String, credential: Credential) -> Self {
        Self { address, credential, latest: watch::Sender::new(None), clock: Clock::default() }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// The domain's time, or this machine's until the Deploy Service has been reached once.
    pub fn now(&self) -> Time {
        if self.latest.borrow().is_some() { self.clock.now() } else { SystemTime::now().into() }
    }

    /// Signed time for a guest.
    pub async fn time(&self, nonce: Nonce) -> Result<Signed> {
        self.relay(nonce, |mut deploy, nonce| async move { deploy.rpc.time(nonce).await }).await
    }

    /// Makes a guest's call, on a new connection if the last has broken.
    pub async fn relay<Q: Clone, A, F: Future<Output = Reply<A>>>(
        &self,
        question: Q,
        call: impl Fn(Deploy, Q) -> F,
    ) -> Result<A> {
        let latest = self.latest.borrow().clone();
        if let Some(deploy) = latest {
            match deadline(CONNECT_TIMEOUT, WHO, ask(WHO, call(deploy, question.clone()))).await {
                Err(refusal) if refusal.code == Code::Unavailable => {}
                answer => return answer,
            }
        }
        ask(WHO, call(self.connect().await?, question)).await
    }

    /// Tells the domain where owners reach this host, trying until it has been heard.
    pub async fn announce(&self, address: &str) {
        let attempt = async || {
            ask(WHO, self.connect().await?.rpc.announce(Announcement { address: address.into() })).await
        };
        let mut pause = Duration::from_secs(1);
        while let Err(refusal) = attempt().await {
            tracing::warn!("cannot announce this host: {refusal}");
            tokio::time::sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// A bare connection, for the Root VM's own TLS.
    pub async fn dial(&self) -> Result<TcpStream> {
        tcx_client::tcp(WHO, &self.address).await
    }

    async fn connect(&self) -> Result<Deploy> {
        let deploy = deadline(CONNECT_TIMEOUT, WHO, Deploy::connect(&self.address, &self.credential)).await?;
        let mut rpc = deploy.rpc.clone();
        self.clock.sync(&deploy.domain, |nonce| ask(WHO, rpc.time(nonce))).await?;
        self.latest.send_replace(Some(deploy.clone()));
        Ok(deploy)
    }
}

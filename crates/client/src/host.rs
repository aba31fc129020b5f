//! Reaching a Host Service, and through it a VM.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tcx_pki::{Credential, Result, Role, Time, refusal, require};
use tcx_proto::{
    common::{Empty, Version},
    host::{Vm, host_client::HostClient, tenancy_client::TenancyClient, tunnel::Open},
};
use tcx_transport::{Io, ask, channel, greet, tls, tunnel};
use tokio::{
    io::DuplexStream,
    net::{TcpStream, UnixStream},
};
use tonic::transport::Channel;

use crate::{PodRoute, kubectl::PodName};

const WHO: &str = "the Host Service";
const SILENCE: Duration = Duration::from_secs(20);

/// Where a Host Service listens.
#[derive(Clone)]
pub enum Host {
    Local(PathBuf),
    Network { address: String, credential: Credential, now: Time },
}

/// Where a VM is.
#[derive(Clone)]
pub enum Route {
    Host { host: Host, vm: String },
    Pod(Arc<PodRoute>),
}

/// The Host Service on this machine.
pub async fn local(socket: impl AsRef<Path>) -> Result<HostClient<Channel>> {
    Host::Local(socket.as_ref().into()).connect().await
}

async fn dial_locally(socket: &Path) -> Result<Channel> {
    let io = UnixStream::connect(socket).await;
    greeted(io.map_err(|e| {
        let is_forbidden = e.kind() == std::io::ErrorKind::PermissionDenied;
        let cure =
            if is_forbidden { "only root may" } else { "start it with `tcx-host serve`, or `sudo tcx up`" };
        refusal!(Unavailable, "cannot reach {WHO} at {}: {e}; {cure}", socket.display())
    })?)
    .await
}

/// Makes the connection fail once its peer has been silent for [`SILENCE`], so that another is tried.
pub fn notice_silence(io: &TcpStream) {
    use rustix::net::sockopt::{
        set_socket_keepalive, set_tcp_keepidle, set_tcp_keepintvl, set_tcp_user_timeout,
    };
    // Without these, it only takes longer.
    let _ = set_socket_keepalive(io, true)
        .and(set_tcp_keepidle(io, SILENCE / 2))
        .and(set_tcp_keepintvl(io, SILENCE / 4))
        .and(set_tcp_user_timeout(io, SILENCE.as_millis() as u32));
}

async fn greeted(io: impl Io) -> Result<Channel> {
    let channel = channel(io).await?;
    greet(WHO, HostClient::new(channel.clone()).hello(Version::ours())).await?;
    Ok(channel)
}

impl Host {
    pub async fn connect(&self) -> Result<HostClient<Channel>> {
        self.channel().await.map(HostClient::new)
    }

    pub async fn tenancy(&self) -> Result<TenancyClient<Channel>> {
        self.channel().await.map(TenancyClient::new)
    }

    /// For either service.
    pub async fn channel(&self) -> Result<Channel> {
        match self {
            Self::Local(socket) => dial_locally(socket).await,
            Self::Network { address, credential, now } => {
                let server =
                    tls::Server { domain: credential.domain.id(), role: Role::Host, now: Some(*now) };
                let io = crate::tcp(WHO, address).await?;
                notice_silence(&io);
                greeted(tls::connect(io, server, Some(credential)).await?.io).await
            }
        }
    }

    /// The VMs that the caller may see, on the host's word.
    pub async fn list(&self) -> Result<Vec<Vm>> {
        Ok(ask(WHO, self.connect().await?.list(Empty {})).await?.vms)
    }
}

impl Route {
    pub fn local(socket: impl Into<PathBuf>, vm: impl Into<String>) -> Self {
        Self::Host { host: Host::Local(socket.into()), vm: vm.into() }
    }

    /// Through the cluster that kubectl is set up for.
    pub fn pod(name: PodName) -> Self {
        Self::Pod(Arc::new(PodRoute::new(name)))
    }

    /// A connection to one of the agent's two ports.
    pub async fn dial(&self, as_owner: bool) -> Result<DuplexStream> {
        match self {
            Self::Host { host, vm } => {
                tunnel::open(&mut host.connect().await?, Open { id: vm.clone(), as_owner }).await
            }
            Self::Pod(route) => {
                require!(as_owner, Unsupported, "only an owner reaches a VM through its cluster");
                route.dial().await
            }
        }
    }
}

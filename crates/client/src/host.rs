//! Reaching a Host Service, and through it a VM.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use tcx_pki::{Credential, Result, Role, Time, refusal, require};
use tcx_proto::{
    common::{Empty, Version},
    host::{Vm, host_client::HostClient, tunnel::Open},
};
use tcx_transport::{Io, ask, channel, greet, tls, tunnel};
use tokio::{io::DuplexStream, net::UnixStream};
use tonic::transport::Channel;

use crate::{PodRoute, kubectl::PodName};

const WHO: &str = "the Host Service";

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
    let socket = socket.as_ref();
    let io = UnixStream::connect(socket).await;
    client(io.map_err(|e| {
        refusal!(
            Unavailable,
            "cannot reach {WHO} at {}: {e}; start it with `tcx-host serve`",
            socket.display()
        )
    })?)
    .await
}

async fn client(io: impl Io) -> Result<HostClient<Channel>> {
    let mut client = HostClient::new(channel(io).await?);
    greet(WHO, client.hello(Version::ours())).await?;
    Ok(client)
}

impl Host {
    pub async fn connect(&self) -> Result<HostClient<Channel>> {
        match self {
            Self::Local(socket) => local(socket).await,
            Self::Network { address, credential, now } => {
                let server =
                    tls::Server { domain: credential.domain.id(), role: Role::Host, now: Some(*now) };
                client(
                    tls::connect(crate::deploy::tcp(WHO, address).await?, server, Some(credential)).await?.io,
                )
                .await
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

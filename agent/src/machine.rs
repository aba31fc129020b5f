//! The agent's privileged effects. Nothing behind this seam decides what is allowed.

use std::{io, net::SocketAddr, os::fd::OwnedFd, path::PathBuf, time::Duration};

use async_trait::async_trait;
use tcx_layer::Layer;
use tcx_pki::{
    Digest, Name, Refusal, Result, Secret, refusal,
    volume::{Closed, State},
};
use tcx_policy::{Plan, network::Network};
use tcx_proto::agent::{Configure, Fill, Limits, Usage};
use tcx_transport::Io;
use tokio::{
    io::{AsyncRead, AsyncWrite, DuplexStream},
    net::{TcpListener, TcpStream, UnixListener},
};

/// The sandbox makes one call to its machine or to a process's `start`, `exec` or `delete` at a time.
#[async_trait]
pub trait Machine: Send + Sync {
    /// Sets the clock that containers see.
    fn set_time(&self, since_epoch: Duration) -> Result<()>;

    /// A new disk, or with `earlier`, the one that was closed under that secret.
    async fn attach_writable(&self, lun: u32, size_mib: u32, earlier: Option<Secret>) -> Result<()>;

    /// Lets only about `room` more bytes be written to it.
    async fn bound_writable(&self, room: u64) -> Result<()>;

    /// Closes it for good, under the name and the secret of this VM.
    async fn close_writable(&self, vm: Digest, secret: Secret) -> Result<()>;

    /// The first time, or for a change.
    async fn configure(&self, configure: &Configure) -> Result<()>;

    /// Starts taking DNS queries, which come out of the stream that it gives.
    async fn resolver(&self) -> Result<DuplexStream>;

    /// A connection to this port of the sandbox's loopback.
    async fn connect(&self, port: u16) -> Result<Box<dyn Io>>;

    /// Makes a container that is ready to start. Unless `confide`, an error does not quote the plan.
    async fn create(&self, image: Image<'_>, plan: &Plan, confide: bool)
    -> Result<(Box<dyn Process>, Pipes)>;

    /// Refuses disks that are not as expected, and leaves them as they were. A new volume is formatted.
    async fn check_volume(&self, _: VolumeDisks) -> Result<Box<dyn Volume>> {
        Err(refusal!(Unsupported, "this machine has no volumes"))
    }

    /// The frames of a tunnelled sandbox. This and the rest are for a sandbox that is configured, and
    /// a machine may lack them.
    async fn frames(&self) -> Result<DuplexStream> {
        Err(lacking())
    }

    /// From now on, the connections of the wrapped ports come to these listeners and to nobody else.
    async fn divert(&self, _: &Network) -> Result<Diverted> {
        Err(lacking())
    }

    /// The socket for channels, whose connections keep the bounds of their messages.
    fn channel_socket(&self) -> Result<UnixListener> {
        Err(lacking())
    }

    /// The socket for applications.
    fn api_socket(&self) -> Result<UnixListener> {
        Err(lacking())
    }

    fn listen(&self, _: SocketAddr) -> Result<TcpListener> {
        Err(lacking())
    }

    /// A connection of the agent's own, which is not diverted.
    async fn dial(&self, _: SocketAddr) -> io::Result<TcpStream> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// One to the listener that a diverted connection to this address would have reached.
    async fn deliver(&self, _: SocketAddr) -> io::Result<TcpStream> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

fn lacking() -> Refusal {
    refusal!(Unsupported, "this machine has no such network")
}

/// Each connection's local address is the one that it was meant for.
pub struct Diverted {
    pub inbound: TcpListener,
    pub outbound: TcpListener,
}

/// A persistent volume, as the Deploy Service has it and where the host says it is.
pub struct VolumeDisks {
    /// In the grant.
    pub name: Name,
    /// Its place among the grant's.
    pub slot: usize,
    /// Of its tags, then of its data.
    pub luns: [u32; 2],
    pub key: Secret,
    pub bytes: u64,
    pub expected: State,
}

#[async_trait]
pub trait Volume: Send + Sync {
    /// From now on it is written to.
    async fn mount(&self) -> Result<()>;

    fn directory(&self) -> PathBuf;

    /// After this nothing can write to it.
    async fn close(&self) -> Result<Closed>;

    /// Makes every access fail.
    async fn cut_off(&self);
}

/// An image's layers, lowest first, with their keys and the LUNs where the host says they are.
pub struct Image<'a> {
    pub layers: &'a [Layer],
    pub keys: &'a [Option<Secret<96>>],
    pub luns: &'a [u32],
    /// A connection to the server of each of the plan's shares.
    pub shares: Vec<OwnedFd>,
    /// The first files of each of the plan's copies.
    pub fills: Vec<Fill>,
    /// Their secret files.
    pub secrets: Vec<Fill>,
}

#[async_trait]
pub trait Process: Send + Sync {
    async fn start(&self) -> Result<()>;

    /// The exit code, or 128 and the signal.
    async fn wait(&self) -> u32;

    /// The same, if it has ended.
    fn status(&self) -> Option<u32>;

    /// Does nothing once the process has ended.
    fn kill(&self, signal: u32, all: bool) -> Result<()>;

    fn resize(&self, rows: u16, columns: u16) -> Result<()>;

    /// Starts another process in this one's container. A tool's program is the agent's own.
    async fn exec(&self, plan: &Plan, is_tool: bool) -> Result<(Box<dyn Process>, Pipes)>;

    /// These eight are about its whole container.
    fn fill(&self, fill: &Fill) -> Result<()>;
    fn put_secrets(&self, secrets: &Fill) -> Result<()>;
    async fn message(&self) -> Vec<u8>;
    fn limit(&self, limits: &Limits) -> Result<()>;
    fn usage(&self) -> Result<Usage>;
    fn oom_kills(&self) -> u64;
    /// Whether its limits may have cost it a process.
    fn was_starved(&self) -> bool;
    async fn oom_kills_above(&self, seen: u64) -> Result<u64>;

    /// Stops every process of its container, or lets them go on.
    async fn freeze(&self, frozen: bool) -> Result<()>;

    /// Ends the process if need be. With the first, the container is removed.
    async fn delete(&self) -> Result<()>;
}

pub struct Pipes {
    pub stdin: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    pub stdout: Box<dyn AsyncRead + Send + Unpin>,
    pub stderr: Box<dyn AsyncRead + Send + Unpin>,
}

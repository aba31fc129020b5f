//! Mutual TLS between containers, ended here, so that the VM's key never enters one.
//!
//! ```text
//! container ─ TCP ─► agent ══ TLS, then a greeting each way ══► agent ─ TCP ─► container
//! ```
//!
//! A container's end is either a connection of its own that the kernel has diverted (`wrapped`), or one
//! that it is handed on the socket (`socket`). At a TLS port (`served`), the other end is anyone.

mod certificate;
mod greeting;
mod ledger;
mod names;
mod probe;
mod served;
mod socket;
mod standing;
mod wrapped;

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr},
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use rustix::net::sockopt;
use tcx_guest::Guest;
use tcx_pki::{Name, Refusal, Result, Workload, refusal};
use tcx_policy::{Allowed, network::Network};
use tcx_proto::agent::ChannelList;
use tcx_transport::{Io, deadline, stream::Endpoint};
use tokio::{
    io::copy_bidirectional_with_sizes,
    net::{TcpListener, TcpStream},
    sync::{Semaphore, watch},
};

use self::{ledger::Ledger, names::Names, served::Clients, standing::Standing};
use crate::{Machine, bind::Binding};

/// For all that comes before a connection's first byte.
const SETUP_TIMEOUT: Duration = Duration::from_secs(30);
/// Their buffers are the agent's, and outside every container's limit.
const MAX_OPEN: usize = 1024;
/// Connections from the network that have proved nothing yet. More wait in the kernel.
const MAX_STRANGERS: usize = 128;
/// One TLS record.
const BUFFER: usize = 16 * 1024;
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// Shorter than the deadline of the call that waits for it.
const PROXY_WAIT: Duration = Duration::from_secs(20);
/// For a connection that the kernel has, and the agent has yet to accept.
const ACCEPT_LAG: Duration = Duration::from_millis(20);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Channels {
    guest: Arc<Guest>,
    machine: Arc<dyn Machine>,
    owner: Name,
    network: Network,
    receipt: Vec<u8>,
    addresses: Mutex<Vec<IpAddr>>,
    /// If it has a TLS port.
    clients: Option<Arc<Clients>>,
    standing: Standing,
    names: Names,
    ledger: Ledger,
    strangers: Arc<Semaphore>,
    open: Semaphore,
    /// Each connection that may hold a container's data has a receiver.
    busy: watch::Sender<()>,
    /// The ports of the loopback at which the host answers.
    proxied: BTreeMap<u16, TcpListener>,
}

/// A connection to a peer that has been verified and has agreed.
struct Link {
    io: Box<dyn Io>,
    peer: Workload,
}

impl Channels {
    /// When this returns, no container can reach or be reached at a wrapped port but through the agent.
    pub async fn start(guest: Arc<Guest>, machine: Arc<dyn Machine>, binding: &Binding) -> Result<Arc<Self>> {
        let terms = binding.bound.policy.terms();
        let mut proxied = BTreeMap::new();
        for &port in &terms.network.proxy_out {
            proxied.insert(port, machine.listen((Ipv4Addr::LOCALHOST, port).into())?);
        }
        let channels = Arc::new(Self {
            guest,
            machine,
            owner: terms.owner.clone(),
            network: terms.network.clone(),
            receipt: binding.receipt.clone(),
            addresses: Mutex::default(),
            clients: (!terms.network.tls.ports.is_empty()).then(Clients::new).transpose()?.map(Arc::new),
            standing: Standing::default(),
            names: Names::default(),
            ledger: Ledger::default(),
            strangers: Arc::new(Semaphore::new(MAX_STRANGERS)),
            open: Semaphore::new(MAX_OPEN),
            busy: watch::Sender::new(()),
            proxied,
        });
        let Self { machine, network, .. } = &*channels;
        if network.is_wrapped() {
            let diverted = machine.divert(network).await?;
            tokio::spawn(channels.clone().unwrap_inbound(diverted.inbound));
            tokio::spawn(channels.clone().wrap_outbound(diverted.outbound));
        }
        if let Some(clients) = channels.clients.clone() {
            let own = channels.clone();
            tokio::spawn(async move { own.keep_certified(&clients.certificate).await });
        }
        if network.channels {
            tokio::spawn(channels.clone().serve_socket(machine.channel_socket()?));
        }
        if network.is_wrapped() || network.channels {
            let own = channels.clone();
            tokio::spawn(async move { own.standing.keep_fresh(&own.guest).await });
        }
        Ok(channels)
    }

    pub fn set_addresses(&self, addresses: Vec<IpAddr>) {
        *self.addresses.lock().unwrap_or_else(PoisonError::into_inner) = addresses;
    }

    pub fn list(&self, _: Allowed) -> ChannelList {
        self.ledger.list()
    }

    /// Waits, for up to `limit`, until what the containers wrote has been passed on.
    pub async fn drain(&self, limit: Duration) {
        if !self.network.outbound.is_empty() {
            tokio::time::sleep(ACCEPT_LAG).await;
        }
        let _ = tokio::time::timeout(limit, self.busy.closed()).await;
    }

    /// The next connection for the host's proxy.
    pub async fn accept(&self, _: Allowed, port: u16) -> Result<Endpoint> {
        let listener = tcx_proto::required(self.proxied.get(&port), "listener")?;
        let next = tokio::time::timeout(PROXY_WAIT, next_connection(listener)).await;
        next.map(Endpoint::socket).map_err(|_| refusal!(NotFound, "no connection has come yet"))
    }

    /// Until both sides have ended, or the peer's host is no longer valid. If it ends in any other way,
    /// the container's connection is reset, so that it cannot take a part for the whole.
    async fn carry(&self, place: &str, Link { mut io, peer }: Link, mut own: TcpStream) {
        let carry = async {
            let _place = self
                .open
                .try_acquire()
                .map_err(|_| refusal!(OverQuota, "the VM has {MAX_OPEN} channels open"))?;
            let _busy = self.busy.subscribe();
            let _entry = self.ledger.open(self.guest.clock.now(), place, &peer);
            tokio::select! {
                biased;
                reason = self.standing.lapse(&self.guest, &peer) => Err(reason),
                // A connection that breaks is the programs' affair.
                copied = copy_bidirectional_with_sizes(&mut io, &mut own, BUFFER, BUFFER) => Ok(copied.is_ok()),
            }
        };
        let is_whole = carry.await.inspect_err(|reason| self.note(place, &peer, reason));
        if is_whole != Ok(true) {
            reset(own);
        }
    }

    fn note(&self, place: &str, peer: impl ToString, reason: &Refusal) {
        self.ledger.fail(self.guest.clock.now(), place, peer.to_string(), reason);
    }
}

async fn in_time<T>(what: &str, setup: impl Future<Output = Result<T>>) -> Result<T> {
    deadline(SETUP_TIMEOUT, what, setup).await
}

/// A failure to accept is the connection's own, or a want of memory, which passes.
async fn next_connection(listener: &TcpListener) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => return tuned(stream),
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

/// A program's own keep-alives reach only the agent.
fn tuned(stream: TcpStream) -> TcpStream {
    // Without these, it is only slower, or slower to notice that its peer has gone.
    let _ = sockopt::set_tcp_nodelay(&stream, true)
        .and(sockopt::set_socket_keepalive(&stream, true))
        .and(sockopt::set_tcp_keepidle(&stream, KEEP_ALIVE))
        .and(sockopt::set_tcp_keepintvl(&stream, KEEP_ALIVE));
    stream
}

fn reset(stream: TcpStream) {
    // It fails only for one that is gone already.
    let _ = sockopt::set_socket_linger(&stream, Some(Duration::ZERO));
}

fn broken(error: io::Error) -> Refusal {
    refusal!(Unavailable, "the connection failed: {error}")
}

//! PID 1 of a container VM: it enforces the policy, opens layers and runs containers.
//!
//! ```text
//! boot ─► certified ─► bound ─► containers: created ─► running ─► exited ─► deleted
//!            │           ▲
//!            └─ Bind ────┴─ fails ─► spent, for good
//! ```
//!
//! `dispatch` is the only way in from outside the VM. What needs the kernel is behind [`Machine`].

mod application;
mod bind;
mod channels;
mod clearance;
mod configure;
mod container;
mod containers;
mod dispatch;
mod fill;
mod history;
mod linux;
mod machine;
mod output;
mod sandbox;
mod shares;
mod task;
mod tools;
mod trust;
mod volumes;

use std::sync::{Arc, atomic::AtomicU32};

use tcx_guest::{Guest, pid1::or_stop, renewal_pause, vsock};
use tcx_proto::{agent::agent_server::AgentServer, exit::Stop, ports};
use tcx_transport::{Io, Session, serve};

pub use machine::{Diverted, Image, Machine, Pipes, Process, Volume, VolumeDisks};
pub use tools::run_tool;

/// A manifest, a request, and several ConfigMaps of 1 MiB each.
const MAX_REQUEST: usize = 12 << 20;

pub async fn main(guest: Guest) -> Stop {
    let linux = or_stop(linux::Linux::start(), Stop::Setup);
    if guest.is_for_pool {
        or_stop(linux.rehearse().await, Stop::Setup);
    }
    let agent = Agent::new(guest, Box::new(linux));
    let (for_host, for_owners) = (agent.clone(), agent.clone());
    or_stop(vsock::listen(ports::AGENT_HOST, move |io| for_host.clone().serve_host(io)), Stop::Setup);
    or_stop(vsock::listen(ports::AGENT_OWNER, move |io| for_owners.clone().serve_owner(io)), Stop::Setup);
    loop {
        let outcome = agent.certify().await;
        agent.0.guest.report(&outcome).await;
        if agent.0.guest.certified().is_err() {
            return Stop::Refused;
        }
        tokio::time::sleep(renewal_pause(&outcome, agent.0.guest.clock.now())).await;
    }
}

#[derive(Clone)]
pub struct Agent(Arc<Inner>);

struct Inner {
    guest: Arc<Guest>,
    bind: bind::Once,
    cleared: clearance::Cleared,
    sandbox: sandbox::Sandbox,
    refused_creates: AtomicU32,
    applications: tokio::sync::OnceCell<()>,
}

impl Agent {
    pub fn new(guest: Guest, machine: Box<dyn Machine>) -> Self {
        Self(Arc::new(Inner {
            guest: Arc::new(guest),
            bind: bind::Once::default(),
            cleared: clearance::Cleared::default(),
            sandbox: sandbox::Sandbox::new(machine),
            refused_creates: AtomicU32::new(0),
            applications: tokio::sync::OnceCell::new(),
        }))
    }

    /// Serves one connection in the clear. Whoever is on it is the host.
    pub async fn serve_host(self, io: impl Io) {
        self.serve(io, None).await;
    }

    /// Serves one connection over TLS. Its calls need an owner's certificate.
    pub async fn serve_owner(self, io: impl Io) {
        if let Ok((io, session)) = self.0.guest.accept(io).await {
            self.clone().serve(io, Some(session)).await;
        }
    }

    async fn serve(self, io: impl Io, session: Option<Session>) {
        serve(io, AgentServer::new(self).max_decoding_message_size(MAX_REQUEST), session).await;
    }
}

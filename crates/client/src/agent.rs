//! Calls and streams to a VM's agent, as its host or as an owner.

use std::{sync::Arc, time::Duration};

use futures_util::StreamExt;
use tcx_pki::{Code, Credential, Digest, PublicKey, Result, Role, require};
use tcx_proto::{
    agent::{
        Frame, Open, ProcessId, Request, Stdio, agent_client::AgentClient, frame::Kind, request::Call,
        response::Answer,
    },
    common::Version,
    refusal_of,
};
use tcx_transport::{Clock, Io, Session, ask, channel, greet, stream::Endpoint, tls};
use tokio::{
    sync::{Mutex, OnceCell, OwnedSemaphorePermit, Semaphore, mpsc},
    time::Instant,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Streaming, transport::Channel};

use crate::{Deploy, Identity, Route};

const WHO: &str = "the VM's agent";

/// How long to keep dialling a VM that cannot be reached, as while the Host Service restarts.
const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// Fewer than the calls that an agent serves at once on one connection.
const LANES_PER_CONNECTION: usize = 48;

#[derive(Clone)]
pub struct Agent(Arc<Inner>);

struct Inner {
    route: Route,
    owner: Option<Owner>,
    control: Mutex<Option<AgentClient<Channel>>>,
    /// The connections for lanes, each with the room that it has left.
    shared: Mutex<Vec<(AgentClient<Channel>, Arc<Semaphore>)>>,
}

/// Room for one stream that does not resume, on a connection that it shares with others.
pub struct Lane {
    client: AgentClient<Channel>,
    room: OwnedSemaphorePermit,
}

/// A stream that has no endpoint yet.
pub struct Opened {
    incoming: Streaming<Frame>,
    outgoing: mpsc::Sender<Frame>,
    _client: AgentClient<Channel>,
    _room: Option<OwnedSemaphorePermit>,
}

struct Owner {
    credential: Credential,
    deploy_address: String,
    clock: Clock,
    /// The key of the VM that answered first. Every later connection must reach the same one.
    vm: OnceCell<PublicKey>,
}

impl Agent {
    pub fn as_host(route: Route) -> Self {
        Self(Arc::new(Inner { route, owner: None, control: Mutex::default(), shared: Mutex::default() }))
    }

    pub fn as_owner(route: Route, identity: &Identity) -> Self {
        let owner = Owner {
            credential: identity.credential.clone(),
            deploy_address: identity.deploy_address.clone(),
            clock: Clock::default(),
            vm: OnceCell::new(),
        };
        Self(Arc::new(Inner {
            route,
            owner: Some(owner),
            control: Mutex::default(),
            shared: Mutex::default(),
        }))
    }

    /// Meets the VM, and gives the id of its key. No later call reaches any other. `None` as host.
    pub async fn peer(&self) -> Result<Option<Digest>> {
        let Some(owner) = &self.0.owner else { return Ok(None) };
        Ok(Some(owner.vm.get_or_try_init(|| owner.meet(&self.0.route)).await?.id()))
    }

    /// Makes a call, again on a new connection if the old one breaks: calls are idempotent.
    /// It has no deadline, as `Wait` lasts as long as its process.
    pub async fn call(&self, call: Call) -> Result<Option<Answer>> {
        let mut retry = Retry::default();
        loop {
            let mut client = {
                let mut control = self.0.control.lock().await;
                match &*control {
                    Some(client) => client.clone(),
                    None => control.insert(self.redial(&mut retry).await?).clone(),
                }
            };
            match client.call(Request { call: Some(call.clone()) }).await {
                Ok(response) => return Ok(response.into_inner().answer),
                Err(status) if tcx_proto::is_answer(&status) => return Err(refusal_of(status)),
                Err(status) => {
                    *self.0.control.lock().await = None;
                    retry.pause(refusal_of(status)).await?;
                }
            }
        }
    }

    /// As [`Self::join`], for one of a process's streams.
    pub async fn stream(&self, id: ProcessId, stdio: Stdio, endpoint: &Endpoint) -> Result<()> {
        self.join(Open { id: Some(id), stdio: stdio.into(), ..Open::default() }, endpoint).await
    }

    /// Joins `endpoint` to a stream, on a connection of its own, until it is finished or refused.
    pub async fn join(&self, open: Open, endpoint: &Endpoint) -> Result<()> {
        let mut retry = Retry::default();
        loop {
            let client = self.redial(&mut retry).await?;
            match async { Opened::new(client, open.clone(), None).await?.run(endpoint).await }.await {
                Err(refusal) if refusal.code == Code::Unavailable => retry.pause(refusal).await?,
                result => return result,
            }
        }
    }

    /// A lane on a connection that has just answered. An error means that the VM cannot be reached.
    pub async fn lane(&self) -> Result<Lane> {
        loop {
            let mut shared = self.0.shared.lock().await;
            let free = shared.iter().find_map(|(client, room)| {
                Some(Lane { client: client.clone(), room: room.clone().try_acquire_owned().ok()? })
            });
            let Some(mut lane) = free else {
                let client = self.redial(&mut Retry::default()).await?;
                shared.push((client, Arc::new(Semaphore::new(LANES_PER_CONNECTION))));
                continue;
            };
            drop(shared);
            if greet(WHO, lane.client.hello(Version::ours())).await.is_ok() {
                return Ok(lane);
            }
            self.0.shared.lock().await.retain(|(_, room)| !Arc::ptr_eq(room, lane.room.semaphore()));
        }
    }

    async fn redial(&self, retry: &mut Retry) -> Result<AgentClient<Channel>> {
        self.peer().await?;
        loop {
            match self.dial().await {
                Err(refusal) if refusal.code == Code::Unavailable => retry.pause(refusal).await?,
                result => return result,
            }
        }
    }

    async fn dial(&self) -> Result<AgentClient<Channel>> {
        let Some(owner) = &self.0.owner else { return client(self.0.route.dial(false).await?).await };
        let (client, session) =
            connect_as_owner(self.0.route.dial(true).await?, &owner.credential, owner.clock.now()).await?;
        require!(
            owner.vm.get() == Some(&session.require(Role::Vm)?.key),
            BadCertificate,
            "the host led to another VM than before"
        );
        Ok(client)
    }
}

impl Lane {
    /// Joins `endpoint` to a stream that ends with its connection. To try again would open another.
    pub async fn join(self, open: Open, endpoint: &Endpoint) -> Result<()> {
        self.open(open).await?.run(endpoint).await
    }

    /// The first half of [`Self::join`]: it returns when the agent has agreed.
    pub async fn open(self, open: Open) -> Result<Opened> {
        Opened::new(self.client, open, Some(self.room)).await
    }
}

impl Opened {
    async fn new(
        mut client: AgentClient<Channel>,
        open: Open,
        room: Option<OwnedSemaphorePermit>,
    ) -> Result<Self> {
        let (outgoing, queue) = mpsc::channel(4);
        let open = Frame { kind: Some(Kind::Open(open)) };
        let frames = futures_util::stream::iter([open]).chain(ReceiverStream::new(queue));
        Ok(Self { incoming: ask(WHO, client.stream(frames)).await?, outgoing, _client: client, _room: room })
    }

    pub async fn run(mut self, endpoint: &Endpoint) -> Result<()> {
        let mut failure = None;
        let frames = (&mut self.incoming)
            .scan((), |(), frame| std::future::ready(frame.map_err(|status| failure = Some(status)).ok()));
        let result = endpoint.run(frames, self.outgoing).await;
        result.map_err(|broken| failure.map_or(broken, refusal_of))
    }
}

impl Owner {
    /// Learns the time and the VM's key, and checks that a valid Root VM attested it.
    async fn meet(&self, route: &Route) -> Result<PublicKey> {
        let deploy = Deploy::connect(&self.deploy_address, &self.credential).await?;
        let mut rpc = deploy.rpc.clone();
        let now = self.clock.sync(&deploy.domain, |nonce| ask(crate::deploy::WHO, rpc.time(nonce))).await?;
        let (_, session) = connect_as_owner(route.dial(true).await?, &self.credential, now).await?;
        let vm = session.require(Role::Vm)?;
        deploy.root_vms(now).await?.vouch_for_vm(vm, now)?;
        Ok(vm.key)
    }
}

pub(crate) async fn connect_as_owner(
    io: impl Io,
    credential: &Credential,
    now: tcx_pki::Time,
) -> Result<(AgentClient<Channel>, Session)> {
    let tls = tls::connect(
        io,
        tls::Server { domain: credential.domain.id(), role: Role::Vm, now: Some(now) },
        Some(credential),
    )
    .await?;
    Ok((client(tls.io).await?, tls.session))
}

async fn client(io: impl Io) -> Result<AgentClient<Channel>> {
    let mut client = AgentClient::new(channel(io).await?);
    greet(WHO, client.hello(Version::ours())).await?;
    Ok(client)
}

/// Back-off over one run of failures. A failure long after the last begins a new run.
#[derive(Default)]
struct Retry(Option<Failures>);

struct Failures {
    first: Instant,
    last: Instant,
    pause: Duration,
}

impl Retry {
    async fn pause(&mut self, failure: tcx_pki::Refusal) -> Result<()> {
        let now = Instant::now();
        self.0.take_if(|failures| now - failures.last > 10 * LONGEST_PAUSE + tcx_transport::CALL_TIMEOUT);
        let failures = self.0.get_or_insert(Failures { first: now, last: now, pause: FIRST_PAUSE });
        if now - failures.first > PATIENCE {
            return Err(failure);
        }
        tokio::time::sleep(failures.pause).await;
        failures.last = now;
        failures.pause = LONGEST_PAUSE.min(2 * failures.pause);
        Ok(())
    }
}

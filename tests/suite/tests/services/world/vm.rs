//! A container VM, and calls to its agent.

use futures_util::{StreamExt, stream};
use tcx_agent::Agent;
use tcx_pki::{Credential, Result, Role, Time};
use tcx_policy::ContainerRequest;
use tcx_proto::{
    agent::{
        AttachWritable, Bound, Configure, Create, Frame, Open, ProcessId, Request, Stdio,
        agent_client::AgentClient, frame::Kind, request::Call, response::Answer,
    },
    common::Selector,
};
use tcx_transport::{ask, channel, tls};
use tokio::io::DuplexStream;
use tonic::transport::Channel;

use super::{Launch, machine::Recorder};

pub struct Vm {
    pub agent: Agent,
    pub machine: Recorder,
}

pub struct Caller(pub AgentClient<Channel>);

pub fn process() -> ProcessId {
    ProcessId { container: "c".into(), process: String::new() }
}

impl Vm {
    pub async fn boot(launch: Launch) -> Result<Self> {
        Self::of(launch.guest().await?).await
    }

    pub async fn of(guest: tcx_guest::Guest) -> Result<Self> {
        let machine = Recorder::default();
        let agent = Agent::new(guest, Box::new(machine.clone()));
        agent.certify().await.map(|_| Self { agent, machine })
    }

    pub async fn as_host(&self) -> Caller {
        let (near, far) = tokio::io::duplex(1 << 16);
        tokio::spawn(self.agent.clone().serve_host(far));
        Caller(AgentClient::new(channel(near).await.unwrap()))
    }

    pub fn owners_port(&self) -> DuplexStream {
        let (near, far) = tokio::io::duplex(1 << 16);
        tokio::spawn(self.agent.clone().serve_owner(far));
        near
    }

    /// Over TLS, with this certificate or with none.
    pub async fn over_tls(&self, credential: &Credential, show: bool) -> Caller {
        let now = Time::from(std::time::SystemTime::now());
        let server = tls::Server { domain: credential.domain.id(), role: Role::Vm, now: Some(now) };
        let connected = tls::connect(self.owners_port(), server, show.then_some(credential)).await.unwrap();
        Caller(AgentClient::new(channel(connected.io).await.unwrap()))
    }
}

impl Caller {
    pub async fn call(&mut self, call: Call) -> Result<Option<Answer>> {
        Ok(ask("", self.0.call(Request { call: Some(call) })).await?.answer)
    }

    pub async fn bind(&mut self, selector: Selector) -> Result<Bound> {
        let Some(Answer::Bound(bound)) = self.call(Call::Bind(selector)).await? else { panic!("no answer") };
        Ok(bound)
    }

    pub async fn create(&mut self, manifest: &[u8], layers: u32, request: &ContainerRequest) -> Result<()> {
        self.create_with(manifest, layers, request, |_| {}).await
    }

    pub async fn create_with(
        &mut self,
        manifest: &[u8],
        layers: u32,
        request: &ContainerRequest,
        change: impl FnOnce(&mut Create),
    ) -> Result<()> {
        self.call(Call::AttachWritable(AttachWritable { lun: 9, size_mib: 64 })).await?;
        let request =
            ContainerRequest { capabilities: tcx_policy::capabilities::default_set(), ..request.clone() };
        let mut create = Create {
            container: process().container,
            manifest: manifest.into(),
            layer_luns: (0..layers).collect(),
            request: serde_json::to_vec(&request).unwrap(),
            ..Create::default()
        };
        change(&mut create);
        self.call(Call::Create(create)).await.map(drop)
    }

    pub async fn start(&mut self) -> Result<()> {
        self.call(Call::Configure(Configure::default())).await?;
        self.call(Call::Start(process())).await.map(drop)
    }

    pub async fn read(&mut self, stdio: Stdio) -> Result<String> {
        self.read_from(process(), stdio).await
    }

    pub async fn open(&mut self, open: Open) -> Result<tonic::Streaming<Frame>> {
        let opening = [Kind::Open(open), Kind::Resume(0)];
        let frames = stream::iter(opening.map(|kind| Frame { kind: Some(kind) })).chain(stream::pending());
        ask("", self.0.stream(frames)).await
    }

    /// Opens a stream, and gives all that the agent sends on it.
    pub async fn read_from(&mut self, id: ProcessId, stdio: Stdio) -> Result<String> {
        let mut incoming = self.open(Open { id: Some(id), stdio: stdio.into(), ..Open::default() }).await?;
        let mut text = Vec::new();
        loop {
            match incoming.message().await.unwrap().unwrap().kind.unwrap() {
                Kind::Data(data) => text.extend(data.data),
                Kind::End(_) => return Ok(String::from_utf8(text).unwrap()),
                _ => {}
            }
        }
    }
}

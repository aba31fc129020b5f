//! The one way into the agent. Each call is parsed, put to the policy, and only then handled:
//! every handler takes the [`Allowed`] that the policy alone can make.

use std::{
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use futures_util::{Stream, StreamExt};
use tcx_pki::{Code, Envelope, Result, Role, encoding::from_json, refusal, require};
use tcx_policy::{Action, Allowed, Caller, ContainerGrant, ContainerRequest, Policy, decide, signals};
use tcx_proto::{
    Reply,
    agent::{
        Create, Fill, Frame, Kill, Open, ProcessId, Request, Response, Stdio, WaitOom, agent_server,
        frame::Kind, request::Call, response::Answer,
    },
    common::{Version, selector::Choice},
    refusal_of, reply, required, status_of,
};
use tcx_transport::{CALL_TIMEOUT, Session, deadline, stream::Endpoint};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::{Agent, container::Container, fill, task::Task};

/// Each answer tells the host whether it has guessed a granted argument or variable. This makes
/// more guesses cost binds, which are audited and can be capped. A pod's are no secret from its cluster.
const MAX_REFUSED_CREATES: u32 = 8;

#[tonic::async_trait]
impl agent_server::Agent for Agent {
    type StreamStream = Pin<Box<dyn Stream<Item = Result<Frame, Status>> + Send>>;

    async fn hello(&self, request: tonic::Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn call(&self, request: tonic::Request<Request>) -> Reply<Response> {
        let (agent, session) = (self.clone(), Session::of(&request).ok());
        let call = request.into_inner().call;
        let waits = matches!(call, Some(Call::Wait(_) | Call::WaitOom(_)));
        let answer = async move { agent.dispatch(session, call).await };
        // A caller that hangs up cancels its call. That must not leave a change half made.
        let answer = if waits {
            answer.await
        } else {
            tokio::spawn(answer).await.unwrap_or_else(|_| Err(refusal!(Internal, "the call was lost")))
        };
        reply(answer.map(|answer| Response { answer }))
    }

    async fn stream(&self, request: tonic::Request<Streaming<Frame>>) -> Reply<Self::StreamStream> {
        let session = Session::of(&request).ok();
        let mut incoming = request.into_inner();
        let first = deadline(CALL_TIMEOUT, "the stream's name", async {
            incoming.message().await.map_err(refusal_of)
        })
        .await;
        let endpoint = match first.map(|first| first.and_then(|frame| frame.kind)) {
            Ok(Some(Kind::Open(open))) => self.open(session.as_ref(), &open).await,
            Ok(_) => Err(refusal!(Malformed, "a stream begins with its name")),
            Err(refusal) => Err(refusal),
        };
        let endpoint = endpoint.map_err(status_of)?;

        let (outgoing, queue) = mpsc::channel(4);
        let incoming = incoming.scan((), |(), frame| std::future::ready(frame.ok()));
        let run = tokio::spawn(async move { endpoint.run(incoming, outgoing).await });
        let failure = futures_util::stream::once(run).filter_map(|ended| {
            std::future::ready(ended.ok().and_then(Result::err).map(|e| Err(status_of(e))))
        });
        reply(Ok(Box::pin(ReceiverStream::new(queue).map(Ok).chain(failure)) as Self::StreamStream))
    }
}

impl Agent {
    async fn dispatch(&self, session: Option<Session>, call: Option<Call>) -> Result<Option<Answer>> {
        let crate::Inner { guest, bind, sandbox, .. } = &*self.0;
        let allow = |action: Action<'_>| self.allow(session.as_ref(), action);
        let binding = || required(bind.get(), "binding");
        // Any owner may have evidence.
        if !matches!(call, Some(Call::Attest(_))) {
            self.clear(session.as_ref()).await?;
        }
        match call.ok_or_else(|| refusal!(NotGranted, "the agent does not know this call, and refuses it"))? {
            Call::Bind(selector) => {
                let allowed = match required(selector.choice.as_ref(), "grant")? {
                    Choice::Stored(_) => allow(Action::BindStored)?,
                    Choice::OneOff(grant) => allow(Action::BindOneOff {
                        signer: &Policy::open(&guest.domain, grant)?.terms().owner,
                    })?,
                };
                return Ok(Some(Answer::Bound(bind.bind(allowed, guest, selector).await?)));
            }
            Call::Attest(nonce) => {
                let allowed = allow(Action::Attest)?;
                return Ok(Some(Answer::Proof(
                    self.prove(allowed, &nonce.nonce, required(session.as_ref(), "TLS session")?).await?,
                )));
            }
            Call::AttachWritable(disk) => {
                sandbox.attach_writable(allow(Action::AttachWritable)?, binding()?, disk).await?
            }
            Call::Room(room) => sandbox.bound_writable(allow(Action::AttachWritable)?, room).await?,
            Call::CloseWritable(_) => {
                sandbox.close_writable(allow(Action::AttachWritable)?, guest, binding()?).await?
            }
            Call::TakeVolume(take) => {
                let allowed = allow(Action::OpenVolume { volume: &take.volume })?;
                return Ok(Some(Answer::Volume(
                    sandbox.volumes().await.take(allowed, guest, binding()?, take).await?,
                )));
            }
            Call::OpenVolume(open) => {
                let allowed = allow(Action::OpenVolume { volume: &open.volume })?;
                sandbox.volumes().await.open(allowed, &*sandbox.machine, binding()?, open).await?
            }
            Call::CloseVolumes(_) => sandbox.close_volumes(allow(Action::CloseVolumes)?).await?,
            Call::Archived(_) => {
                let allowed = allow(Action::Archive)?;
                let outcome = sandbox.volumes().await.archived(allowed)?;
                outcome.await?
            }
            Call::Configure(configure) => {
                sandbox.configure(allow(Action::Configure)?, guest, binding()?, configure).await?
            }
            Call::ListChannels(_) => {
                let allowed = allow(Action::ListChannels)?;
                return Ok(Some(Answer::Channels(sandbox.channels()?.list(allowed))));
            }
            Call::Create(create) => self.create(session.as_ref(), create).await?,
            Call::Fill(files) => {
                let container = self.container(&files.container)?;
                container.fill(self.allow_fill(session.as_ref(), &container.granted_as, &files)?, files)?;
            }
            Call::Start(id) => sandbox.start(allow(Action::Start)?, &*self.container(&id.container)?).await?,
            Call::Wait(id) => {
                let allowed = allow(Action::Wait)?;
                let (container, task) = self.task(session.as_ref(), &id)?;
                let mut exit = task.wait(allowed).await;
                if id.process.is_empty() {
                    sandbox.drain(&container).await;
                    if let Ok(allowed) = allow(Action::ReadMessage { container: &container.granted_as }) {
                        exit.message = container.message(allowed).await;
                    }
                }
                return Ok(Some(Answer::Exit(exit)));
            }
            Call::Kill(Kill { id, signal, all }) => {
                let id = required(id, "process")?;
                let (container, task) = self.task(session.as_ref(), &id)?;
                if id.process.is_empty() {
                    let stop_signal = container.plan.stop_signal;
                    let action = Action::Kill { container: &container.granted_as, signal, stop_signal, all };
                    container.kill(allow(action)?, signal, all)?;
                } else {
                    task.kill(allow(Action::DriveExec { is_kill: signal == signals::KILL })?, signal, all)?;
                }
            }
            Call::Resize(resize) => {
                let id = required(resize.id, "process")?;
                let (container, task) = self.task(session.as_ref(), &id)?;
                let allowed = allow(for_process(&id, Action::Resize { container: &container.granted_as }))?;
                task.resize(allowed, resize.rows, resize.columns)?;
            }
            Call::Exec(exec) => {
                let request: ContainerRequest = from_json(&exec.request, "the process's request")?;
                let container = self.container(&required(exec.id.as_ref(), "process")?.container)?;
                let allowed = allow(match exec.is_tool {
                    true => Action::RunTool,
                    false => Action::Exec {
                        container: &container.granted_as,
                        created: &container.request,
                        request: &request,
                    },
                })?;
                sandbox.exec(allowed, &self.caller(session.as_ref())?, &container, exec, &request).await?;
            }
            Call::Pause(pause) => {
                let allowed = allow(Action::Pause)?;
                self.container(&pause.container)?.pause(allowed, pause.paused).await?;
            }
            Call::Limit(limits) => {
                let allowed = allow(Action::Limit)?;
                self.container(&limits.container)?.limit(allowed, &limits)?;
            }
            Call::Measure(id) => {
                let allowed = allow(Action::Measure)?;
                return Ok(Some(Answer::Usage(self.container(&id.container)?.usage(allowed)?)));
            }
            Call::WaitOom(WaitOom { container, seen }) => {
                let allowed = allow(Action::Measure)?;
                return Ok(Some(Answer::Usage(
                    self.container(&container)?.wait_for_oom(allowed, seen).await?,
                )));
            }
            Call::Delete(id) => {
                let allowed = allow(Action::Delete)?;
                match self.task(session.as_ref(), &id) {
                    Ok((container, _)) => sandbox.delete(allowed, &container, &id.process).await?,
                    Err(refusal) if refusal.code == Code::NotFound => {}
                    Err(refusal) => return Err(refusal),
                }
            }
        }
        Ok(None)
    }

    async fn create(&self, session: Option<&Session>, create: Create) -> Result<()> {
        let request: ContainerRequest = from_json(&create.request, "the container's request")?;
        let image = Envelope::parse(&create.manifest)?.digest();
        let crate::Inner { guest, bind, sandbox, refused_creates, .. } = &*self.0;
        let is_pod = bind.get().is_some_and(|binding| binding.bound.policy.terms().pod.is_some());
        require!(
            is_pod || refused_creates.load(Relaxed) < MAX_REFUSED_CREATES,
            NotGranted,
            "this VM has refused too many requests; start another"
        );
        let (container, brings_key) = (&create.granted_as, create.key.is_some());
        let action = match create.terms.is_empty() {
            true => Action::Create { container, image, request: &request, brings_key },
            false => Action::Bring,
        };
        let allowed = self.allow(session, action).inspect_err(|_| {
            refused_creates.fetch_add(1, Relaxed);
        })?;
        for files in &create.fills {
            let _allowed = self.allow_fill(session, container, files)?;
        }
        let binding = required(bind.get(), "binding")?;
        let granted = match create.terms.is_empty() {
            true => binding.bound.policy.container(container)?.clone(),
            false => ContainerGrant { image, ..from_json(&create.terms, "the container's terms")? },
        };
        granted.validate()?;
        self.serve_applications(&allowed, binding).await?;
        sandbox.create(allowed, guest, binding, &granted, create, &request).await
    }

    fn allow_fill(&self, session: Option<&Session>, container: &str, files: &Fill) -> Result<Allowed> {
        self.allow(session, Action::Fill { container, path: &files.path, files: &fill::digests(files)? })
    }

    async fn open(&self, session: Option<&Session>, open: &Open) -> Result<Endpoint> {
        self.clear(session).await?;
        let as_port =
            |number: u32| u16::try_from(number).map_err(|_| refusal!(Malformed, "a port is at most 65535"));
        if open.accept != 0 {
            let port = as_port(open.accept)?;
            let allowed = self.allow(session, Action::Accept { port })?;
            return self.0.sandbox.channels()?.accept(allowed, port).await;
        }
        if open.forward != 0 {
            let port = as_port(open.forward)?;
            return self.0.sandbox.forward(self.allow(session, Action::Forward { port })?, port).await;
        }
        if let Some(archive) = &open.archive {
            let allowed = self.allow(session, Action::Archive)?;
            return self.0.sandbox.volumes().await.archive(allowed, &archive.volume, archive.is_import);
        }
        if open.resolver {
            return self.0.sandbox.resolver(self.allow(session, Action::Configure)?);
        }
        if open.frames {
            return self.0.sandbox.frames(self.allow(session, Action::Configure)?);
        }
        if let Some(share) = &open.share {
            let allowed =
                self.allow(session, Action::Share { container: &share.granted_as, path: &share.path })?;
            let policy = &required(self.0.bind.get(), "binding")?.bound.policy;
            let name = policy
                .container(&share.granted_as)
                .map_or(&*share.granted_as, |granted| granted.name.as_str());
            return self.0.sandbox.shares.stream(
                allowed,
                &(name.into(), share.container.clone()),
                &share.path,
            );
        }
        let id = required(open.id.as_ref(), "process")?;
        if let Some(history) = &open.history {
            let allowed = self.allow(session, Action::ReadHistory)?;
            return Ok(self.container(&id.container)?.replay(allowed, history.follow));
        }
        let (container, task) = self.task(session, id)?;
        let read = if id.process.is_empty() { Action::ReadLog } else { Action::ReadOutput };
        match open.stdio() {
            Stdio::Stdin => {
                task.stdin(self.allow(
                    session,
                    for_process(id, Action::WriteStdin { container: &container.granted_as }),
                )?)
            }
            Stdio::Stdout => Ok(task.stdout(self.allow(session, read)?)),
            Stdio::Stderr => Ok(task.stderr(self.allow(session, read)?)),
            Stdio::Unspecified => {
                Err(refusal!(NotGranted, "the agent does not know this stream, and refuses it"))
            }
        }
    }

    /// The only way from a call to a process.
    fn task(&self, session: Option<&Session>, id: &ProcessId) -> Result<(Arc<Container>, Arc<Task>)> {
        let container = self.container(&id.container)?;
        let task = container.task(&id.process)?;
        if task.is_owners {
            let _allowed = self.allow(session, Action::TouchOwners)?;
        }
        Ok((container, task))
    }

    fn container(&self, wanted: &str) -> Result<Arc<Container>> {
        self.0.sandbox.container(wanted, self.0.bind.get().map(|binding| &binding.bound.policy))
    }

    fn allow(&self, session: Option<&Session>, action: Action<'_>) -> Result<Allowed> {
        session
            .and_then(|session| session.peer.as_ref())
            .map(|peer| action.require_within(peer))
            .transpose()?;
        decide(self.0.bind.get().map(|binding| &binding.bound), &self.caller(session)?, action)
    }

    fn caller(&self, session: Option<&Session>) -> Result<Caller> {
        let Some(session) = session else { return Ok(Caller::Host) };
        let owner = session.require(Role::Owner)?;
        require!(
            self.0.bind.get().is_none_or(|binding| !binding.retired_keys.contains(&owner.key.id())),
            RetiredKey,
            "this key of the owner's has been replaced; use the identity that `tcx identity rotate` wrote"
        );
        Ok(Caller::Owner(owner.subject.name.clone()))
    }
}

/// What the grant allows for a container's first process, it does not allow for the others.
fn for_process<'a>(id: &ProcessId, on_first: Action<'a>) -> Action<'a> {
    if id.process.is_empty() { on_first } else { Action::DriveExec { is_kill: false } }
}

//! A sandbox: one VM, one network namespace, and the containers in them.
//!
//! ```text
//!  create ─► Created ─ start ─► Running ─ exit and end of output ─► Stopped ─► delete
//!               └──────────────────┴─ the VM ends, or is given up ────▲
//! ```
//!
//! A pod's first task stands for its VM and runs nothing; its containers follow as further tasks.
//!
//! Each arrow is taken while holding the sandbox's one turn, and publishes its event before giving
//! the turn up, so events are in order. Questions and signals change nothing, and take no turn.

mod create;
mod exec;
mod pod;
mod resources;
mod size;
mod supervise;

use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use containerd_shim_protos::{
    api::CreateTaskRequest,
    events::task::{TaskCreate, TaskDelete, TaskIO, TaskPaused, TaskResumed, TaskStart},
    protobuf::MessageField,
};
use tcx_client::Identity;
use tcx_proto::agent::{Kill, Pause, Resize, request::Call};
use tokio::sync::Notify;

use self::create::Made;
pub use self::create::Workload;
use crate::{
    config::Config,
    container::{Abandoned, Container},
    disk::Disk,
    error::{not_found, out_of_order, unimplemented},
    events::Events,
    holder::Holder,
    image,
    network::Network,
    persistent::Persistent,
    process::{Exit, State},
    spec::{Kind, Plan},
    vm::{self, Vm},
};

/// How long a guest has to accept a signal. After that, SIGKILL ends its VM.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(8);

const NETWORK_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Sandbox {
    vm_id: String,
    events: Events,
    turn: tokio::sync::Mutex<()>,
    members: Mutex<HashMap<String, Member>>,
    closed: Notify,
}

#[derive(Clone)]
struct Member {
    container: Arc<Container>,
    shared: Arc<Shared>,
}

/// What the first task brings into being, and takes away.
pub struct Shared {
    vm: Arc<Vm>,
    holder: Holder,
    network: Network,
    disk: Disk,
    persistent: Persistent,
    /// As whom the shim calls, if not as the host.
    owner: Option<Identity>,
}

impl Sandbox {
    pub fn new(vm_id: String, events: Events) -> Arc<Self> {
        Arc::new(Self {
            vm_id,
            events,
            turn: Default::default(),
            members: Mutex::default(),
            closed: Notify::new(),
        })
    }

    pub fn container(&self, id: &str) -> Result<Arc<Container>> {
        Ok(self.member(id)?.container)
    }

    pub async fn create(self: Arc<Self>, request: CreateTaskRequest) -> Result<u32> {
        let _turn = self.turn.lock().await;
        ensure!(self.member(&request.id).is_err(), "container {} exists already", request.id);
        let Made { container, shared, streams, shares, copies } = self
            .make(&request)
            .await
            .inspect_err(|_| warn_if_failed(image::unmount(request.bundle.as_ref())))?;
        let pid = container.pid;
        let member = Member { container: Arc::new(container), shared };
        self.members().insert(request.id.clone(), member.clone());
        tokio::spawn(supervise::supervise(self.clone(), member, streams, shares, copies));

        let CreateTaskRequest { id, bundle, rootfs, stdin, stdout, stderr, terminal, .. } = request;
        let io = MessageField::some(TaskIO { stdin, stdout, stderr, terminal, ..Default::default() });
        self.events.publish(TaskCreate { container_id: id, bundle, rootfs, io, pid, ..Default::default() });
        Ok(pid)
    }

    async fn make(&self, task: &CreateTaskRequest) -> Result<Made> {
        if !task.checkpoint.is_empty() {
            return Err(unimplemented("restoring a checkpoint"));
        }
        let config = Config::load()?;
        let spec = fs::read(Path::new(&task.bundle).join("config.json"))
            .context("cannot read the bundle's config.json")?;
        let mut plan = Plan::parse(&spec, &task.id)?;
        (plan.request.stdin, plan.request.terminal) = (!task.stdin.is_empty(), task.terminal);
        let pod = plan.kind.member().map(|member| self.member(&member.sandbox)).transpose()?;
        plan.request.sysctls.extend(pod.iter().flat_map(|pod| pod.container.plan.request.sysctls.clone()));

        let claims = pod.as_ref().map(|pod| pod.shared.persistent.take_claims(&mut plan)).transpose()?;

        let plan = Arc::new(plan);
        let made = match (&plan.kind, pod) {
            (Kind::Member(member), Some(pod)) => {
                for (mount, claim) in claims.iter().flatten() {
                    pod.shared.persistent.open(&pod.shared.vm, mount, claim).await?;
                }
                return pod::member(&config, task, plan.clone(), member, pod.shared).await;
            }
            _ if !self.members().is_empty() => {
                return Err(unimplemented("a second container in one VM, but in a pod,"));
            }
            (Kind::Pod(pod), _) => pod::sandbox(&self.vm_id, &config, task, plan.clone(), pod).await,
            _ => create::alone(&self.vm_id, &config, task, plan.clone()).await,
        };
        if made.is_err() {
            warn_if_failed(
                async { vm::release(&vm::host_of(&config, task.bundle.as_ref())?, &self.vm_id).await }.await,
            );
        }
        made
    }

    pub async fn start(self: Arc<Self>, id: String) -> Result<u32> {
        let turn = self.turn.lock().await;
        let Member { container, shared } = self.member(&id)?;
        match container.first.state() {
            State::Created => {}
            State::Running => return Ok(container.pid),
            State::Stopped(_) => return Err(out_of_order(format!("container {id} has stopped"))),
        }
        let started = tokio::select! {
            started = start(&container, &shared) => started,
            _ = container.when_abandoned() => Err(out_of_order(format!("container {id} was killed as it started"))),
        };
        if let Err(error) = started {
            container.abandon(Abandoned::NeverRan);
            drop(turn);
            container.first.exited().await;
            return Err(error);
        }
        if container.plan.kind.member().is_none() {
            shared.vm.report_start();
        }
        container.first.state.send_replace(State::Running);
        self.events.publish(TaskStart { container_id: id, pid: container.pid, ..Default::default() });
        Ok(container.pid)
    }

    pub async fn delete(self: Arc<Self>, id: String) -> Result<(u32, Exit)> {
        let Member { container, shared } = self.member(&id)?;
        match container.first.state() {
            State::Running => return Err(out_of_order(format!("container {id} is running; stop it first"))),
            State::Created => container.abandon(Abandoned::NeverRan),
            State::Stopped(_) => {}
        }
        let exit = container.first.exited().await;

        let _turn = self.turn.lock().await;
        self.member(&id)?;
        if container.plan.kind.member().is_none() {
            shared.vm.release().await;
            if container.plan.network_namespace.is_some() {
                shared.network.leave().await;
            }
            shared.holder.stop().await;
        }
        image::unmount(&container.bundle)?;
        self.members().remove(&id);

        let exited_at = MessageField::some(exit.at.into());
        self.events.publish(TaskDelete {
            container_id: id,
            pid: container.pid,
            exit_status: exit.status,
            exited_at,
            ..Default::default()
        });
        Ok((container.pid, exit))
    }

    pub async fn kill(&self, id: &str, signal: u32, all: bool) -> Result<()> {
        let Member { container, shared } = self.member(id)?;
        let finished = || not_found("process already finished");
        match container.first.state() {
            State::Stopped(_) => return Err(finished()),
            State::Running if !matches!(container.plan.kind, Kind::Pod(_)) => {}
            _ if signal == 0 => return Ok(()),
            _ => {
                container.abandon(Abandoned::Killed(signal));
                return Ok(());
            }
        }
        let sent = tokio::time::timeout(
            SIGNAL_TIMEOUT,
            shared.vm.call(Call::Kill(Kill { id: Some(container.first.id.clone()), signal, all })),
        )
        .await;
        match sent {
            Ok(Ok(_)) => Ok(()),
            _ if container.first.state() != State::Running => Err(finished()),
            // Whatever has become of the guest, the host can end it.
            _ if signal == libc::SIGKILL as u32 => {
                container.abandon(Abandoned::Killed(signal));
                Ok(())
            }
            Ok(Err(refusal)) => Err(refusal),
            Err(_) => Err(anyhow::anyhow!("the VM's agent does not answer; SIGKILL ends the VM regardless")),
        }
    }

    pub async fn resize(&self, id: &str, name: &str, rows: u32, columns: u32) -> Result<()> {
        let Member { container, shared } = self.member(id)?;
        let process = container.process(name)?;
        // The agent has the first process from its creation, and another from its start.
        let is_there =
            process.state() == State::Running || (process.state() == State::Created && name.is_empty());
        if process.stdio.terminal && is_there {
            shared.vm.call(Call::Resize(Resize { id: Some(process.id.clone()), rows, columns })).await?;
        }
        Ok(())
    }

    pub async fn pause(self: Arc<Self>, id: String, paused: bool) -> Result<()> {
        let _turn = self.turn.lock().await;
        let Member { container, shared } = self.member(&id)?;
        if container.first.state() != State::Running {
            return Err(out_of_order(format!("container {id} is not running")));
        }
        shared.vm.call(Call::Pause(Pause { container: id.clone(), paused })).await?;
        container.is_paused.store(paused, Relaxed);
        match paused {
            true => self.events.publish(TaskPaused { container_id: id, ..Default::default() }),
            false => self.events.publish(TaskResumed { container_id: id, ..Default::default() }),
        }
        Ok(())
    }

    /// Lets the shim end, unless it still has a container. A VM that is booting ends with the shim.
    pub fn shut_down(&self) {
        if self.members().is_empty() {
            self.closed.notify_one();
        }
    }

    pub async fn closed(&self) {
        self.closed.notified().await;
    }

    fn member(&self, id: &str) -> Result<Member> {
        self.members().get(id).cloned().ok_or_else(|| not_found(format!("there is no container {id}")))
    }

    fn members(&self) -> MutexGuard<'_, HashMap<String, Member>> {
        self.members.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn start(container: &Container, Shared { vm, holder, network, disk, .. }: &Shared) -> Result<()> {
    ensure!(holder.namespace().exists(), "the holder of the container's network namespace was killed");
    // The kubelet's /etc/hosts comes with a pod's first container, and a grant takes only the first.
    if matches!(container.plan.kind, Kind::Pod(_)) {
        return Ok(());
    }
    vm.laps.note("engine");
    tokio::time::timeout(NETWORK_TIMEOUT, network.update(vm))
        .await
        .context("the VM's agent does not answer")??;
    vm.laps.note("network");
    disk.bound(vm).await?;
    vm.call(Call::Start(container.first.id.clone())).await?;
    vm.laps.note("start");
    disk.started()?;
    if let Some((rows, columns)) = container.plan.console_size.filter(|_| container.first.stdio.terminal) {
        // The process runs, and may even have ended.
        warn_if_failed(
            vm.call(Call::Resize(Resize { id: Some(container.first.id.clone()), rows, columns }))
                .await
                .map(drop),
        );
    }
    Ok(())
}

fn warn_if_failed(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!("{error:#}");
    }
}

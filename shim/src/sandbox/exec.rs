//! Further processes in a running container. The agent hears of one only when it starts.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::SystemTime,
};

use anyhow::{Result, ensure};
use containerd_shim_protos::{
    api::ExecProcessRequest,
    events::task::{TaskExecAdded, TaskExecStarted, TaskExit},
    protobuf::MessageField,
};
use tcx_proto::agent::{self, Kill, request::Call};
use tokio::sync::watch;

use super::{Member, NETWORK_TIMEOUT, Sandbox, supervise, warn_if_failed};
use crate::{
    container::Exec,
    error::{not_found, out_of_order},
    process::{Exit, KILLED, LOST, Process, State},
    spec::ExecPlan,
    stdio::{self, Paths, Streams},
};

impl Sandbox {
    pub fn add_exec(&self, request: ExecProcessRequest) -> Result<()> {
        let Member { container, shared } = self.member(&request.id)?;
        let ExecProcessRequest { id, exec_id, stdin, stdout, stderr, terminal, spec, .. } = request;
        let mut plan = ExecPlan::parse(&spec.value, &container.plan, shared.owner.is_some())?;
        (plan.request.stdin, plan.request.terminal) = (!stdin.is_empty(), terminal);

        let mut execs = container.execs();
        ensure!(!exec_id.is_empty() && !execs.contains_key(&exec_id), "the process id {exec_id:?} is in use");
        let paths = Paths { stdin, stdout, stderr, terminal };
        let (streams, holds) = stdio::open(&paths)?;
        execs.insert(
            exec_id.clone(),
            Exec {
                process: Arc::new(Process::new(&id, &exec_id, paths, holds)),
                pending: Some((plan, streams)),
            },
        );
        self.events.publish(TaskExecAdded { container_id: id, exec_id, ..Default::default() });
        Ok(())
    }

    pub async fn start_exec(self: Arc<Self>, id: String, name: String) -> Result<u32> {
        let member = self.member(&id)?;
        let Member { container, shared } = &member;
        let process = container.process(&name)?;
        let mut is_over = container.is_over.subscribe();
        if container.first.state() != State::Running || container.is_paused.load(Relaxed) {
            return Err(out_of_order(format!("container {id} is not running")));
        }
        let pending = container.execs().get_mut(&name).and_then(|exec| exec.pending.take());
        let (plan, streams) =
            pending.ok_or_else(|| out_of_order(format!("process {name} has been started")))?;

        let exec = agent::Exec {
            id: Some(process.id.clone()),
            request: serde_json::to_vec(&plan.request)?,
            is_tool: false,
        };
        let started = tokio::select! {
        biased;
        _ = is_over.wait_for(|over| *over) => Err(out_of_order(format!("container {id} is not running"))),
        started = async {
                // It may follow a `docker network connect` at once.
                warn_if_failed(tokio::time::timeout(NETWORK_TIMEOUT, shared.network.update(&shared.vm)).await?);
                shared.vm.call(Call::Exec(exec)).await
            } => started,
        };
        if let Err(error) = started {
            stop(&process, LOST);
            return Err(error);
        }
        process.state.send_replace(State::Running);
        let pid = container.pid;
        self.events.publish(TaskExecStarted {
            container_id: id.clone(),
            exec_id: name.clone(),
            pid,
            ..Default::default()
        });
        tokio::spawn(self.clone().follow(member, process, streams, is_over));
        if let Some((rows, columns)) = plan.console_size {
            warn_if_failed(self.resize(&id, &name, rows, columns).await);
        }
        Ok(pid)
    }

    pub async fn kill_exec(&self, id: &str, name: &str, signal: u32) -> Result<()> {
        let Member { container, shared } = self.member(id)?;
        let process = container.process(name)?;
        match process.state() {
            State::Created => Err(out_of_order(format!("process {name} has not started"))),
            State::Running => shared
                .vm
                .call(Call::Kill(Kill { id: Some(process.id.clone()), signal, all: false }))
                .await
                .map(drop),
            State::Stopped(_) => Err(not_found("process already finished")),
        }
    }

    pub fn delete_exec(&self, id: &str, name: &str) -> Result<(u32, Exit)> {
        let container = self.container(id)?;
        let process = container.process(name)?;
        let mut execs = container.execs();
        let exit = match process.state() {
            State::Stopped(exit) => exit,
            State::Created if execs.get(name).is_some_and(|exec| exec.pending.is_some()) => {
                stop(&process, LOST)
            }
            State::Created | State::Running => {
                return Err(out_of_order(format!("process {name} is running; stop it first")));
            }
        };
        execs.remove(name);
        Ok((container.pid, exit))
    }

    async fn follow(
        self: Arc<Self>,
        Member { container, shared }: Member,
        process: Arc<Process>,
        streams: Streams,
        mut is_over: watch::Receiver<bool>,
    ) {
        let outcome = tokio::select! {
            outcome = supervise::run(&shared.vm, &process, &streams) => outcome.map(|exit| {
                self.note_oom_kills(&container, exit.oom_kills);
                exit.status
            }),
            _ = is_over.wait_for(|over| *over) => Ok(KILLED),
        };
        let status = outcome.unwrap_or_else(|error| {
            tracing::warn!("process {}: {error:#}", process.id.process);
            LOST
        });
        drop(streams);
        let exit = stop(&process, status);
        self.events.publish(TaskExit {
            container_id: process.id.container.clone(),
            id: process.id.process.clone(),
            pid: container.pid,
            exit_status: status,
            exited_at: MessageField::some(exit.at.into()),
            ..Default::default()
        });
        drop(is_over);
        // This fails only if the VM has gone, and the process with it.
        let _ = shared.vm.call(Call::Delete(process.id.clone())).await;
    }
}

fn stop(process: &Process, status: u32) -> Exit {
    let exit = Exit { status, at: SystemTime::now() };
    process.state.send_replace(State::Stopped(exit));
    exit
}

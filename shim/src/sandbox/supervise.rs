//! Following a container to its end.

use std::{
    convert::Infallible,
    fs,
    future::pending,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, bail, ensure};
use containerd_shim_protos::{events::task::TaskExit, protobuf::MessageField};
use tcx_proto::agent::{self, request::Call};
use tokio::task::JoinSet;

use super::{Member, Sandbox, warn_if_failed};
use crate::{
    container::Abandoned,
    copies::Copies,
    process::{Exit, KILLED, LOST, Process, State},
    spec::Kind,
    stdio::Streams,
    vm::Vm,
};

const CLOSE_GRACE: Duration = Duration::from_secs(10);
/// A pod's sandbox is always ended by a signal, and its guest is well.
const VOLUME_GRACE: Duration = Duration::from_secs(90);
const REMOVAL_GRACE: Duration = Duration::from_secs(60);
/// As much as the kubelet reads.
const MAX_MESSAGE: usize = 4096;

/// How a container ended, and what its user should be told.
struct Ending {
    status: u32,
    message: Option<String>,
}

/// The only place where a container becomes `Stopped`. By then its output is whole and closed, its
/// disk is closed if it can be, and if the agent did not see it end, its VM is gone.
pub async fn supervise(
    sandbox: Arc<Sandbox>,
    member: Member,
    streams: Streams,
    _shares: JoinSet<()>,
    copies: Copies,
) {
    let Member { container, shared } = &member;
    let (is_pod, in_pod) = (matches!(container.plan.kind, Kind::Pod(_)), container.plan.kind.member());
    let outcome = tokio::select! {
        biased;
        reason = shared.vm.ended() => Err(lost(reason.into())),
        why = container.when_abandoned() => {
            Err(Ending { status: if let Abandoned::Killed(signal) = why { 128 + (signal & 0x7f) } else { LOST }, message: None })
        }
        // Docker's last resort is to kill the pid that it was given.
        () = shared.holder.ended() => Err(Ending { status: KILLED, message: None }),
        never = tend(&member), if in_pod.is_none() => match never {},
        never = sandbox.watch_memory(&member), if !is_pod => match never {},
        never = copies.follow(&shared.vm) => match never {},
        exit = run(&shared.vm, &container.first, &streams), if !is_pod => exit.map_err(lost).map(|exit| {
            sandbox.note_oom_kills(container, exit.oom_kills);
            if let Some(path) = in_pod.and_then(|member| member.message.as_ref()).filter(|_| !exit.message.is_empty()) {
                warn_if_failed(fs::write(path, &exit.message[..exit.message.len().min(MAX_MESSAGE)]).map_err(Into::into));
            }
            Ending { status: exit.status, message: None }
        }),
    };
    let released = if in_pod.is_none() { close_volumes(&member, outcome.is_ok()).await } else { Ok(()) };
    let closed = close_disk(&member, outcome.is_ok()).await;
    if outcome.is_err() && (in_pod.is_none() || remove(&member).await.is_err()) {
        shared.vm.release().await;
    }
    let (Ok(Ending { status, message }) | Err(Ending { status, message })) = outcome;
    let message = message
        .or(released.err().map(|error| format!("{error:#}")))
        .or(closed.err().map(|error| format!("the files that the container wrote are lost: {error:#}")));
    match message {
        Some(message) => streams.close_with(&message).await,
        None => drop(streams),
    }

    container.end_execs().await;

    let turn = sandbox.turn.lock().await;
    let exit = Exit { status, at: SystemTime::now() };
    let before = container.first.state.send_replace(State::Stopped(exit));
    if before == State::Running || *container.abandoned.borrow() != Some(Abandoned::NeverRan) {
        sandbox.events.publish(TaskExit {
            container_id: container.first.id.container.clone(),
            id: container.first.id.container.clone(),
            pid: container.pid,
            exit_status: status,
            exited_at: MessageField::some(exit.at.into()),
            ..Default::default()
        });
    }
    drop(turn);
    if in_pod.is_some() {
        // This fails only if the VM has gone, or hangs.
        let _ = remove(&member).await;
    }
}

/// What the sandbox as a whole needs.
async fn tend(Member { container, shared }: &Member) -> Infallible {
    tokio::select! {
        never = shared.network.follow(&shared.vm) => never,
        never = shared.disk.keep_bounded(&shared.vm) => never,
        never = shared.network.forward(&shared.vm), if matches!(container.plan.kind, Kind::Pod(_)) => never,
    }
}

/// Ends a pod's container, and frees what it had in the guest.
async fn remove(Member { container, shared }: &Member) -> Result<()> {
    let removed = shared.vm.call(Call::Delete(container.first.id.clone()));
    tokio::time::timeout(REMOVAL_GRACE, removed).await?.map(drop)
}

async fn close_volumes(Member { container, shared }: &Member, is_in_order: bool) -> Result<()> {
    let (is_pod, close) = (matches!(container.plan.kind, Kind::Pod(_)), shared.persistent.close(&shared.vm));
    let given_up = async {
        if is_in_order {
            tokio::select! { _ = container.when_abandoned() => {}, () = shared.holder.ended() => {} }
        }
        let grace = if is_pod { VOLUME_GRACE } else { CLOSE_GRACE };
        tokio::time::sleep(grace + shared.persistent.time_to_close()).await;
    };
    let closed = tokio::select! {
        closed = close => closed,
        () = given_up => Err(anyhow::anyhow!("its volumes were not closed cleanly: the VM's agent does not answer")),
    };
    closed.inspect_err(|error| tracing::warn!("{error:#}"))
}

/// A guest that saw its container end may take its time. One that has ignored a SIGKILL gets none.
async fn close_disk(Member { container, shared }: &Member, is_in_order: bool) -> Result<()> {
    let given_up = async {
        if container.first.state() == State::Running
            && container.when_abandoned().await != Abandoned::NeverRan
        {
            return;
        }
        pending().await
    };
    tokio::select! {
        biased;
        closed = shared.disk.close(&shared.vm) => closed,
        () = given_up => bail!("the VM's agent does not answer"),
        () = tokio::time::sleep(CLOSE_GRACE), if !is_in_order => bail!("the VM's agent does not answer"),
    }
}

/// The process's exit, once all of its output has been passed on.
pub async fn run(vm: &Vm, process: &Process, streams: &Streams) -> Result<agent::Exit> {
    let exit = async {
        process.started().await;
        vm.wait(&process.id).await
    };
    // A process whose output has nowhere to go would block for ever.
    let (exit, ()) = tokio::try_join!(exit, streams.carry(vm, &process.id))?;
    ensure!(
        streams.are_whole(&exit),
        "the process ended with status {}, and some of its output never arrived",
        exit.status
    );
    Ok(exit)
}

fn lost(error: anyhow::Error) -> Ending {
    Ending { status: LOST, message: Some(format!("{error:#}")) }
}

//! Following a container to its end.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Result, bail, ensure};
use containerd_shim_protos::{events::task::TaskExit, protobuf::MessageField};
use tcx_proto::agent;

use super::{Member, Sandbox};
use crate::{
    container::Abandoned,
    process::{Exit, KILLED, LOST, Process, State},
    stdio::Streams,
    vm::Vm,
};

const CLOSE_GRACE: Duration = Duration::from_secs(10);

/// How a container ended, and what its user should be told.
struct Ending {
    status: u32,
    message: Option<String>,
}

/// The only place where a container becomes `Stopped`. By then its output is whole and closed, its
/// disk is closed if it can be, and if the agent did not see it end, its VM is gone.
pub async fn supervise(sandbox: Arc<Sandbox>, member: Member, streams: Streams) {
    let Member { container, shared } = &member;
    let outcome = tokio::select! {
        biased;
        reason = shared.vm.ended() => Err(lost(reason.into())),
        why = container.when_abandoned() => {
            Err(Ending { status: if let Abandoned::Killed(signal) = why { 128 + (signal & 0x7f) } else { LOST }, message: None })
        }
        // Docker's last resort is to kill the pid that it was given.
        () = shared.holder.ended() => Err(Ending { status: KILLED, message: None }),
        never = sandbox.watch_memory(&member) => match never {},
        never = shared.network.follow(&shared.vm) => match never {},
        never = shared.disk.keep_bounded(&shared.vm) => match never {},
        exit = run(&shared.vm, &container.first, &streams) => exit.map_err(lost).map(|exit| {
            sandbox.note_oom_kills(container, exit.oom_kills);
            Ending { status: exit.status, message: None }
        }),
    };
    let closed = close_disk(&member, outcome.is_ok()).await;
    if outcome.is_err() {
        shared.vm.release().await;
    }
    let (Ok(Ending { status, message }) | Err(Ending { status, message })) = outcome;
    let message = message
        .or(closed.err().map(|error| format!("the files that the container wrote are lost: {error:#}")));
    match message {
        Some(message) => streams.close_with(&message).await,
        None => drop(streams),
    }

    container.end_execs().await;

    let _turn = sandbox.turn.lock().await;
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
}

/// A guest that saw its container end may take its time. One that has ignored a SIGKILL gets none.
async fn close_disk(Member { container, shared }: &Member, is_in_order: bool) -> Result<()> {
    let given_up = async {
        if container.first.state() == State::Running
            && container.when_abandoned().await != Abandoned::NeverRan
        {
            return;
        }
        std::future::pending().await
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

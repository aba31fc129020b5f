//! Following a container to its end.

use std::{sync::Arc, time::SystemTime};

use anyhow::{Result, ensure};
use containerd_shim_protos::{events::task::TaskExit, protobuf::MessageField};

use super::{Member, Sandbox};
use crate::{
    container::Abandoned,
    process::{Exit, KILLED, LOST, Process, State},
    stdio::Streams,
    vm::Vm,
};

/// How a container ended, and what its user should be told.
struct Ending {
    status: u32,
    message: Option<String>,
}

/// The only place where a container becomes `Stopped`. By then its output is whole and closed, and
/// if the agent did not see it end, its VM is gone.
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
        ending = run(&shared.vm, &container.first, &streams) => ending.map(|status| Ending { status, message: None }).map_err(lost),
    };
    if outcome.is_err() {
        sandbox.release_vm().await;
    }
    let (Ok(Ending { status, message }) | Err(Ending { status, message })) = outcome;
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

/// The process's status, once all of its output has been passed on.
pub async fn run(vm: &Vm, process: &Process, streams: &Streams) -> Result<u32> {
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
    Ok(exit.status)
}

fn lost(error: anyhow::Error) -> Ending {
    Ending { status: LOST, message: Some(format!("{error:#}")) }
}

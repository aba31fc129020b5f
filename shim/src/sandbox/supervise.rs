//! Following a container to its end.

use std::{sync::Arc, time::SystemTime};

use anyhow::{Result, anyhow};
use containerd_shim_protos::{events::task::TaskExit, protobuf::MessageField};

use super::{Member, Sandbox};
use crate::{
    container::{Abandoned, Exit, KILLED, LOST, State},
    stdio::Streams,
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
        ending = run(&member, &streams) => ending.map_err(lost),
    };
    if outcome.is_err() {
        sandbox.release_vm().await;
    }
    let (Ok(Ending { status, message }) | Err(Ending { status, message })) = outcome;
    match message {
        Some(message) => streams.close_with(&message).await,
        None => drop(streams),
    }

    let _turn = sandbox.turn.lock().await;
    let exit = Exit { status, at: SystemTime::now() };
    let before = container.state.send_replace(State::Stopped(exit));
    if before == State::Running || *container.abandoned.borrow() != Some(Abandoned::NeverRan) {
        sandbox.events.publish(TaskExit {
            container_id: container.id.clone(),
            id: container.id.clone(),
            pid: container.pid,
            exit_status: status,
            exited_at: MessageField::some(exit.at.into()),
            ..Default::default()
        });
    }
}

async fn run(Member { container, shared }: &Member, streams: &Streams) -> Result<Ending> {
    let process = container.process();
    let exit = async {
        container.started().await;
        shared.vm.wait(&process).await
    };
    // A process whose output has nowhere to go would block for ever.
    let (exit, ()) = tokio::try_join!(exit, streams.carry(&shared.vm, &process))?;
    if streams.are_whole(&exit) {
        Ok(Ending { status: exit.status, message: None })
    } else {
        Err(anyhow!("the container ended with status {}, and some of its output never arrived", exit.status))
    }
}

fn lost(error: anyhow::Error) -> Ending {
    Ending { status: LOST, message: Some(format!("{error:#}")) }
}

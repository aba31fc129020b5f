//! One container of a sandbox, as containerd sees it.

use std::{path::PathBuf, time::SystemTime};

use tcx_proto::agent::ProcessId;
use tokio::sync::watch;

use crate::{
    spec::Plan,
    stdio::{Holds, Paths},
};

/// The status of a process that SIGKILL ended.
pub const KILLED: u32 = 128 + libc::SIGKILL as u32;
/// The status of a container whose own status will never be known.
pub const LOST: u32 = 255;

pub struct Container {
    pub id: String,
    pub bundle: PathBuf,
    pub plan: Plan,
    pub pid: u32,
    pub stdio: Paths,
    pub holds: Holds,
    pub state: watch::Sender<State>,
    /// Set to end the container without its agent's help.
    pub abandoned: watch::Sender<Option<Abandoned>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Created,
    Running,
    Stopped(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exit {
    pub status: u32,
    pub at: SystemTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abandoned {
    /// By this signal, before it started or when its guest did not answer.
    Killed(u32),
    /// Its start failed, or it was deleted instead. The caller knows, so there is no exit event.
    NeverRan,
}

impl Container {
    /// Its first process, to the agent.
    pub fn process(&self) -> ProcessId {
        ProcessId { container: self.id.clone(), process: String::new() }
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub fn abandon(&self, why: Abandoned) {
        self.abandoned.send_modify(|first| *first = first.or(Some(why)));
    }

    pub async fn started(&self) {
        when(&self.state, |state| (*state == State::Running).then_some(())).await;
    }

    pub async fn exited(&self) -> Exit {
        when(&self.state, |state| if let State::Stopped(exit) = state { Some(*exit) } else { None }).await
    }

    pub async fn when_abandoned(&self) -> Abandoned {
        when(&self.abandoned, |why| *why).await
    }
}

async fn when<S, T>(state: &watch::Sender<S>, test: impl Fn(&S) -> Option<T>) -> T {
    let mut changes = state.subscribe();
    loop {
        if let Some(found) = test(&changes.borrow_and_update()) {
            return found;
        }
        // `state` is the sender, so the channel is open.
        let _ = changes.changed().await;
    }
}

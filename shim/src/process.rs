//! One process of a container, its first or one from `exec`, as containerd sees it.

use std::time::SystemTime;

use tcx_proto::agent::ProcessId;
use tokio::sync::watch;

use crate::stdio::{Holds, Paths};

/// The status of a process that SIGKILL ended.
pub const KILLED: u32 = 128 + libc::SIGKILL as u32;
/// The status of a process whose own status will never be known.
pub const LOST: u32 = 255;

pub struct Process {
    /// Its name to the agent.
    pub id: ProcessId,
    pub stdio: Paths,
    pub holds: Holds,
    pub state: watch::Sender<State>,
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

impl Process {
    /// `name` is empty for the container's first.
    pub fn new(container: &str, name: &str, stdio: Paths, holds: Holds) -> Self {
        Self {
            id: ProcessId { container: container.into(), process: name.into() },
            stdio,
            holds,
            state: watch::Sender::new(State::Created),
        }
    }

    pub fn state(&self) -> State {
        *self.state.borrow()
    }

    pub async fn started(&self) {
        when(&self.state, |state| (*state == State::Running).then_some(())).await;
    }

    pub async fn exited(&self) -> Exit {
        when(&self.state, |state| if let State::Stopped(exit) = state { Some(*exit) } else { None }).await
    }
}

pub async fn when<S, T>(state: &watch::Sender<S>, test: impl Fn(&S) -> Option<T>) -> T {
    let mut changes = state.subscribe();
    loop {
        if let Some(found) = test(&changes.borrow_and_update()) {
            return found;
        }
        // `state` is the sender, so the channel is open.
        let _ = changes.changed().await;
    }
}

//! One container, and its processes.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use tcx_pki::{Digest, Result, refusal, require};
use tcx_policy::{Allowed, Caller, ContainerRequest, Plan, pod::Progress};
use tcx_proto::agent::{Fill, Limits, Usage};
use tcx_transport::stream::Endpoint;
use tokio::sync::OnceCell;

use crate::{
    fill,
    history::History,
    task::{Streams, Task},
};

const MAX_EXECS: usize = 1024;

pub(crate) struct Container {
    /// The host's choice.
    pub id: String,
    pub granted_as: String,
    pub image: Digest,
    pub plan: Plan,
    /// What it was created with, which the policy allowed.
    pub request: ContainerRequest,
    pub started: OnceCell<Result<()>>,
    pub is_signalled: AtomicBool,
    pub history: History,
    pub first: Arc<Task>,
    pub execs: Mutex<BTreeMap<String, Arc<Task>>>,
}

impl Container {
    /// With an empty name, the first.
    pub fn task(&self, name: &str) -> Result<Arc<Task>> {
        let found = if name.is_empty() { Some(self.first.clone()) } else { self.execs().get(name).cloned() };
        found.ok_or_else(|| refusal!(NotFound, "the container has no such process"))
    }

    pub fn progress(&self) -> Progress {
        let (process, has_started) = (&self.first.process, matches!(self.started.get(), Some(Ok(()))));
        // A program may end with status 0 when it is told to stop, or when it has lost a child.
        let is_undisturbed = || !self.is_signalled.load(Relaxed) && !process.was_starved();
        Progress {
            is_live: process.status().is_none(),
            has_started,
            has_succeeded: has_started && process.status() == Some(0) && is_undisturbed(),
        }
    }

    /// Signals its first process.
    pub fn kill(&self, allowed: Allowed, signal: u32, all: bool) -> Result<()> {
        self.is_signalled.fetch_or(signal != 0 && self.first.process.status().is_none(), Relaxed);
        self.first.kill(allowed, signal, all)
    }

    pub fn fill(&self, _: Allowed, files: Fill) -> Result<()> {
        self.first.process.fill(&fill::planned(files, &self.plan)?)
    }

    pub async fn message(&self, _: Allowed) -> Vec<u8> {
        self.first.process.message().await
    }

    pub fn replay(&self, _: Allowed, follow: bool) -> Endpoint {
        Endpoint::source(self.history.replay(follow))
    }

    /// Starts a further process. The host learns only its exit status.
    pub async fn exec(
        &self,
        _: Allowed,
        caller: &Caller,
        name: String,
        (request, is_tool): (&ContainerRequest, bool),
        made_by: Digest,
    ) -> Result<()> {
        require!(matches!(self.started.get(), Some(Ok(()))), OutOfOrder, "the container has not started");
        if let Ok(earlier) = self.task(&name) {
            require!(earlier.made_by == made_by, OutOfOrder, "another process has this id");
            return Ok(());
        }
        require!(
            self.execs().len() < MAX_EXECS,
            Unsupported,
            "a container may have {MAX_EXECS} processes from exec; delete some"
        );
        let plan = match is_tool {
            true => self.plan.for_tool(request.args.clone(), request.stdin),
            false => self.plan.for_exec(caller, request),
        };
        let (process, pipes) = self.first.process.exec(&plan, is_tool).await?;
        let process = Arc::from(process);
        let streams = if *caller == Caller::Host {
            Streams::withheld(pipes)
        } else {
            Streams::until_exit(pipes, &process)
        };
        self.execs()
            .insert(name, Arc::new(Task { made_by, is_owners: *caller != Caller::Host, process, streams }));
        Ok(())
    }

    pub async fn delete_exec(&self, _: Allowed, name: &str) -> Result<()> {
        let Some(task) = self.execs().remove(name) else { return Ok(()) };
        task.process.delete().await
    }

    pub async fn pause(&self, _: Allowed, paused: bool) -> Result<()> {
        self.first.process.freeze(paused).await
    }

    pub fn limit(&self, _: Allowed, limits: &Limits) -> Result<()> {
        self.first.process.limit(limits)
    }

    pub fn usage(&self, _: Allowed) -> Result<Usage> {
        self.first.process.usage()
    }

    pub async fn wait_for_oom(&self, _: Allowed, seen: u64) -> Result<Usage> {
        Ok(Usage { oom_kills: self.first.process.oom_kills_above(seen).await?, ..Usage::default() })
    }

    fn execs(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Task>>> {
        self.execs.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

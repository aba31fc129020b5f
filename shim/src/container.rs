//! One container of a sandbox, as containerd sees it.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use anyhow::Result;
use tcx_proto::agent::Limits;
use tokio::sync::watch;

use crate::{
    error::not_found,
    process::{Process, when},
    spec::{ExecPlan, Plan},
    stdio::Streams,
};

/// How long a reader has for the last output of a process that ended with its container.
const EXEC_GRACE: Duration = Duration::from_secs(5);

pub struct Container {
    pub bundle: PathBuf,
    pub plan: Arc<Plan>,
    /// Of the holder of its namespaces. It stands for each of the container's processes.
    pub pid: u32,
    pub first: Arc<Process>,
    pub is_paused: AtomicBool,
    pub limits: tokio::sync::Mutex<Limits>,
    /// As many as have been reported.
    pub oom_kills: AtomicU64,
    /// Set to end the container without its agent's help.
    pub abandoned: watch::Sender<Option<Abandoned>>,
    /// Each process from `exec` holds a receiver until its exit is published. True tells it to stop waiting.
    pub is_over: watch::Sender<bool>,
    execs: Mutex<HashMap<String, Exec>>,
}

pub struct Exec {
    pub process: Arc<Process>,
    /// Until it starts.
    pub pending: Option<(ExecPlan, Streams)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abandoned {
    /// By this signal, before it started or when its guest did not answer.
    Killed(u32),
    /// Its start failed, or it was deleted instead. The caller knows, so there is no exit event.
    NeverRan,
}

impl Container {
    pub fn new(bundle: PathBuf, plan: Arc<Plan>, pid: u32, first: Process) -> Self {
        Self {
            bundle,
            limits: plan.limits.clone().into(),
            oom_kills: 0.into(),
            plan,
            pid,
            first: Arc::new(first),
            is_paused: false.into(),
            abandoned: watch::Sender::new(None),
            is_over: watch::Sender::new(false),
            execs: Mutex::default(),
        }
    }

    /// With an empty name, the first.
    pub fn process(&self, name: &str) -> Result<Arc<Process>> {
        let found = if name.is_empty() {
            Some(self.first.clone())
        } else {
            self.execs().get(name).map(|exec| exec.process.clone())
        };
        found.ok_or_else(|| not_found(format!("there is no process {name}")))
    }

    pub fn execs(&self) -> MutexGuard<'_, HashMap<String, Exec>> {
        self.execs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Docker forgets a container's processes when it exits, and a `docker exec` whose own exit came
    /// later would never return.
    pub async fn end_execs(&self) {
        let _ = tokio::time::timeout(EXEC_GRACE, self.is_over.closed()).await;
        self.is_over.send_replace(true);
        self.is_over.closed().await;
    }

    pub fn abandon(&self, why: Abandoned) {
        self.abandoned.send_modify(|first| *first = first.or(Some(why)));
    }

    pub async fn when_abandoned(&self) -> Abandoned {
        when(&self.abandoned, |why| *why).await
    }
}

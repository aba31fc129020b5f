//! One container of a sandbox, as containerd sees it.

use std::{
    collections::HashMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::AtomicBool},
};

use anyhow::Result;
use tokio::sync::watch;

use crate::{
    error::not_found,
    process::{Process, when},
    spec::{ExecPlan, Plan},
    stdio::Streams,
};

pub struct Container {
    pub bundle: PathBuf,
    pub plan: Plan,
    /// Of the holder of its namespaces. It stands for each of the container's processes.
    pub pid: u32,
    pub first: Arc<Process>,
    pub is_paused: AtomicBool,
    /// Set to end the container without its agent's help.
    pub abandoned: watch::Sender<Option<Abandoned>>,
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
    pub fn new(bundle: PathBuf, plan: Plan, pid: u32, first: Process) -> Self {
        Self {
            bundle,
            plan,
            pid,
            first: Arc::new(first),
            is_paused: false.into(),
            abandoned: watch::Sender::new(None),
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

    pub fn abandon(&self, why: Abandoned) {
        self.abandoned.send_modify(|first| *first = first.or(Some(why)));
    }

    pub async fn when_abandoned(&self) -> Abandoned {
        when(&self.abandoned, |why| *why).await
    }
}

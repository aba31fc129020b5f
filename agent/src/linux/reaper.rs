//! PID 1 collects every child, its own and the orphans, so nothing else may wait for one.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

use rustix::process::{Pid, WaitOptions, wait};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

/// A process's exit code, or 128 and its signal, once it has one.
pub type Status = watch::Receiver<Option<u32>>;

/// The end of a process that nobody has asked about yet is kept until somebody does.
#[derive(Clone, Default)]
pub struct Reaper(Arc<Mutex<HashMap<i32, watch::Sender<Option<u32>>>>>);

impl Reaper {
    pub fn start() -> std::io::Result<Self> {
        let (reaper, mut children) = (Self::default(), signal(SignalKind::child())?);
        let collector = reaper.clone();
        tokio::spawn(async move {
            while children.recv().await.is_some() {
                collector.collect();
            }
        });
        Ok(reaper)
    }

    pub fn watch(&self, pid: Pid) -> Status {
        let mut processes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let pid_number = pid.as_raw_pid();
        // An end that was kept belongs to an earlier process if this number is in use again.
        let is_alive = rustix::process::test_kill_process(pid).is_ok();
        match processes.remove(&pid_number) {
            Some(ended) if !is_alive => ended.subscribe(),
            _ => processes.entry(pid_number).or_default().subscribe(),
        }
    }

    fn collect(&self) {
        let mut processes = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        while let Ok(Some((pid, ended))) = wait(WaitOptions::NOHANG) {
            let status = ended
                .exit_status()
                .or(ended.terminating_signal().map(|signal| 128 + signal))
                .map(i32::cast_unsigned);
            let process = processes.entry(pid.as_raw_pid()).or_default();
            process.send_replace(status);
            if process.receiver_count() > 0 {
                processes.remove(&pid.as_raw_pid());
            }
        }
    }
}

pub async fn ended(mut status: Status) -> u32 {
    status.wait_for(Option::is_some).await.ok().and_then(|status| *status).unwrap_or(255)
}

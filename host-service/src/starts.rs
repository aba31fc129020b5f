//! The latest starts, and where the time of each went.

use std::{
    collections::VecDeque,
    sync::{Mutex, PoisonError},
};

use tcx_pki::{Result, require};
use tcx_proto::host::{Start, start::Phase};

use crate::{
    monitor::Metrics,
    vm::{Size, Vm},
};

const KEPT: usize = 256;
const MAX_PHASES: usize = 16;
const MAX_NAME: usize = 16;

#[derive(Default)]
pub struct Starts(Mutex<VecDeque<Start>>);

impl Starts {
    /// `phases` are the caller's. A VM has one start, so no caller can push the others' out.
    pub fn add(&self, vm: &Vm, phases: Vec<Phase>, metrics: &Metrics) -> Result<()> {
        let is_plain =
            |name: &str| name.len() <= MAX_NAME && name.bytes().all(|byte| byte.is_ascii_lowercase());
        require!(
            phases.len() <= MAX_PHASES && phases.iter().all(|phase| is_plain(&phase.name)),
            Malformed,
            "a start has up to {MAX_PHASES} phases, each named by up to {MAX_NAME} small letters"
        );
        let (record, mut starts) = (vm.record(), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let at = record.created.0;
        if starts.iter().any(|start| (&start.id, start.at) == (&record.id, at)) {
            return Ok(());
        }
        let phases = merged(phases, if record.is_warm { Vec::new() } else { vm.laps.phases() });
        let Size { memory_mib, vcpus } = record.size;
        let start = Start { id: record.id, phases, is_warm: record.is_warm, at, memory_mib, vcpus };
        metrics.started(&start);
        let (vm, warm, ms) = (&start.id, start.is_warm, total(&start.phases) / 1000);
        tracing::info!(event = "started", vm, warm, ms, "VM {} started {}", start.id, summary(&start));
        if starts.len() == KEPT {
            starts.pop_front();
        }
        starts.push_back(start);
        Ok(())
    }

    pub fn list(&self) -> Vec<Start> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().cloned().collect()
    }
}

/// The boot's phases come out of the caller's "acquire", which keeps the rest, such as the wait for a turn.
fn merged(mut phases: Vec<Phase>, boot: Vec<Phase>) -> Vec<Phase> {
    if let Some(at) = phases.iter().position(|phase| phase.name == "acquire") {
        phases[at].microseconds = phases[at].microseconds.saturating_sub(total(&boot));
        phases.splice(at + 1..at + 1, boot);
    }
    phases
}

pub fn total(phases: &[Phase]) -> u64 {
    phases.iter().map(|phase| phase.microseconds).fold(0, u64::saturating_add)
}

pub fn summary(Start { phases, is_warm, .. }: &Start) -> String {
    let each: Vec<_> =
        phases.iter().map(|phase| format!("{} {}", phase.name, phase.microseconds / 1000)).collect();
    format!("{} in {} ms: {}", if *is_warm { "warm" } else { "cold" }, total(phases) / 1000, each.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_boot_is_counted_once() {
        let phases = |list: &[(&str, u64)]| {
            list.iter().map(|&(name, ms)| Phase { name: name.into(), microseconds: ms * 1000 }).collect()
        };
        let phases = merged(
            phases(&[("prepare", 1), ("acquire", 10), ("bind", 2)]),
            phases(&[("boot", 6), ("attest", 3)]),
        );
        assert_eq!(
            summary(&Start { phases, ..Start::default() }),
            "cold in 13 ms: prepare 1, acquire 1, boot 6, attest 3, bind 2"
        );
    }
}

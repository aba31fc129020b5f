//! Where a start's time goes.

use std::{
    sync::{Mutex, PoisonError},
    time::Instant,
};

use tcx_proto::host::start::Phase;

/// Phases that follow each other, from when this was made.
pub struct Laps(Mutex<(Instant, Vec<Phase>)>);

impl Default for Laps {
    fn default() -> Self {
        Self(Mutex::new((Instant::now(), Vec::new())))
    }
}

impl Laps {
    /// Ends the phase of this name, unless there has been one.
    pub fn note(&self, name: &str) {
        let (last, phases) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if phases.iter().all(|phase| phase.name != name) {
            let took = std::mem::replace(last, Instant::now()).elapsed();
            phases.push(Phase {
                name: name.into(),
                microseconds: took.as_micros().try_into().unwrap_or(u64::MAX),
            });
        }
    }

    pub fn phases(&self) -> Vec<Phase> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).1.clone()
    }
}

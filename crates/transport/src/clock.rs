//! Time on the Deploy Service's word.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use tcx_pki::{Domain, Result, Time, random, statements::SignedTime};
use tcx_proto::common::{Nonce, Signed};

/// The latest signed time plus the time since. An earlier signed time is never taken, and a later one
/// always is, so that a local clock that runs fast does not stay ahead.
#[derive(Debug)]
pub struct Clock(Mutex<(Duration, Instant)>);

impl Default for Clock {
    /// A clock at 1970, when no certificate is valid.
    fn default() -> Self {
        Self(Mutex::new((Duration::ZERO, Instant::now())))
    }
}

impl Clock {
    /// Puts a fresh question to the Deploy Service through `ask`, which need not be trusted.
    pub async fn sync<F: Future<Output = Result<Signed>>>(
        &self,
        domain: &Domain,
        ask: impl FnOnce(Nonce) -> F,
    ) -> Result<Time> {
        let nonce = random();
        let answer = ask(Nonce { nonce: nonce.into() }).await?;
        self.advance(Duration::from_millis(SignedTime::open(domain, &answer.envelope, &nonce)?.unix_millis));
        Ok(self.now())
    }

    pub fn now(&self) -> Time {
        Time(self.since_epoch().as_secs())
    }

    pub fn since_epoch(&self) -> Duration {
        let (base, at) = *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        base.saturating_add(at.elapsed())
    }

    fn advance(&self, to: Duration) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if to > state.0 {
            *state = (to, Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_signed_time_corrects_a_fast_clock() {
        let clock = Clock(Mutex::new((Duration::from_secs(100), Instant::now() - Duration::from_secs(3600))));
        clock.advance(Duration::from_secs(200));
        assert!((Time(200)..Time(3600)).contains(&clock.now()));
    }

    #[test]
    fn never_goes_back() {
        let clock = Clock::default();
        clock.advance(Duration::from_secs(1_000_000));
        clock.advance(Duration::from_secs(5));
        assert!(clock.now() >= Time(1_000_000));
    }
}

//! A process's resource limits.

use serde::{Deserialize, Serialize};
use tcx_pki::{Result, refusal, require};

const NAMES: &str =
    "as core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime sigpending stack";

/// `u64::MAX` is no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ulimit {
    pub soft: u64,
    pub hard: u64,
}

impl Ulimit {
    /// Docker's `NAME=SOFT[:HARD]`, where -1 is no limit.
    pub fn parse(text: &str) -> Result<(String, Self)> {
        let number = |text: &str| if text == "-1" { Some(u64::MAX) } else { text.parse().ok() };
        let parsed = text.split_once('=').and_then(|(name, values)| {
            let (soft, hard) = values.split_once(':').unwrap_or((values, values));
            Some((name.to_owned(), Self { soft: number(soft)?, hard: number(hard)? }))
        });
        let (name, limit) = parsed.ok_or_else(|| {
            refusal!(Malformed, "{text:?} is not a limit; write NAME=SOFT[:HARD], with -1 for none")
        })?;
        limit.check(&name)?;
        Ok((name, limit))
    }

    pub(crate) fn check(self, name: &str) -> Result<()> {
        require!(
            NAMES.split(' ').any(|known| known == name),
            Malformed,
            "there is no limit {name:?}; use one of: {NAMES}"
        );
        require!(
            self.soft <= self.hard,
            Malformed,
            "the soft limit of {name} is above its hard one; lower it"
        );
        Ok(())
    }
}

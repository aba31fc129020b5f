//! Points in time.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{Refusal, refusal};

/// Seconds since 1970, UTC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    #[must_use]
    pub fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_secs()))
    }

    #[must_use]
    pub fn minus(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_secs()))
    }

    /// The time from `self` to `later`, or zero.
    pub fn until(self, later: Self) -> Duration {
        Duration::from_secs(later.0.saturating_sub(self.0))
    }

    /// The calendar time, or the end of the year 9999 if that is earlier.
    pub fn calendar(self) -> ::time::OffsetDateTime {
        const LAST: u64 = 253_402_300_799;
        ::time::OffsetDateTime::UNIX_EPOCH + Duration::from_secs(self.0.min(LAST))
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        Self(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs())
    }
}

/// RFC 3339.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let at = self.calendar();
        write!(f, "{}T{:02}:{:02}:{:02}Z", at.date(), at.hour(), at.minute(), at.second())
    }
}

/// RFC 3339, or a date alone for its first second in UTC.
impl FromStr for Time {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self, Refusal> {
        let parse = |text: &str| {
            ::time::OffsetDateTime::parse(text, &::time::format_description::well_known::Rfc3339).ok()
        };
        let seconds = parse(text)
            .or_else(|| parse(&format!("{text}T00:00:00Z")))
            .and_then(|at| at.unix_timestamp().try_into().ok());
        seconds.map(Self).ok_or_else(|| {
            refusal!(Malformed, "{text:?} is not a time; write one such as 2030-01-31T12:00:00Z")
        })
    }
}

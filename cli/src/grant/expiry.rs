//! When a grant ends, as people write it.

use std::{str::FromStr, time::Duration};

use tcx_pki::Time;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    Never,
    After(Duration),
    At(Time),
}

impl Expiry {
    /// `now` is by the Deploy Service's clock.
    pub fn at(self, now: Time) -> Option<Time> {
        match self {
            Self::Never => None,
            Self::After(duration) => Some(now.plus(duration)),
            Self::At(time) => Some(time),
        }
    }
}

impl FromStr for Expiry {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "never" {
            return Ok(Self::Never);
        }
        let expiry = text.parse().map(Self::At).or_else(|_| humantime::parse_duration(text).map(Self::After));
        expiry.map_err(
            |_| "give a duration such as 30d, a time such as 2030-01-31 or 2030-01-31T12:00:00Z, or never",
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_a_date_a_time_or_never() {
        let at = |text: &str| text.parse::<Expiry>().map(|expiry| expiry.at(Time(100)).map(|time| time.0));
        assert_eq!(at("never"), Ok(None));
        assert_eq!(at("1h 5s"), Ok(Some(3705)));
        assert_eq!(at("1970-01-02"), Ok(Some(86400)));
        assert_eq!(at("1970-01-02T00:00:07Z"), Ok(Some(86407)));
        assert_eq!(at("1970-01-02T02:00:07+02:00"), Ok(Some(86407)));
        for bad in ["", "30", "soon", "-1d", "1970-13-01", "1970-01-02T00:00:07"] {
            assert!(at(bad).is_err(), "{bad}");
        }
    }
}

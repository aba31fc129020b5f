//! Signal names, as Docker reads them, for x86-64 Linux.

use tcx_pki::{Result, refusal};

pub const KILL: u32 = 9;
pub const TERM: u32 = 15;

const REAL_TIME_MIN: u32 = 34;
const REAL_TIME_MAX: u32 = 64;

/// From 1.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP \
    TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

/// Takes `15`, `TERM`, `SIGTERM`, `sigterm` or `SIGRTMIN+3`.
pub fn parse(text: &str) -> Result<u32> {
    let upper = text.to_uppercase();
    let name = upper.strip_prefix("SIG").unwrap_or(&upper);
    let offset = |rest: &str, sign| {
        if rest.is_empty() {
            Some(0)
        } else {
            rest.strip_prefix(sign)?.parse::<u32>().ok().filter(|n| *n <= 30)
        }
    };
    let number = if let Some(rest) = name.strip_prefix("RTMIN") {
        offset(rest, '+').map(|n| REAL_TIME_MIN + n)
    } else if let Some(rest) = name.strip_prefix("RTMAX") {
        offset(rest, '-').map(|n| REAL_TIME_MAX - n)
    } else {
        NAMES
            .split(' ')
            .zip(1..)
            .find(|(known, _)| *known == name)
            .map(|(_, number)| number)
            .or(text.parse().ok())
    };
    number.filter(|number| (1..=REAL_TIME_MAX).contains(number)).ok_or_else(|| {
        refusal!(Malformed, "{text:?} is not a signal; give a name such as HUP, or a number from 1 to 64")
    })
}

/// `SIGTERM`, or the number of a signal with no name.
pub fn name(signal: u32) -> String {
    NAMES
        .split(' ')
        .zip(1..)
        .find(|(_, number)| *number == signal)
        .map_or_else(|| signal.to_string(), |(name, _)| format!("SIG{name}"))
}

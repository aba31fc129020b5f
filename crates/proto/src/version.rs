//! The exchange that opens every connection.

use tcx_pki::{Result, require};

use crate::common::Version;

const OLDEST: u32 = 1;
const NEWEST: u32 = 1;

impl Version {
    pub fn ours() -> Self {
        Self { oldest: OLDEST, newest: NEWEST, release: env!("CARGO_PKG_VERSION").into() }
    }

    /// Checks a peer's version, and gives ours in answer.
    pub fn agree(&self) -> Result<Self> {
        require!(
            self.oldest <= NEWEST && OLDEST <= self.newest,
            UnsupportedVersion,
            "one side speaks protocol revisions {} to {}, and the other {OLDEST} to {NEWEST}; upgrade the older one",
            self.oldest,
            self.newest
        );
        Ok(Self::ours())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_agree_when_they_overlap() {
        let peer = |oldest, newest| Version { oldest, newest, release: String::new() }.agree().is_ok();
        assert!(peer(1, 1) && peer(1, 9));
        assert!(!peer(2, 9) && !peer(0, 0));
    }
}

//! What the verifier found, check by check.

use std::{collections::BTreeMap, fmt};

use serde::Serialize;
use tcx_pki::{Code, Refusal, Result, refusal};

use crate::{Measurement, Platform};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Pass,
    Fail,
    /// It is reported, and nothing was required of it.
    Info,
    /// It stands on a check that failed.
    Skipped,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub result: Outcome,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
}

/// Where a guest runs, as far as its evidence tells.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Chip {
    /// One machine: SNP's chip id, or the PPID of a TDX platform.
    One(Vec<u8>),
    /// Any of the machines to which AMD has given this provider's key.
    Fleet(String),
}

/// What the evidence says of its guest.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claims {
    pub measurement: Measurement,
    pub report_data: [u8; 64],
    /// HOST_DATA, or MRCONFIGID.
    pub host_data: Vec<u8>,
    /// SNP's name for this launch, which the guest cannot change.
    pub launch: Option<[u8; 32]>,
    /// Whether a TDX guest has extended RTMR3.
    pub is_spent: bool,
}

/// Its public fields are for showing, and hold whatever the evidence says, true or not. To act on
/// it, use [`Appraisal::accepted`].
#[derive(Clone, Debug)]
pub struct Appraisal {
    pub platform: Platform,
    pub claims: Option<Claims>,
    pub tcb_status: Option<String>,
    pub details: BTreeMap<&'static str, serde_json::Value>,
    checks: Vec<Check>,
    pub(crate) chip: Option<Chip>,
    /// SEV-SNP's product and levels.
    pub(crate) firmware: Option<String>,
}

impl Check {
    pub fn new(name: &'static str, result: Result<String>) -> Self {
        match result {
            Ok(detail) => Self { name, result: Outcome::Pass, detail, code: None },
            Err(Refusal { code, message }) => {
                Self { name, result: Outcome::Fail, detail: message, code: Some(code) }
            }
        }
    }

    pub fn skipped(name: &'static str) -> Self {
        Self { name, result: Outcome::Skipped, detail: "not checked".into(), code: None }
    }
}

impl Appraisal {
    /// A check that is never recorded stays skipped, and the evidence is then not accepted.
    pub(crate) fn new(platform: Platform, checks: &[&'static str]) -> Self {
        Self {
            platform,
            claims: None,
            tcb_status: None,
            details: BTreeMap::new(),
            checks: checks.iter().copied().map(Check::skipped).collect(),
            chip: None,
            firmware: None,
        }
    }

    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    /// The claims and the chip, if every check was made and none failed. Otherwise the first failure.
    pub fn accepted(&self) -> Result<(&Claims, &Chip)> {
        if let Some(Check { code: Some(code), detail, .. }) =
            self.checks.iter().find(|check| check.result == Outcome::Fail)
        {
            return Err(Refusal::new(*code, detail));
        }
        let is_complete = self.checks.iter().all(|check| check.result != Outcome::Skipped);
        let found = self.claims.as_ref().zip(self.chip.as_ref()).filter(|_| is_complete);
        found.ok_or_else(|| refusal!(BadEvidence, "the evidence could not be checked in full"))
    }

    /// Adds a check of the caller's own.
    pub fn add(&mut self, name: &'static str, result: Result<String>) {
        self.checks.push(Check::new(name, result));
    }

    pub(crate) fn record(&mut self, name: &'static str, result: Result<String>) {
        self.set(Check::new(name, result));
    }

    /// Records a check on which later ones stand, and gives what it found.
    pub(crate) fn step<T>(
        &mut self,
        name: &'static str,
        result: Result<T>,
        detail: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        self.record(name, result.as_ref().map(detail).map_err(Refusal::clone));
        result.ok()
    }

    /// Records a failure, or if it `is_tolerated`, only reports it.
    pub(crate) fn lapse(
        &mut self,
        name: &'static str,
        is_tolerated: bool,
        fact: &str,
        code: Code,
        cure: &str,
    ) {
        if is_tolerated {
            self.set(Check { name, result: Outcome::Info, detail: fact.into(), code: None });
        } else {
            self.record(name, Err(Refusal::new(code, format!("{fact}; {cure}"))));
        }
    }

    fn set(&mut self, check: Check) {
        self.checks.iter_mut().filter(|slot| slot.name == check.name).for_each(|slot| *slot = check.clone());
    }
}

/// The form in which a domain stores it.
impl fmt::Display for Chip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(id) => f.write_str(&hex::encode(id)),
            Self::Fleet(provider) => write!(f, "fleet:{}", provider.escape_default()),
        }
    }
}

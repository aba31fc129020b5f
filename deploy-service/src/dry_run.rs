//! What a change of floors or reference values would do to each host, by the evidence that it last showed.

use std::collections::BTreeSet;

use tcx_evidence::{Acceptance, Evidence, GuestRole, Measurement, Reference};
use tcx_pki::{Name, Refusal, Result, Time, refusal, require};
use tcx_proto::{Message, common};

use crate::{
    Service,
    store::{ReferenceRow, Tables},
};

/// What a domain accepts.
#[derive(Clone)]
pub struct Rules {
    pub acceptance: Acceptance,
    pub references: Vec<ReferenceRow>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    StillAccepted,
    StillRefused(Refusal),
    Accepted,
    Refused(Refusal),
    /// Its Root VM has shown no evidence that was kept.
    Unknown,
}

impl Service {
    /// Changes nothing. Gives the rules as they would be, and the effect on each host that is not revoked.
    pub fn dry_run(
        &self,
        change: impl FnOnce(&mut Rules) -> Result<()>,
    ) -> Result<(Rules, Vec<(Name, Effect)>)> {
        let (before, hosts) =
            self.transact(|tables| Ok((Rules::stored(tables)?, tables.host_statuses()?)))?;
        let (mut after, mut effects) = (before.clone(), Vec::new());
        change(&mut after)?;
        for (host, status) in hosts.into_iter().filter(|(host, _)| !host.revoked) {
            let shown = self.transact(|tables| tables.host_evidence(&host.name))?;
            let effect = shown.map_or(Effect::Unknown, |(time, evidence)| {
                match [&before, &after].map(|rules| rules.judge(&evidence, time, status.agent)) {
                    [Ok(()), Ok(())] => Effect::StillAccepted,
                    [Err(_), Ok(())] => Effect::Accepted,
                    [Ok(()), Err(refusal)] => Effect::Refused(refusal),
                    [Err(_), Err(refusal)] => Effect::StillRefused(refusal),
                }
            });
            effects.push((host.name, effect));
        }
        Ok((after, effects))
    }
}

impl Rules {
    pub(crate) fn stored(tables: &dyn Tables) -> Result<Self> {
        Ok(Self { acceptance: crate::settings(tables)?.acceptance, references: tables.references()? })
    }

    /// Gives the releases that share some of its values.
    pub fn remove(&mut self, release: &str) -> Result<BTreeSet<String>> {
        let own: Vec<_> = self.references.extract_if(.., |row| row.release == release).collect();
        require!(
            !own.is_empty(),
            NotFound,
            "there is no release {release:?}; `tcx-deploy reference ls` shows them"
        );
        let sharing =
            self.references.iter().filter(|other| own.iter().any(|row| row.reference == other.reference));
        Ok(sharing.map(|other| other.release.clone()).collect())
    }

    /// As of `time`, since the evidence's collateral may have expired.
    fn judge(&self, evidence: &[u8], time: Time, agent: Option<Measurement>) -> Result<()> {
        let evidence = common::Evidence::decode(evidence)
            .map_err(|e| refusal!(Malformed, "its evidence is damaged: {e}"))?;
        let appraisal = self.acceptance.appraise(&Evidence::try_from(evidence)?, time);
        let root_vm = (GuestRole::RootVm, appraisal.accepted()?.0.measurement);
        for (role, measurement) in [root_vm].into_iter().chain(agent.map(|agent| (GuestRole::Agent, agent))) {
            let reference = Reference { platform: appraisal.platform, role, measurement };
            require!(
                self.references.iter().any(|row| row.reference == reference),
                UnknownMeasurement,
                "its {role} guest is of no accepted release; install one there first"
            );
        }
        Ok(())
    }
}

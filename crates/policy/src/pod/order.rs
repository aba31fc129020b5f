//! When a container may run, and run again.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use tcx_pki::{Name, Result, require};

use crate::{ContainerGrant, Policy};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// It must succeed before any later container is created.
    Init,
    /// It must have started by then.
    Sidecar,
    #[default]
    Main,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Restart {
    #[default]
    Always,
    OnFailure,
    Never,
}

/// What has become of the runs of one of the grant's containers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// One has been created, and has not ended.
    pub is_live: bool,
    pub has_started: bool,
    /// One ended with status 0, and with no signal from the host to help it.
    pub has_succeeded: bool,
}

impl Policy {
    /// Whether `container` may be created now. `past` has each that has ever been.
    pub fn require_turn(&self, container: &ContainerGrant, past: &BTreeMap<Name, Progress>) -> Result<()> {
        let (id, name) = (self.id().short(), &container.name);
        let Some(member) = &container.member else {
            // A second run would escape the grant's expiry, revocation and cap.
            require!(
                !past.contains_key(name),
                NotGranted,
                "grant {id} lets container {name} run once in each VM; start another VM"
            );
            return Ok(());
        };
        if self.is_open() {
            return Ok(());
        }
        let progress = |name| past.get(name).copied().unwrap_or_default();
        let own = progress(name);
        require!(!own.is_live, NotGranted, "grant {id} does not allow container {name} to run twice at once");
        let is_over = match member.restart {
            Restart::Always => false,
            Restart::OnFailure => own.has_succeeded,
            Restart::Never => own.has_started,
        };
        require!(!is_over, NotGranted, "grant {id} does not allow container {name} to run again (restart)");
        for earlier in self.terms().containers.iter().take_while(|earlier| earlier.name != *name) {
            let (is_ready, wanted) = match earlier.member.as_ref().map(|member| member.stage) {
                Some(Stage::Init) => (progress(&earlier.name).has_succeeded, "has succeeded"),
                Some(Stage::Sidecar) => (progress(&earlier.name).has_started, "has started"),
                Some(Stage::Main) | None => continue,
            };
            require!(
                is_ready,
                NotGranted,
                "grant {id} does not allow container {name} before the init container {} {wanted} (stage)",
                earlier.name
            );
        }
        Ok(())
    }
}

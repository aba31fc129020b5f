//! What a grant says, whether it is for a container or for a pod.

use anyhow::{Result, ensure};
use tcx_client::{Deploy, GrantRecord, Login};
use tcx_pki::{Name, Time};
use tcx_policy::{Grant, Logs, Terms};

use super::{Expiry, terms::HOST};

const LIMITS: &str = "Limits";

#[derive(Clone, Copy, clap::ValueEnum)]
enum Reader {
    /// In the clear, in `docker logs` and `kubectl logs`
    Host,
    /// Encrypted; open it with `tcx logs`
    Owner,
    /// It is thrown away
    Nobody,
}

#[derive(clap::Args)]
pub struct Common {
    /// Who may read the output
    #[arg(long, value_name = "WHO", default_value = "owner", help_heading = HOST)]
    logs: Reader,
    /// A duration such as 30d, a time such as 2030-01-31T12:00:00Z, or never [default: never, or as these terms have now]
    #[arg(long, value_name = "WHEN", help_heading = LIMITS)]
    expires: Option<Expiry>,
    /// Only on these hosts [default: any]
    #[arg(long, value_name = "NAME", help_heading = LIMITS)]
    host: Vec<Name>,
    /// At most this many starts
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..), help_heading = LIMITS)]
    max_binds: Option<u64>,
}

impl Common {
    /// With no container yet.
    pub fn terms(&self, identity: &Login) -> Terms {
        Terms {
            domain: identity.credential.domain.id(),
            owner: identity.name.clone(),
            containers: Vec::new(),
            logs: match self.logs {
                Reader::Host => Logs::Host,
                Reader::Owner => Logs::Owner(identity.log_recipient),
                Reader::Nobody => Logs::Nobody,
            },
            hosts: (!self.host.is_empty()).then(|| self.host.iter().cloned().collect()),
            max_binds: self.max_binds,
            pod: None,
            network: Default::default(),
        }
    }

    /// When `terms` are to expire. They may be among the `known` grants already.
    pub fn expiry(&self, terms: &Terms, known: &[GrantRecord], now: Time) -> Result<Option<Time>> {
        let (id, asked) = (Grant::new(terms, None)?.id(), self.expires.and_then(|expiry| expiry.at(now)));
        let Some(same) = known.iter().find(|record| record.policy.id() == id) else { return Ok(asked) };
        let binds = same.binds;
        ensure!(
            !same.policy.is_exhausted(binds),
            "these terms are grant {}, which has had all {binds} of its starts; raise --max-binds",
            id.short()
        );
        if same.revoked {
            eprintln!(
                "tcx: warning: these terms are grant {}, which was revoked; granting them reinstates it",
                id.short()
            );
        }
        Ok(if self.expires.is_none() && !same.revoked { same.policy.expires() } else { asked })
    }
}

pub async fn warn_if_exposed(deploy: &Deploy, now: Time) -> Result<()> {
    crate::domain::note_one_machine(&deploy.domain);
    if deploy.references(now).await?.acceptance.simulator_root.is_some() {
        eprintln!(
            "tcx: warning: this domain accepts simulated evidence (simulated: not confidential), so any of its hosts can take the image's key"
        );
    }
    Ok(())
}

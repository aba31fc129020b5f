//! `tcx grant ls`.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::json;
use tcx_client::{Deploy, GrantRecord};
use tcx_pki::Time;
use tcx_policy::{Logs, Terms};

use crate::table;

pub const ACTIVE: &str = "active";

#[derive(clap::Args)]
pub struct Command {
    /// Print a JSON array with each grant's whole terms, the values of variables included
    #[arg(long)]
    json: bool,
    /// Print only the ids of those that are not revoked
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

pub async fn run(command: &Command, deploy: &Deploy) -> Result<()> {
    let (grants, mut out) = (deploy.grants().await?, io::stdout());
    if command.quiet {
        let mut standing = grants.iter().filter(|record| !record.revoked);
        return Ok(standing.try_for_each(|record| writeln!(out, "{}", record.policy.id()))?);
    }
    let now = deploy.now().await?;
    if command.json {
        writeln!(
            out,
            "{:#}",
            grants.iter().map(|record| as_json(record, now)).collect::<serde_json::Value>()
        )?;
    } else {
        table::write(
            out,
            ["GRANT", "STATE", "IMAGE", "LOGS", "STARTS", "EXPIRES", "ARGUMENTS"],
            grants.iter().map(|record| as_row(record, now)),
        )?;
    }
    Ok(())
}

pub fn state(record: &GrantRecord, now: Time) -> &'static str {
    match &record.policy {
        _ if record.revoked => "revoked",
        policy if policy.is_expired(now) => "expired",
        policy if policy.is_exhausted(record.binds) => "exhausted",
        _ => ACTIVE,
    }
}

fn as_row(record: &GrantRecord, now: Time) -> [String; 7] {
    let (policy, terms) = (&record.policy, record.policy.terms());
    [
        policy.id().short(),
        state(record, now).into(),
        record.references.join(", "),
        match terms.logs {
            Logs::Host => "host",
            Logs::Owner(_) => "owner",
            Logs::Nobody => "nobody",
        }
        .into(),
        terms.max_binds.map_or_else(|| record.binds.to_string(), |most| format!("{}/{most}", record.binds)),
        policy.expires().map_or_else(|| "never".into(), |time| time.to_string()),
        arguments(terms),
    ]
}

/// For a pod, its containers' names.
fn arguments(terms: &Terms) -> String {
    let containers = terms.containers.iter();
    match terms.pod {
        Some(_) => format!("pod: {}", containers.map(|one| one.name.as_str()).collect::<Vec<_>>().join(", ")),
        None => containers.map(|one| one.args.join(" ")).collect::<Vec<_>>().join("; "),
    }
}

pub fn as_json(record: &GrantRecord, now: Time) -> serde_json::Value {
    let policy = &record.policy;
    json!({
        "id": policy.id(), "state": state(record, now), "references": record.references, "binds": record.binds,
        "expires": policy.expires().map(|time| time.to_string()), "terms": policy.terms(),
    })
}

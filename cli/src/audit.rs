//! `tcx audit`.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::json;
use tcx_client::Identity;
use tcx_policy::check_id_prefix;
use tcx_proto::deploy::audit_page::Event;

use crate::table::short;

#[derive(clap::Args)]
pub struct Command {
    /// Only what gave a VM a key or a secret
    #[arg(long)]
    keys: bool,
    /// Only what names this grant
    #[arg(long, value_name = "ID")]
    grant: Option<String>,
    /// One JSON object for each line, with whole ids
    #[arg(long)]
    json: bool,
}

pub async fn run(command: Command, identity: &Identity) -> Result<()> {
    command.grant.as_deref().map(check_id_prefix).transpose()?;
    let (deploy, mut after, mut out) = (identity.deploy().await?, 0, io::stdout());
    loop {
        let events = deploy.events(&mut after).await?;
        if events.is_empty() {
            return Ok(());
        }
        for event in events.iter().filter(|event| command.wants(event)) {
            let Event { number, time, kind, actor, detail } = event;
            if command.json {
                let fields: serde_json::Map<_, _> =
                    fields(event).map(|(name, value)| (name.into(), value.into())).collect();
                let line = json!({"number": number, "time": time, "kind": kind, "actor": actor, "detail": detail, "fields": fields});
                writeln!(out, "{line}")?;
            } else {
                let detail: String =
                    fields(event).map(|(name, value)| format!(" {name}={}", shortened(value))).collect();
                writeln!(
                    out,
                    "{}",
                    format!("{time}  {kind:14}  {actor}{detail}").replace(char::is_control, "?")
                )?;
            }
        }
    }
}

impl Command {
    fn wants(&self, event: &Event) -> bool {
        let names = |id: &String| fields(event).any(|(name, value)| name == "grant" && value.starts_with(id));
        // A restore marks a gap in whatever is shown.
        event.kind == "restore"
            || (!self.keys || ["bind", "deliver", "volume-taken"].contains(&&*event.kind))
                && self.grant.iter().all(names)
    }
}

fn fields(event: &Event) -> impl Iterator<Item = (&str, &str)> {
    event.detail.split(' ').filter_map(|word| word.split_once('='))
}

fn shortened(list: &str) -> String {
    list.split(',').map(short).collect::<Vec<_>>().join(",")
}

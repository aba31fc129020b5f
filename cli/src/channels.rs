//! `tcx channels` and `tcx names`.

use std::io::{self, Write};

use anyhow::{Result, bail};
use serde_json::{Value, json};
use tcx_client::Identity;
use tcx_pki::{Refusal, Time};
use tcx_proto::{
    agent::{channel_list::Entry, request::Call, response::Answer},
    common::Empty,
    deploy::NameQuery,
};
use tcx_transport::ask;

use crate::{
    console::{Choice, Console},
    table::{self, printable},
    target::Target,
};

#[derive(clap::Args)]
pub struct Channels {
    #[arg(help = Target::HELP)]
    target: Target,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    expected: crate::expected::Expected,
}

#[derive(clap::Args)]
pub struct Names {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn list(
    Channels { target, json, expected }: Channels,
    identity: tcx_pki::Result<Identity>,
) -> Result<()> {
    let console = Console::open(&target, identity, &Choice { container: None, expected }).await?;
    let Some(Answer::Channels(list)) = console.agent.call(Call::ListChannels(Empty {})).await? else {
        bail!("the VM's agent gave no list");
    };
    let mut out = io::stdout();
    if json {
        let all = |entries: &[Entry]| entries.iter().map(as_json).collect::<Value>();
        return Ok(writeln!(out, "{:#}", json!({"open": all(&list.open), "failed": all(&list.failed)}))?);
    }
    let rows =
        list.open.iter().map(|entry| [entry.place.clone(), entry.peer.clone(), Time(entry.time).to_string()]);
    table::write(&mut out, ["CHANNEL", "PEER", "SINCE"], rows)?;
    if !list.failed.is_empty() {
        writeln!(out, "\nRefused or cut off, the latest last:")?;
    }
    for Entry { time, place, peer, refusal } in list.failed {
        let at = printable(format!("{place} {peer}").trim_end());
        writeln!(out, "{} {at}: {}", Time(time), Refusal::from(refusal.unwrap_or_default()))?;
    }
    Ok(())
}

pub async fn names(command: Names, identity: &Identity) -> Result<()> {
    let mut deploy = identity.deploy().await?;
    let now = deploy.now().await?;
    let (list, query) =
        (deploy.root_vms(now).await?, NameQuery { owner: identity.name.to_string(), name: String::new() });
    let holders = ask("the Deploy Service", deploy.directory.look_up(query)).await?.holders;
    let mut all: Vec<_> = holders
        .iter()
        .filter_map(|holder| deploy.domain.registered(&holder.registration, &holder.receipt, now).ok())
        .filter(|(workload, _)| workload.require_standing(&list, now).is_ok())
        .collect();
    all.sort_by_key(|(workload, registration)| (registration.name.clone(), workload.receipt.time));
    if command.json {
        let all = all.iter().map(|(workload, registration)| {
            json!({
                "name": registration.name, "addresses": registration.addresses, "host": workload.receipt.host,
                "grant": workload.receipt.grant, "id": workload.vm.subject.uri(deploy.domain.id()),
            })
        });
        return Ok(writeln!(io::stdout(), "{:#}", all.collect::<Value>())?);
    }
    let rows = all.iter().map(|(workload, registration)| {
        let addresses: Vec<_> = registration.addresses.iter().map(ToString::to_string).collect();
        let receipt = &workload.receipt;
        [registration.name.to_string(), receipt.host.to_string(), receipt.grant.short(), addresses.join(" ")]
    });
    Ok(table::write(io::stdout(), ["NAME", "HOST", "GRANT", "ADDRESSES"], rows)?)
}

fn as_json(Entry { time, place, peer, refusal }: &Entry) -> Value {
    let mut entry = json!({"time": Time(*time).to_string(), "channel": place, "peer": peer});
    if let Some(refusal) = refusal {
        (entry["code"], entry["message"]) = (refusal.code.as_str().into(), refusal.message.as_str().into());
    }
    entry
}

//! `tcx ps`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use serde_json::json;
use tcx_client::Identity;
use tcx_evidence::Platform;
use tcx_pki::{Code, Time};

use crate::{
    hosts::{self, Found, Survey},
    table::{self, printable, short},
};

#[derive(clap::Args)]
pub struct Command {
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Print only the ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,
}

/// Root on a host needs no identity to see that host's VMs.
pub async fn run(command: Command, identity: tcx_pki::Result<Identity>) -> Result<ExitCode> {
    let hosts = match identity {
        Ok(identity) => hosts::all(&identity, &identity.deploy().await?).await?,
        Err(refusal) => {
            vec![hosts::local().await.filter(|_| refusal.code == Code::Unauthenticated).ok_or(refusal)?]
        }
    };
    let Survey { vms, failures } = Survey::of(hosts).await;
    let mut out = io::stdout();
    if command.json {
        writeln!(out, "{:#}", vms.iter().map(as_json).collect::<serde_json::Value>())?;
    } else if command.quiet {
        vms.iter().try_for_each(|found| writeln!(out, "{}", printable(&found.vm.id)))?;
    } else {
        let has_pods =
            vms.iter().any(|found| found.vm.labels.as_ref().is_some_and(|labels| !labels.pod.is_empty()));
        table::write(
            out,
            [
                "CONTAINER",
                "HOST",
                "OWNER",
                "MODE",
                "IMAGE",
                "GRANT",
                "STARTED",
                "PLATFORM",
                if has_pods { "POD" } else { "" },
                if vms.iter().any(|found| !found.vm.address.is_empty()) { "ADDRESS" } else { "" },
            ],
            vms.iter().map(as_row),
        )?;
    }
    failures.iter().for_each(|failure| eprintln!("tcx: {failure}"));
    Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn as_row(Found { host_name, vm, .. }: &Found) -> [String; 10] {
    let labels = vm.labels.clone().unwrap_or_default();
    let platform =
        serde_json::from_value::<Platform>(vm.platform.as_str().into()).map_or("unknown", Platform::describe);
    [
        short(&vm.id),
        host_name.clone(),
        labels.owner,
        labels.mode,
        short(&labels.image),
        short(&labels.grant),
        Time(vm.created).to_string(),
        platform.into(),
        labels.pod,
        vm.address.clone(),
    ]
}

fn as_json(Found { host_name, vm, .. }: &Found) -> serde_json::Value {
    let labels = vm.labels.clone().unwrap_or_default();
    json!({
        "id": vm.id, "host": host_name, "owner": labels.owner, "mode": labels.mode, "image": labels.image, "grant": labels.grant,
        "started": Time(vm.created).to_string(), "platform": vm.platform, "memory_mib": vm.memory_mib, "vcpus": vm.vcpus,
        "pod": labels.pod, "address": vm.address,
    })
}

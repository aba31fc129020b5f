//! `tcx domain`.

use std::io::{self, Write};

use anyhow::Result;
use tcx_client::Identity;
use tcx_evidence::Platform;
use tcx_pki::Domain;
use tcx_proto::deploy::HostState;

use crate::table;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the hosts, with what the Deploy Service last verified of each, and last refused
    Hosts {
        /// Print a JSON array, with each refusal's reason
        #[arg(long)]
        json: bool,
    },
    /// Print its root certificate, for clients of the TLS ports that have the domain's certificates
    Root,
}

pub async fn run(command: Command, identity: &Identity) -> Result<()> {
    let Command::Hosts { json } = command else {
        return Ok(io::stdout().write_all(identity.credential.domain.pem().as_bytes())?);
    };
    let hosts = identity.deploy().await?.host_states().await?;
    note_one_machine(&identity.credential.domain);
    if json {
        return Ok(writeln!(io::stdout(), "{:#}", serde_json::json!(hosts))?);
    }
    let titles = ["HOST", "STATE", "PLATFORM", "RELEASE", "FIRMWARE", "EXPIRES", "LAST REFUSAL"];
    Ok(table::write(io::stdout(), titles, hosts.into_iter().map(row))?)
}

pub fn note_one_machine(domain: &Domain) {
    if domain.is_on_one_machine() {
        eprintln!("{}", Domain::NOT_HIDDEN);
    }
}

fn row(host: HostState) -> [String; 7] {
    let root_vm = host.root_vm.unwrap_or_default();
    let platform =
        root_vm.platform.parse::<Platform>().map_or(root_vm.platform, |platform| platform.describe().into());
    let release = match host.agent_release {
        Some(agent) if agent != root_vm.release => format!("{} (last bind: {agent})", root_vm.release),
        _ => root_vm.release,
    };
    let refusal =
        host.last_refusal.map(|refusal| format!("{} at {}", refusal.code, refusal.time)).unwrap_or_default();
    [host.name, host.state, platform, release, root_vm.firmware, root_vm.expires, refusal]
        .map(|cell| if cell.is_empty() { "-".into() } else { cell })
}

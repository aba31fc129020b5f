//! `tcx host`: where this machine's containers run.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use serde_json::json;
use tcx_client::{
    Identity,
    remote::{LOCAL, Settings},
};
use tcx_pki::Name;
use tcx_proto::{common::Empty, host::Quota};
use tcx_transport::{ask, deadline};

use crate::table;

const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Let this machine's containers run on a host of your domain
    Add {
        name: Name,
        /// HOST:PORT [default: the one that the host announces]
        address: Option<String>,
    },
    /// List the hosts, and what you use of each
    #[command(alias = "list")]
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Run new containers on this host, adding it if need be; `local` is this machine
    Use { name: Name },
    /// Forget a host; what you have there stays
    #[command(alias = "remove")]
    Rm { name: Name },
}

pub async fn run(command: Command, home: &Path) -> Result<()> {
    let (path, home) = (Settings::path(), std::path::absolute(home)?);
    let mut settings = Settings::load(&path)?.unwrap_or_else(|| Settings::new(home.clone()));
    match command {
        Command::Ls { json } => return list(&settings, &Identity::load(&home)?, json).await,
        Command::Add { name, address } => add(&mut settings, &home, name, address).await?,
        Command::Use { name } if name.as_str() == LOCAL => settings.in_use = None,
        Command::Use { name } => {
            if !settings.hosts.contains_key(&name) {
                add(&mut settings, &home, name.clone(), None).await?;
            }
            settings.in_use = Some(name);
        }
        Command::Rm { name } => {
            ensure!(
                settings.hosts.contains_key(&name),
                "this machine has no host {name}; `tcx host ls` shows those that it has"
            );
            ensure!(
                settings.in_use.as_ref() != Some(&name),
                "host {name} is in use; first choose another with `tcx host use`, or {LOCAL}"
            );
            settings.hosts.remove(&name);
        }
    }
    settings.save(&path)?;
    match &settings.in_use {
        Some(name) => eprintln!("New containers with `--runtime tcx` run on {name}."),
        None => {
            eprintln!("New containers with `--runtime tcx` run on this machine; `tcx host use` changes that.")
        }
    }
    Ok(())
}

async fn add(settings: &mut Settings, home: &Path, name: Name, address: Option<String>) -> Result<()> {
    ensure!(name.as_str() != LOCAL, "{LOCAL} stands for this machine, and need not be added");
    ensure!(
        settings.hosts.is_empty() || settings.home == home,
        "this machine's hosts are those of the identity in {}; give that as --home, or remove them first",
        settings.home.display()
    );
    let identity = Identity::load(home)?;
    let address = match address {
        Some(address) if address.contains(':') => address,
        Some(address) => anyhow::bail!("{address} has no port; write HOST:PORT"),
        None => announced(&identity).await?.remove(name.as_str()).with_context(|| {
            format!("the domain has no host {name} with an address; see `tcx host ls`, or give HOST:PORT after the name")
        })?,
    };
    let found = quota(&identity, &address).await.with_context(|| format!("cannot use host {name}"))?.host;
    ensure!(found == name.as_str(), "the host at {address} is {}, not {name}", table::printable(&found));
    settings.home = home.into();
    eprintln!("Added host {name}, at {address}.");
    settings.hosts.insert(name, address);
    Ok(())
}

async fn announced(identity: &Identity) -> Result<BTreeMap<String, String>> {
    Ok(identity.deploy().await?.hosts().await?.into_iter().map(|host| (host.name, host.address)).collect())
}

async fn quota(identity: &Identity, address: &str) -> tcx_pki::Result<Quota> {
    let call = async {
        ask("the Host Service", identity.host_at(address).tenancy().await?.get_quota(Empty {})).await
    };
    deadline(TIMEOUT, "the host", call).await
}

async fn list(settings: &Settings, identity: &Identity, as_json: bool) -> Result<()> {
    let mut hosts = announced(identity).await?;
    hosts.extend(settings.hosts.iter().map(|(name, address)| (name.to_string(), address.clone())));
    let quotas = join_all(hosts.values().map(|address| quota(identity, address))).await;
    let state = |name: &str| match settings.hosts.keys().find(|added| added.as_str() == name) {
        Some(added) if settings.in_use.as_ref() == Some(added) => "in use",
        Some(_) => "added",
        None => "not added",
    };
    let rows = hosts.iter().zip(quotas);
    if as_json {
        let amounts = |amounts: Option<tcx_proto::host::quota::Amounts>| {
            amounts.map(|a| json!({"vms": a.vms, "vcpus": a.vcpus, "memory_mib": a.memory_mib, "disk_mib": a.disk_mib}))
        };
        let rows = rows.map(|((name, address), quota)| {
            let (error, quota) = (quota.as_ref().err().map(ToString::to_string), quota.unwrap_or_default());
            json!({
                "name": name, "address": address, "state": state(name), "error": error,
                "used": amounts(quota.used), "limit": amounts(quota.limit), "lease_seconds": quota.lease_seconds,
            })
        });
        return Ok(writeln!(io::stdout(), "{:#}", rows.collect::<serde_json::Value>())?);
    }
    let rows = rows.map(|((name, address), quota)| {
        [
            name.clone(),
            state(name).into(),
            address.clone(),
            quota.map_or_else(|refusal| refusal.message, describe),
        ]
    });
    Ok(table::write(io::stdout(), ["HOST", "STATE", "ADDRESS", "YOURS"], rows)?)
}

fn describe(quota: Quota) -> String {
    let (used, limit) = (quota.used.unwrap_or_default(), quota.limit.unwrap_or_default());
    format!(
        "{}/{} VMs, {}/{} vCPUs, {}/{} MiB of memory, {}/{} MiB of disk; a lease of {} s",
        used.vms,
        limit.vms,
        used.vcpus,
        limit.vcpus,
        used.memory_mib,
        limit.memory_mib,
        used.disk_mib,
        limit.disk_mib,
        quota.lease_seconds
    )
}

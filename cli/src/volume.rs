//! `tcx volume`.

mod archive;

use std::io::{self, Write};

use anyhow::{Context, Result};
use serde_json::json;
use tcx_client::{Deploy, Identity};
use tcx_layer::volume::{MIB, check_size};
use tcx_pki::Name;
use tcx_policy::{Terms, Tmpfs};
use tcx_proto::{
    deploy::Volume,
    host::{RemoveVolumeRequest, storage_client::StorageClient},
};
use tcx_transport::ask;

use crate::{hosts, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a volume and its key; its files appear on the first host that runs it
    Create {
        name: Name,
        /// From 64M to 1T
        #[arg(long, value_parser = size)]
        size: u64,
    },
    /// List your volumes
    #[command(alias = "list")]
    Ls {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Destroy volumes' keys, so that no copy of them opens again, and have their hosts delete their files
    #[command(alias = "remove")]
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<Name>,
    },
    /// Fill an empty volume from a tar archive
    Import(archive::Command),
    /// Write the files of a volume that is not in use as a tar archive
    Export(archive::Command),
    /// Make a volume larger, from the next time that it is opened
    Resize {
        name: Name,
        /// Up to 1T
        #[arg(long, value_parser = size)]
        size: u64,
    },
    /// Let a volume open once as whatever copy its host has: after a crash, or to restore a snapshot
    AcceptRollback { name: Name },
}

pub async fn run(command: Command, identity: &Identity) -> Result<()> {
    let deploy = identity.deploy().await?;
    match command {
        Command::Create { name, size } => drop(deploy.create_volume(&name, size).await?),
        Command::Ls { json } => list(&deploy.volumes().await?, json)?,
        Command::Rm { names } => {
            for name in names {
                let volume = deploy.remove_volume(&name).await?;
                if let Err(error) = delete_files(&volume, identity, &deploy).await {
                    eprintln!(
                        "tcx: warning: volume {name} is gone, and host {} keeps its files, in owners/{}/volumes/{}: {error:#}",
                        volume.host, identity.name, volume.id
                    );
                }
            }
        }
        Command::Import(command) => archive::run(&command, true, identity, &deploy).await?,
        Command::Export(command) => archive::run(&command, false, identity, &deploy).await?,
        Command::Resize { name, size } => {
            deploy.resize_volume(&name, size).await?;
            eprintln!("Volume {name} has that size from the next time that it is opened.");
        }
        Command::AcceptRollback { name } => {
            deploy.accept_rollback(&name).await?;
            eprintln!(
                "Volume {name} opens once as whatever copy its host has, however old. The audit log records that."
            );
        }
    }
    Ok(())
}

pub async fn warn_of_absent(terms: &Terms, deploy: &Deploy) -> Result<()> {
    if terms.volume_mounts().next().is_some() {
        let made = deploy.volumes().await?;
        for name in terms.volume_mounts().map(|mount| &mount.volume) {
            if made.iter().all(|volume| volume.name != name.as_str()) {
                eprintln!(
                    "tcx: warning: no container of this grant starts until you run `tcx volume create {name} --size SIZE`"
                );
            }
        }
    }
    Ok(())
}

async fn delete_files(volume: &Volume, identity: &Identity, deploy: &Deploy) -> Result<()> {
    if volume.host.is_empty() {
        return Ok(());
    }
    let named = hosts::all(identity, deploy).await?.into_iter().find(|(name, _)| *name == volume.host);
    let is_here = named.is_none();
    let (_, host) = named.or(hosts::local().await).context("it announces no address")?;
    let request = RemoveVolumeRequest { owner: identity.name.to_string(), id: volume.id.clone() };
    let removed = ask("the Host Service", StorageClient::new(host.channel().await?).remove(request)).await;
    removed.map(drop).context(if is_here { "this machine" } else { "the host" })
}

fn list(volumes: &[Volume], as_json: bool) -> io::Result<()> {
    let state =
        |volume: &Volume| volume.condition().as_str_name().trim_start_matches("CONDITION_").to_lowercase();
    if as_json {
        let row = |volume @ Volume { name, id, bytes, host, .. }: &Volume| json!({"name": name, "id": id, "bytes": bytes, "state": state(volume), "host": (!host.is_empty()).then_some(host)});
        return writeln!(io::stdout(), "{:#}", volumes.iter().map(row).collect::<serde_json::Value>());
    }
    let row = |volume: &Volume| {
        let mib = volume.bytes / MIB;
        let size = if mib.is_multiple_of(1024) { format!("{}G", mib / 1024) } else { format!("{mib}M") };
        [volume.name.clone(), size, state(volume), volume.host.clone(), table::short(&volume.id)]
    };
    table::write(io::stdout(), ["NAME", "SIZE", "STATE", "HOST", "ID"], volumes.iter().map(row))
}

/// In powers of 1024, as Docker or as Kubernetes writes it.
fn size(text: &str) -> Result<u64> {
    let lower = text.to_ascii_lowercase();
    let plain = lower.trim_end_matches('b').trim_end_matches('i');
    let (plain, factor) =
        plain.strip_suffix('t').map_or((plain.into(), 1), |number| (format!("{number}g"), 1024));
    let bytes = Tmpfs::parse_size(&plain).ok().and_then(|bytes| bytes.checked_mul(factor));
    let bytes = bytes.context("write a whole number with M, G or T, such as 10G")?;
    Ok(check_size(bytes).map(|()| bytes)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_written_as_for_docker_or_kubernetes() {
        assert_eq!(
            ["64m", "2G", "2Gi", "2GiB", "2gb", "1T"].map(|text| size(text).unwrap() >> 20),
            [64, 2048, 2048, 2048, 2048, 1 << 20]
        );
        for text in ["", "10", "63M", "2T", "1.5G", "G", "65537k", "99999999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}

//! `tcx-deploy ca` and `tcx-deploy status`.

use std::{io::Write, path::PathBuf};

use anyhow::Result;
use serde_json::json;
use tcx_deploy::Service;
use tcx_pki::Domain;

pub const KEEP_OFFLINE: &str = "Move it to a machine that is offline. Only `tcx-deploy ca rotate` needs it.";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Move the root key out of the database, into a new file
    Export { file: PathBuf },
    /// Replace the service's key and the CAs of owners, hosts and Root VMs. What they issued still passes
    Rotate {
        /// The root key, if it is kept offline. It is not stored
        #[arg(long, value_name = "FILE")]
        root_key: Option<PathBuf>,
    },
    /// Refuse what earlier intermediates issued, once every member has renewed
    Retire {
        /// Do not wait for members. Each is shut out until it renews
        #[arg(long)]
        force: bool,
    },
}

pub fn run(command: Command, service: &Service) -> Result<()> {
    match command {
        Command::Export { file } => {
            service.take_root_key(&file)?;
            eprintln!("The root key is in {}. {KEEP_OFFLINE} Earlier backups still hold it.", file.display());
        }
        Command::Rotate { root_key } => {
            service.rotate_intermediates(root_key.as_deref())?;
            eprintln!(
                "Make a backup. Have each owner run `tcx identity renew`, and each host `tcx-host renew` and a restart. Then run `tcx-deploy ca retire`."
            );
        }
        Command::Retire { force } => {
            let behind = service.authority_state()?.behind.unwrap_or_default();
            service.retire_intermediates(force)?;
            behind.iter().for_each(|member| eprintln!("Until it renews, {member} is refused."));
        }
    }
    Ok(())
}

pub fn status(service: &Service, as_json: bool, out: &mut impl Write) -> Result<()> {
    let (domain, settings, authority) = (service.domain(), service.settings()?, service.authority_state()?);
    let (accepts_sim, is_held) = (settings.acceptance.simulator_root.is_some(), service.held()?.is_some());
    let (root_key, expires) =
        (if authority.has_root_key { "stored" } else { "offline" }, authority.validity.until);
    if as_json {
        let status = json!({
            "domain": domain.id(), "address": settings.address, "on_one_machine": domain.is_on_one_machine(),
            "accepts_sim": accepts_sim, "held": is_held, "root_key": root_key, "expires": expires.to_string(),
            "not_renewed": authority.behind,
        });
        return Ok(writeln!(out, "{status:#}")?);
    }
    writeln!(
        out,
        "domain\t{}\naddress\t{}\nroot key\t{root_key}\nexpires\t{expires}",
        domain.id(),
        settings.address
    )?;
    let rotation = authority.behind.map(|behind| match behind.is_empty() {
        true => "Every member has renewed, so `tcx-deploy ca retire` can end the rotation.".into(),
        false => format!(
            "A rotation is under way. These have not renewed, or as hosts not restarted: {}.",
            behind.join(", ")
        ),
    });
    let notes = [
        rotation.as_deref(),
        is_held.then_some("It was restored, and releases no key until `tcx-deploy confirm-restore`."),
        accepts_sim.then_some(crate::SIM_WARNING),
        domain.is_on_one_machine().then_some(Domain::NOT_HIDDEN),
    ];
    Ok(notes.into_iter().flatten().try_for_each(|note| writeln!(out, "{note}"))?)
}

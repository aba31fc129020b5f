//! `tcx-deploy reference`.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tcx_deploy::{Service, store::ReferenceRow};
use tcx_hardware::release::Values;

use crate::effects;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Accept a release beside the others, and print its name
    Add {
        /// The release's directory, or what `tcx measure` printed of it; - for standard input
        #[arg(value_name = "PATH")]
        release: PathBuf,
        /// Only say which hosts it would let in
        #[arg(long)]
        dry_run: bool,
    },
    /// List the accepted measurements
    #[command(alias = "list")]
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Refuse new VMs of a release
    #[command(alias = "remove")]
    Rm {
        release: String,
        /// Only say which hosts it would shut out
        #[arg(long)]
        dry_run: bool,
    },
}

pub fn run(command: Command, service: &Service, out: &mut impl Write) -> Result<()> {
    match command {
        Command::Add { release, dry_run: false } => {
            writeln!(out, "{}", service.add_references(&values(&release)?.references())?)?
        }
        Command::Add { release, dry_run: true } => {
            let rows = service.release_of(&values(&release)?.references())?;
            effects::show(
                &service
                    .dry_run(|rules| {
                        rules.references.extend(rows);
                        Ok(())
                    })?
                    .1,
                out,
            )?
        }
        Command::Ls { json: true } => {
            let row = |ReferenceRow { release, reference }| json!({"release": release, "role": reference.role, "measurement": reference.measurement, "platform": reference.platform});
            writeln!(out, "{:#}", service.references()?.into_iter().map(row).collect::<Value>())?
        }
        Command::Ls { json: false } => {
            for ReferenceRow { release, reference } in service.references()? {
                let platform = reference.platform.describe();
                writeln!(out, "{release}\t{}\t{}\t{platform}", reference.role, reference.measurement)?;
            }
        }
        Command::Rm { release, dry_run: false } => {
            for other in service.remove_references(&release)? {
                eprintln!(
                    "tcx-deploy: warning: some of its values are still accepted, as part of release {other}"
                );
            }
        }
        Command::Rm { release, dry_run: true } => {
            effects::show(&service.dry_run(|rules| rules.remove(&release).map(drop))?.1, out)?
        }
    }
    Ok(())
}

fn values(path: &Path) -> Result<Values> {
    if path.is_dir() {
        return Ok(Values::measure(path, None)?);
    }
    let text =
        if path == Path::new("-") { io::read_to_string(io::stdin()) } else { std::fs::read_to_string(path) };
    Ok(Values::parse(text.with_context(|| format!("cannot read {}", path.display()))?.as_bytes())?)
}

//! `tcx grant check`.

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Result, ensure};
use serde_json::json;
use tcx_client::export::{ExportedGrant, ExportedImage};
use tcx_kube::{Granted, Note};

use super::{export, pods};

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 1 if anything differs. Only a pod from the cluster shows what webhooks have added."
)]
pub struct Command {
    /// Pods or workloads, with any ConfigMaps that they use: YAML files or directories (- is standard input)
    #[arg(short, long, required = true, value_name = "FILE", num_args = 1..)]
    filename: Vec<PathBuf>,
    /// From `tcx grant export`
    #[arg(long, required = true, value_name = "FILE")]
    expect: Vec<PathBuf>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(command: &Command) -> Result<ExitCode> {
    let digests =
        |image: ExportedImage| (image.id, image.copies.into_iter().filter_map(|copy| copy.digest).collect());
    let grants = export::read(&command.expect)?.into_iter().flat_map(|export| export.grants);
    let granted = |ExportedGrant { id, images, terms }| Granted {
        id,
        terms,
        digests: images.into_iter().map(digests).collect(),
    };
    let input = pods::read(&command.filename)?.map_err(|notes| {
        anyhow::anyhow!("{}", notes.iter().map(Note::to_string).collect::<Vec<_>>().join("\n"))
    })?;
    let (count, notes) = input.check(&grants.map(granted).collect::<Vec<_>>());
    ensure!(count > 0, "the input has no pod, and nothing that makes one; check the files' names");
    let (differences, unknown): (Vec<_>, Vec<_>) = notes.iter().partition(|note| note.is_refusal);
    let mut out = io::stdout();
    if command.json {
        let listed = |notes: &[&Note]| -> serde_json::Value {
            notes.iter().map(|Note { place, text, .. }| json!({"place": place.as_ref().map(ToString::to_string), "text": text})).collect()
        };
        let (ok, differences, unknown) = (differences.is_empty(), listed(&differences), listed(&unknown));
        writeln!(
            out,
            "{:#}",
            json!({"ok": ok, "workloads": count, "differences": differences, "not_compared": unknown})
        )?;
    } else {
        notes.iter().try_for_each(|note| writeln!(out, "{note}"))?;
        writeln!(
            out,
            "Workloads: {count}. Differences: {}. Not compared: {}.",
            differences.len(),
            unknown.len()
        )?;
    }
    Ok(if differences.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

//! `tcx attest`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use tcx_client::{
    Identity,
    attest::{Expectation, attest},
};
use tcx_pki::{Digest, Name};

use crate::{
    checklist,
    hosts::{self, Survey},
};

#[derive(clap::Args)]
pub struct Command {
    /// Its name in the local Docker, its id, or the beginning of its id
    container: String,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
    /// The owner that the VM must be bound to [default: you]
    #[arg(long, value_name = "NAME")]
    owner: Option<Name>,
    /// The grant that it must be bound to [default: any of that owner's]
    #[arg(long, value_name = "ID")]
    grant: Option<String>,
    /// The sealed image that it must run, as `tcx image seal` printed it
    #[arg(long, value_name = "ID")]
    image: Option<Digest>,
}

pub async fn run(command: Command, identity: &Identity) -> Result<ExitCode> {
    command.grant.as_deref().map(tcx_policy::check_id_prefix).transpose()?;
    let deploy = identity.deploy().await?;
    let route = Survey::of(hosts::all(identity, &deploy).await?).await.find(&command.container).await?;
    let expected = Expectation {
        owner: command.owner.unwrap_or_else(|| identity.name.clone()),
        grant: command.grant,
        image: command.image,
    };
    let report = attest(route.dial(true).await?, identity, &deploy, &expected).await?;

    let mut out = io::stdout();
    if command.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        checklist::write(&mut out, &report.checks)?;
        writeln!(out, "{}", report.verdict)?;
    }
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

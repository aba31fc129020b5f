//! `tcx attest`.

mod every;

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use tcx_client::{Identity, attest::Report};
use tcx_pki::Name;

use crate::{checklist, expected::Expected, target::Target};

#[derive(clap::Args)]
#[command(after_help = "With --grant and no target, it verifies every pod and container of that grant.")]
pub struct Command {
    #[arg(help = Target::HELP, required_unless_present = "grant")]
    target: Option<Target>,
    /// Print the verdict as JSON
    #[arg(long)]
    json: bool,
    /// The owner that the VM must be bound to [default: you]
    #[arg(long, value_name = "NAME")]
    owner: Option<Name>,
    /// Where in the cluster to look for a grant's pods [default: everywhere, if you may]
    #[arg(short, long, value_name = "NAME", conflicts_with = "target")]
    namespace: Option<Name>,
    #[command(flatten)]
    expected: Expected,
}

pub async fn run(command: Command, identity: &Identity) -> Result<ExitCode> {
    command.expected.check()?;
    let deploy = identity.deploy().await?;
    let owner = command.owner.as_ref().unwrap_or(&identity.name);
    let Some(target) = &command.target else { return every::run(&command, identity, &deploy, owner).await };
    let report =
        command.expected.attest(&target.find(identity, &deploy).await?, identity, &deploy, owner).await?;

    let mut out = io::stdout();
    if command.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        write(&mut out, &report)?;
    }
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn write(out: &mut impl Write, report: &Report) -> io::Result<()> {
    checklist::write(out, &report.checks)?;
    writeln!(out, "{}", report.verdict)
}

//! `tcx attest`.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;
use tcx_client::{
    Deploy, Identity, Route,
    attest::{Expectation, Report, attest},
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
    #[command(flatten)]
    expected: Expected,
}

#[derive(clap::Args)]
pub struct Expected {
    /// The grant that it must be bound to [default: any of that owner's]
    #[arg(long, value_name = "ID")]
    pub grant: Option<String>,
    /// The sealed image that it must run, as `tcx image seal` printed it
    #[arg(long, value_name = "ID")]
    image: Option<Digest>,
}

impl Expected {
    pub async fn attest(
        &self,
        route: &Route,
        identity: &Identity,
        deploy: &Deploy,
        owner: Name,
    ) -> Result<Report> {
        self.grant.as_deref().map(tcx_policy::check_id_prefix).transpose()?;
        let expected = Expectation { owner, grant: self.grant.clone(), image: self.image };
        Ok(attest(route.dial(true).await?, identity, deploy, &expected).await?)
    }
}

pub async fn run(command: Command, identity: &Identity) -> Result<ExitCode> {
    let deploy = identity.deploy().await?;
    let found = Survey::of(hosts::all(identity, &deploy).await?).await.find(&command.container).await?;
    let owner = command.owner.unwrap_or_else(|| identity.name.clone());
    let report = command.expected.attest(&found.route, identity, &deploy, owner).await?;

    let mut out = io::stdout();
    if command.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        checklist::write(&mut out, &report.checks)?;
        writeln!(out, "{}", report.verdict)?;
    }
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

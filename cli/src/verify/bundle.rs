//! `tcx verify`, for the bundle that an application got from its agent.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use tcx_client::{
    Identity,
    attest::{Expectation, Report},
};
use tcx_evidence::{Check, Outcome, Statement};
use tcx_pki::{Code, Digest, Name};

use super::Command;
use crate::checklist;

const HEADING: &str = "A bundle from a container's socket";

#[derive(clap::Args, Default, PartialEq)]
pub struct Options {
    /// The whole id of the domain that it must be of [default: yours]
    #[arg(long, value_name = "ID", help_heading = HEADING)]
    domain: Option<Digest>,
    /// The owner that the VM must be bound to [default: you]
    #[arg(long, value_name = "NAME", help_heading = HEADING)]
    owner: Option<Name>,
    /// The grant that it must be bound to [default: any of that owner's]
    #[arg(long, value_name = "ID", help_heading = HEADING)]
    grant: Option<String>,
    /// A sealed image that it must run
    #[arg(long, value_name = "ID", help_heading = HEADING)]
    image: Option<Digest>,
}

pub fn run(
    command: &Command,
    statement: &Statement,
    identity: tcx_pki::Result<Identity>,
) -> Result<ExitCode> {
    ensure!(
        !command.has_own_acceptance(),
        "a bundle is judged by its domain's own collateral and rules; leave out the options for a bare report"
    );
    let Options { domain, owner, grant, image } = &command.bundle;
    let identity = || identity.as_ref().ok().context("you are in no domain here; give --domain and --owner");
    let domain = domain.map_or_else(|| identity().map(|own| own.credential.domain.id()), Ok)?;
    let owner = owner.clone().map_or_else(|| identity().map(|own| own.name.clone()), Ok)?;
    let expected = Expectation { owner, grant: grant.clone(), image: *image };
    let now = command.at.unwrap_or_else(|| SystemTime::now().into());

    let mut report = Report::of_statement(statement, domain, &expected, now);
    if let Some(measurement) = report.measurement {
        for (name, result) in command.required(&measurement.0, &statement.data)? {
            report.add(Check::new(name, result));
        }
        if command.report_data.is_none() {
            let detail =
                format!("{}; give --report-data, or this may be a replay", hex::encode(statement.data));
            report.add(Check { name: "report_data", result: Outcome::Info, detail, code: None });
        }
    }
    let mut out = io::stdout();
    if command.json {
        writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?;
    } else {
        checklist::write(&mut out, &report.checks)?;
        writeln!(out, "{}", report.verdict)?;
    }
    let is_old = |check: &Check| matches!(check.code, Some(Code::InvalidRootVm | Code::ExpiredCertificate));
    if let (Ok(made), true) = (statement.made.parse::<tcx_pki::Time>(), report.checks.iter().any(is_old)) {
        eprintln!(
            "tcx: a bundle is good for ten minutes; `--at {made}` judges it when it claims to have been made"
        );
    }
    Ok(if report.ok { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

//! `tcx doctor`.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, Result};
use serde::Deserialize;
use tcx_evidence::{Outcome, Platform};
use tcx_hardware::{Machine, QuoteService, State, Tools};

use crate::checklist;

#[derive(clap::Args)]
pub struct Command {
    /// The Host Service's configuration, which names QEMU and the guests [default: /etc/tcx/host.toml, if it exists]
    #[arg(long, value_name = "FILE", env = "TCX_HOST_CONFIG")]
    config: Option<PathBuf>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
    /// Print only the best platform that the hardware and kernel allow: snp, tdx or sim
    #[arg(long, conflicts_with = "json")]
    print_platform: bool,
}

/// The Host Service checks the whole file.
#[derive(Default, Deserialize)]
struct Config {
    qemu: Option<PathBuf>,
    vsock_backend: Option<PathBuf>,
    guests: Option<PathBuf>,
    quote_service: Option<QuoteService>,
}

pub fn run(command: &Command) -> Result<ExitCode> {
    let (machine, mut out) = (Machine::this(), io::stdout());
    if command.print_platform {
        writeln!(out, "{}", machine.platform().unwrap_or(Platform::Sim))?;
        return Ok(ExitCode::SUCCESS);
    }
    let (platform, findings) = machine.examine(&tools(command.config.clone())?);
    let is_ready = findings.iter().all(|finding| finding.state != State::Missing);
    if command.json {
        writeln!(
            out,
            "{:#}",
            serde_json::json!({"ok": is_ready, "platform": platform, "findings": findings})
        )?;
    } else {
        for finding in &findings {
            let outcome = match finding.state {
                State::Ok => Outcome::Pass,
                State::Unknown => Outcome::Info,
                State::Missing => Outcome::Fail,
            };
            checklist::line(&mut out, outcome, finding.name, &finding.detail)?;
            if !finding.cure.is_empty() {
                writeln!(out, "{:20}cure: {}", "", finding.cure)?;
            }
        }
        match is_ready {
            true => writeln!(out, "This host is ready for {}.", platform.describe())?,
            false => writeln!(
                out,
                "This host is NOT ready for {}. For development there is {}.",
                platform.describe(),
                Platform::Sim.describe()
            )?,
        }
    }
    Ok(if is_ready { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub fn tools(config: Option<PathBuf>) -> Result<Tools> {
    let path = config.or_else(|| Some("/etc/tcx/host.toml".into()).filter(|path: &PathBuf| path.exists()));
    let read = |path: PathBuf| {
        let config = fs::read_to_string(&path)
            .map_err(anyhow::Error::from)
            .and_then(|text| Ok(toml::from_str::<Config>(&text)?));
        config.with_context(|| format!("cannot read {}", path.display()))
    };
    let config = path.map(read).transpose()?.unwrap_or_default();
    Ok(Tools {
        qemu: config.qemu.unwrap_or_else(|| tcx_installed::helper("qemu-system-x86_64")),
        vsock_backend: config.vsock_backend.unwrap_or_else(|| tcx_installed::helper("vhost-device-vsock")),
        guests: config.guests.unwrap_or_else(tcx_installed::guests),
        quote_service: config.quote_service.unwrap_or_default(),
    })
}

//! The Host Service: QEMU processes, disks and relays. `docs/host.md` describes it.

mod api;
mod cgroup;
mod check;
mod collateral;
mod config;
mod deploy;
mod domains;
mod enrol;
mod error;
mod failures;
mod fleet;
mod guest_api;
mod host;
mod monitor;
mod platform;
mod pool;
mod process;
mod proxy;
mod qemu;
mod quota;
mod report;
mod root_vm;
mod serve;
mod show;
mod sim;
mod socket;
mod starts;
mod tap;
mod tenants;
mod user;
mod vm;
mod volumes;
mod vsock;
mod watchdog;

use std::{path::PathBuf, process::ExitCode, time::Duration};

use clap::{Parser, Subcommand};
use tcx_pki::Result;

use crate::{config::Config, error::During};

const EXAMPLES: &[&str] = &[
    "tcx-host enrol - <token",
    "tcx-host domain add - <token",
    "tcx-host domain ls",
    "tcx-host domain rm 3f9c0a1b22de",
    "tcx-host serve",
    "tcx-host check ready --wait 2m",
    "tcx-host report >report.txt",
    "tcx-host renew",
    "tcx-host pool",
    "tcx-host starts --json",
    "tcx-host proxy 0123456789ab --in 0.0.0.0:443=8443 --allow-from 10.0.0.0/8 --out 3128 --allow-to api.example:443",
];

/// Runs the confidential VMs of one host.
#[derive(Parser)]
#[command(name = "tcx-host", version)]
struct Arguments {
    /// The configuration file.
    #[arg(long, global = true, value_name = "FILE", env = "TCX_HOST_CONFIG", default_value = config::DEFAULT_PATH)]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Join a domain, with a host token from its Deploy Service.
    #[command(alias = "enroll")]
    Enrol(enrol::Joining),
    /// Be in several domains at once.
    #[command(subcommand)]
    Domain(enrol::Command),
    /// Keep a Root VM alive, and start VMs for the shim.
    Serve,
    /// Succeed if something is true of this host, and otherwise say why not.
    Check {
        condition: check::Condition,
        /// Wait this long for it, unless the domain refuses the host
        #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = humantime::parse_duration)]
        wait: Duration,
    },
    /// Gather what failed boots left, and what this machine has. It holds no secret.
    Report(show::Arguments),
    /// Get new certificates, after the domain has rotated its intermediates.
    Renew,
    /// Show the warm pool: how many VMs are ready, and how many starts found one.
    Pool(show::Arguments),
    /// Show where the time of each of the latest starts went, in milliseconds.
    Starts(show::Arguments),
    /// Forward TCP to and from a VM that has no network, without ending TLS.
    Proxy(proxy::Arguments),
    #[command(name = sim::SUBCOMMAND, hide = true)]
    SecurityProcessor(sim::Arguments),
}

fn main() -> ExitCode {
    match run(tcx_help::parse(EXAMPLES)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(refusal) => {
            eprintln!("tcx-host: {refusal}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: Arguments) -> Result<()> {
    let runtime =
        |mut builder: tokio::runtime::Builder| builder.enable_all().build().during("start the runtime");
    let single = || runtime(tokio::runtime::Builder::new_current_thread());
    match arguments.command {
        Command::Enrol(joining) => {
            single()?.block_on(enrol::enrol(&Config::load(&arguments.config)?, joining))
        }
        Command::Domain(command) => {
            single()?.block_on(enrol::run(&Config::load(&arguments.config)?, command))
        }
        Command::Serve => {
            let config = Config::load(&arguments.config)?;
            config.log.start();
            runtime(tokio::runtime::Builder::new_multi_thread())?.block_on(serve::serve(config))
        }
        Command::Check { condition, wait } => {
            single()?.block_on(check::run(&Config::load(&arguments.config)?, condition, wait))
        }
        Command::Report(show) => single()?.block_on(report::run(&arguments.config, show)),
        Command::Renew => single()?.block_on(enrol::renew(&Config::load(&arguments.config)?)),
        Command::Pool(show) => single()?.block_on(show::pool(&Config::load(&arguments.config)?, show)),
        Command::Starts(show) => single()?.block_on(show::starts(&Config::load(&arguments.config)?, show)),
        Command::Proxy(proxy) => {
            let config = Config::load(&arguments.config)?;
            config.log.start();
            tcx_daemon::allow_many_files()?;
            single()?.block_on(proxy::run(&config, proxy))
        }
        Command::SecurityProcessor(arguments) => single()?.block_on(sim::run(arguments)),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_command_has_an_example_that_it_takes() {
        assert_eq!(tcx_help::faults::<super::Arguments>(super::EXAMPLES), [""; 0]);
    }
}

//! The Host Service: QEMU processes, disks and relays. `docs/host.md` describes it.

mod api;
mod cgroup;
mod collateral;
mod config;
mod deploy;
mod error;
mod fleet;
mod guest_api;
mod host;
mod platform;
mod pool;
mod process;
mod proxy;
mod qemu;
mod quota;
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

use std::{path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};
use tcx_pki::Result;

use crate::{config::Config, error::During};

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
    Enrol { token: String },
    /// Keep a Root VM alive, and start VMs for the shim.
    Serve,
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
    match run(Arguments::parse()) {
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
    let log = || tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    match arguments.command {
        Command::Enrol { token } => {
            single()?.block_on(host::enrol(&Config::load(&arguments.config)?, &token.parse()?))
        }
        Command::Serve => {
            log();
            runtime(tokio::runtime::Builder::new_multi_thread())?
                .block_on(serve::serve(Config::load(&arguments.config)?))
        }
        Command::Pool(show) => single()?.block_on(show::pool(&Config::load(&arguments.config)?, show)),
        Command::Starts(show) => single()?.block_on(show::starts(&Config::load(&arguments.config)?, show)),
        Command::Proxy(proxy) => {
            log();
            serve::allow_many_files()?;
            single()?.block_on(proxy::run(&Config::load(&arguments.config)?, proxy))
        }
        Command::SecurityProcessor(arguments) => single()?.block_on(sim::run(arguments)),
    }
}

//! The containerd shim `io.containerd.tcx.v2`: containerd's task API in, agent calls out.
//! `docs/docker.md` describes what a user sees.

mod bootstrap;
mod cgroup;
mod config;
mod container;
mod copies;
mod disk;
mod error;
mod events;
mod holder;
mod hooks;
mod image;
mod network;
mod persistent;
mod process;
mod remote;
mod sandbox;
mod service;
mod shares;
mod spec;
mod stdio;
mod vm;
mod volumes;

use anyhow::{Result, bail};

const RUNTIME: &str = "io.containerd.tcx.v2";

fn main() {
    let outcome = run();
    if let Err(error) = &outcome {
        eprintln!("{RUNTIME}: {error:#}");
    }
    std::process::exit(outcome.is_err().into());
}

fn run() -> Result<()> {
    let flags = containerd_shim::parse(&std::env::args_os().skip(1).collect::<Vec<_>>())?;
    match flags.action.as_str() {
        _ if flags.version => {
            println!("containerd-shim-tcx-v2 {}", env!("CARGO_PKG_VERSION"));
            Ok(())
        }
        _ if flags.info => bootstrap::info(),
        "start" => bootstrap::start(&flags),
        "delete" => block_on(bootstrap::delete(&flags)),
        bootstrap::SERVE => block_on(bootstrap::serve(&flags)),
        holder::HOLD => holder::hold(),
        _ => bail!("containerd runs this program; use `docker run --runtime tcx`"),
    }
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A conversion that nobody needs any more must not keep the process alive.
    runtime.shutdown_background();
    outcome
}

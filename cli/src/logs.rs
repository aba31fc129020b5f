//! `tcx logs`.

mod live;
mod sealed;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use tcx_client::Login;

use crate::console::{Choice, Console};

#[derive(clap::Args)]
#[command(
    after_help = "Exit status, for the host's log: 0 if it is whole, 3 if it only lacks its end, and 1 if it was changed."
)]
pub struct Command {
    /// A running container, or NAMESPACE/POD. Or the host's log, from its first line: a file, or - for
    /// standard input
    #[arg(value_name = "TARGET|FILE")]
    source: PathBuf,
    /// Go on to the end of a running container's output
    #[arg(short, long, conflicts_with = "running")]
    follow: bool,
    /// The container is still running: do not expect the end of the host's log
    #[arg(long)]
    running: bool,
    /// Say which VM and container wrote each run of the host's log
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    choice: Choice,
}

pub async fn run(command: &Command, login: tcx_pki::Result<Login>) -> Result<ExitCode> {
    let source = &command.source;
    let is_file = command.running || (!command.follow && source.exists() && !source.is_dir());
    let Some(name) = source.to_str().filter(|_| !is_file && !is_written_as_a_path(source)) else {
        ensure!(
            !command.follow,
            "--follow is for a container or a pod; the host's log is read to its end anyway"
        );
        return sealed::run(command, &login?);
    };
    let open =
        async { Console::open(&name.parse()?, login.map(Login::into_identity), &command.choice).await };
    let console = match command.follow {
        true => open.await?,
        false => {
            open.await.with_context(|| format!("there is no file {name}, and as a container or a pod"))?
        }
    };
    live::run(&console, command.follow).await?;
    Ok(ExitCode::SUCCESS)
}

fn is_written_as_a_path(source: &Path) -> bool {
    source == Path::new("-") || source.to_string_lossy().starts_with(['/', '.'])
}

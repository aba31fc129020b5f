//! `tcx exec`.

use std::{
    env,
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, ensure};
use futures_util::future::select_all;
use tcx_client::Identity;
use tcx_policy::ContainerRequest;
use tcx_transport::deadline;
use tokio::{
    io::{AsyncWrite, DuplexStream, copy, duplex},
    signal::unix::{SignalKind, signal},
};

use crate::{
    console::{Choice, Console},
    process::Process,
    target::Target,
    terminal::{self, Raw},
};

const BUFFER: usize = 64 * 1024;
const DELETE_TIMEOUT: Duration = Duration::from_secs(10);
const ENDING_SIGNALS: [SignalKind; 4] =
    [SignalKind::hangup(), SignalKind::interrupt(), SignalKind::quit(), SignalKind::terminate()];

#[derive(clap::Args)]
#[command(after_help = "The exit status is the command's. If tcx is interrupted, the command is killed.")]
pub struct Command {
    #[arg(help = Target::HELP)]
    target: Target,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,
    /// Pass standard input on
    #[arg(short, long)]
    interactive: bool,
    /// Give it a terminal
    #[arg(short, long)]
    tty: bool,
    /// Names or numbers [default: the container's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// Set a variable. NAME alone takes its value from your environment
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<String>,
    /// The working directory [default: the container's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    #[command(flatten)]
    choice: Choice,
}

fn variable(text: &str) -> Result<String, String> {
    match text.find('=') {
        Some(0) => Err("it has no name".into()),
        Some(_) => Ok(text.into()),
        None => env::var(text)
            .map(|value| format!("{text}={value}"))
            .map_err(|e| format!("{e}; set it, or write NAME=VALUE")),
    }
}

pub async fn run(command: Command, identity: tcx_pki::Result<Identity>) -> Result<ExitCode> {
    let Command { target, command, interactive, tty, user, env, workdir, choice } = command;
    ensure!(
        !(interactive && tty) || io::stdin().is_terminal(),
        "standard input is not a terminal; leave out -t"
    );
    ensure!(workdir.as_ref().is_none_or(|path| path.starts_with('/')), "--workdir must begin with '/'");
    let request = ContainerRequest {
        args: command,
        env: tty.then(|| "TERM=xterm".into()).into_iter().chain(env).collect(),
        user,
        working_dir: workdir,
        stdin: interactive,
        terminal: tty,
        ..ContainerRequest::default()
    };
    let process = Process::new(&Console::open(&target, identity, &choice).await?);

    let interrupted = interruption()?;
    let status = tokio::select! {
        status = drive(&process, &request) => status,
        number = interrupted => Ok(128 + number.unsigned_abs()),
    };
    if let Err(refusal) = deadline(DELETE_TIMEOUT, "the VM", process.delete()).await
        && status.is_ok()
    {
        eprintln!("tcx: the command may not have been cleared away: {refusal}");
    }
    Ok(u8::try_from(status?).unwrap_or(u8::MAX).into())
}

/// Catches the signals that would end this program, and waits for the first one's number.
pub fn interruption() -> io::Result<impl Future<Output = i32>> {
    let waits = ENDING_SIGNALS.into_iter().map(|kind| {
        let mut arrivals = signal(kind)?;
        Ok(Box::pin(async move {
            arrivals.recv().await;
            kind.as_raw_value()
        }))
    });
    let first = select_all(waits.collect::<io::Result<Vec<_>>>()?);
    Ok(async { first.await.0 })
}

async fn drive(process: &Process, request: &ContainerRequest) -> Result<u32> {
    let mut resizes = signal(SignalKind::window_change())?;
    let resize = async || {
        if let Some((rows, columns)) = terminal::size().filter(|_| request.terminal) {
            // It fails only if the process or its VM has ended, which `attach` reports.
            let _ = process.resize(rows, columns).await;
        }
    };
    process.start(request, false).await?;
    resize().await;
    let follow_size = async {
        while resizes.recv().await.is_some() {
            resize().await;
        }
        std::future::pending().await
    };

    let _raw = (request.stdin && request.terminal).then(Raw::enter).transpose()?;
    let ((stdout, its_stdout), (stderr, its_stderr)) = (duplex(BUFFER), duplex(BUFFER));
    let finish = async {
        let attached = process.attach(request.stdin.then(terminal::stdin), its_stdout, its_stderr);
        Ok(tokio::try_join!(attached, pass(stdout, tokio::io::stdout()), pass(stderr, tokio::io::stderr()))?
            .0)
    };
    tokio::select! { never = follow_size => never, status = finish => status }
}

/// A stream discards what cannot be written. This fails instead, so that `tcx exec … | head` ends.
async fn pass(mut from: DuplexStream, mut to: impl AsyncWrite + Unpin) -> Result<u64> {
    Ok(copy(&mut from, &mut to).await?)
}

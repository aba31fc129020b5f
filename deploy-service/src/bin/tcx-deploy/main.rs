//! `tcx-deploy`: the service, and its operator's commands. `docs/domain.md` describes them.

mod accept;

use std::{
    fs::DirBuilder,
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use clap::{Parser, Subcommand};
use tcx_deploy::{MasterKey, Member, Service, store::Sqlite};
use tcx_hardware::release::Values;
use tcx_pki::Name;
use tokio::signal::unix::{SignalKind, signal};

const SIM_WARNING: &str = "This domain accepts simulated evidence (simulated: not confidential): any of its hosts can take any granted key.";

/// The Deploy Service: a domain's certificate authority, hosts, grants and keys
#[derive(Parser)]
#[command(name = "tcx-deploy", version)]
struct Arguments {
    /// The directory of the domain's database
    #[arg(
        long,
        global = true,
        value_name = "DIR",
        env = "TCX_DEPLOY_STATE",
        default_value = "/var/lib/tcx-deploy"
    )]
    state: PathBuf,
    /// The key that encrypts the database's secrets [default: DIR/master.key]
    #[arg(long, global = true, value_name = "FILE", env = "TCX_DEPLOY_MASTER_KEY")]
    master_key: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create a domain, and print its id
    Init {
        /// Where hosts and owners will reach this service
        #[arg(long, value_name = "HOST:PORT")]
        address: String,
        /// Accept simulated evidence, which anyone can make: for development only
        #[arg(long)]
        allow_sim: bool,
    },
    /// Answer hosts and owners
    Serve {
        /// [default: 0.0.0.0, on the port of the domain's address]
        #[arg(long, value_name = "IP:PORT")]
        listen: Option<String>,
        /// How long a Root VM's certificate lasts, and with it those of its host's VMs [default: 24h]
        #[arg(long, value_name = "DURATION", env = "TCX_DEPLOY_CERTIFICATE_LIFETIME", value_parser = lifetime)]
        certificate_lifetime: Option<Duration>,
    },
    /// Print a token that enrols one owner or one host
    Token {
        member: Member,
        name: Name,
        /// How long the token can be used
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
        expires: Duration,
    },
    /// The guest images that the domain accepts
    #[command(subcommand)]
    Reference(ReferenceCommand),
    /// Show or change which genuine platforms are good enough
    Accept(accept::Command),
    /// The enrolled hosts
    #[command(subcommand)]
    Host(HostCommand),
    /// Print the audit log, oldest first
    Audit {
        /// One JSON object for each line
        #[arg(long)]
        json: bool,
    },
}

#[derive(Subcommand)]
enum ReferenceCommand {
    /// Accept a release beside the others, and print its name
    Add {
        /// The release's directory, or what `tcx measure` printed of it; - for standard input
        #[arg(value_name = "PATH")]
        release: PathBuf,
    },
    /// List the accepted measurements
    #[command(alias = "list")]
    Ls,
    /// Refuse new VMs of a release
    #[command(alias = "remove")]
    Rm { release: String },
}

#[derive(Subcommand)]
enum HostCommand {
    /// List the hosts
    #[command(alias = "list")]
    Ls,
    /// Refuse a host's chip, for good
    Revoke { name: Name },
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::FAILURE
        }
        Err(error) => {
            eprintln!("tcx-deploy: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: Arguments) -> Result<()> {
    let mut service = arguments.service()?;
    let mut out = io::stdout();
    match arguments.command {
        Command::Init { allow_sim, .. } => {
            if allow_sim {
                eprintln!("{SIM_WARNING}");
            }
            writeln!(out, "{}", service.domain().id())?;
        }
        Command::Serve { listen, certificate_lifetime } => {
            service.lifetimes.root_vm = certificate_lifetime.unwrap_or(service.lifetimes.root_vm);
            tokio::runtime::Runtime::new()?.block_on(serve(service, listen))?
        }
        Command::Token { member, name, expires } => {
            writeln!(out, "{}", *service.token(member, name, expires)?.expose())?
        }
        Command::Reference(ReferenceCommand::Add { release }) => {
            writeln!(out, "{}", service.add_references(&values(&release)?.references())?)?
        }
        Command::Reference(ReferenceCommand::Ls) => {
            for row in service.references()? {
                let reference = row.reference;
                writeln!(
                    out,
                    "{}\t{}\t{}\t{}",
                    row.release,
                    reference.role,
                    reference.measurement,
                    reference.platform.describe()
                )?;
            }
        }
        Command::Reference(ReferenceCommand::Rm { release }) => {
            for other in service.remove_references(&release)? {
                eprintln!(
                    "tcx-deploy: warning: some of its values are still accepted, as part of release {other}"
                );
            }
        }
        Command::Host(HostCommand::Ls) => {
            for host in service.hosts()? {
                let state = if host.revoked { "revoked" } else { "enrolled" };
                writeln!(
                    out,
                    "{}\t{state}\t{:.32}\t{}",
                    host.name,
                    host.chip.as_deref().unwrap_or("-"),
                    host.address
                )?;
            }
        }
        Command::Host(HostCommand::Revoke { name }) => service.revoke_host(&name)?,
        Command::Accept(command) => accept::run(command, &service, &mut out)?,
        Command::Audit { json } => audit(&service, json, &mut out)?,
    }
    Ok(())
}

impl Arguments {
    fn service(&self) -> Result<Service> {
        let database = self.state.join("deploy.db");
        let master = self.master_key.clone().unwrap_or_else(|| self.state.join("master.key"));
        let (clock, state) = (Arc::new(SystemTime::now), self.state.display());
        if let Command::Init { address, allow_sim } = &self.command {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.state)
                .with_context(|| format!("cannot create {state}; choose another --state"))?;
            let store = Arc::new(Sqlite::create(&database)?);
            return Ok(Service::create(
                store,
                MasterKey::read_or_create(&master)?,
                clock,
                address,
                *allow_sim,
            )?);
        }
        let exists = database.try_exists().with_context(|| format!("cannot read {state}"))?;
        ensure!(
            exists,
            "there is no domain in {state}; create one with `tcx-deploy init`, or name another --state"
        );
        Ok(Service::open(Arc::new(Sqlite::open(&database)?), MasterKey::read(&master)?, clock)?)
    }
}

fn lifetime(text: &str) -> Result<Duration> {
    let lifetime = humantime::parse_duration(text)?;
    ensure!(
        (Duration::from_secs(10)..=Duration::from_secs(30 * 24 * 3600)).contains(&lifetime),
        "choose from 10s, which leaves time to renew, to 30d"
    );
    Ok(lifetime)
}

fn values(path: &Path) -> Result<Values> {
    if path.is_dir() {
        return Ok(Values::measure(path, None)?);
    }
    let text =
        if path == Path::new("-") { io::read_to_string(io::stdin()) } else { std::fs::read_to_string(path) };
    Ok(Values::parse(text.with_context(|| format!("cannot read {}", path.display()))?.as_bytes())?)
}

async fn serve(service: Service, listen: Option<String>) -> Result<()> {
    tracing_subscriber::fmt().with_writer(io::stderr).with_target(false).init();
    let settings = service.settings()?;
    let listen = listen
        .unwrap_or_else(|| format!("0.0.0.0:{}", settings.address.rsplit(':').next().unwrap_or_default()));
    let listener =
        tokio::net::TcpListener::bind(&listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tracing::info!("serving domain {} on {listen}", service.domain().id());
    if settings.acceptance.simulator_root.is_some() {
        tracing::warn!("{SIM_WARNING}");
    }
    tokio::select! { () = service.listen(listener) => {}, _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    Ok(())
}

fn audit(service: &Service, json: bool, out: &mut impl Write) -> Result<()> {
    let mut after = 0;
    loop {
        let page = service.events(after)?;
        let Some((last, _)) = page.last() else { return Ok(()) };
        after = *last;
        for (number, event) in page {
            if json {
                let line = serde_json::json!({"number": number, "time": event.time.to_string(), "kind": event.kind, "actor": event.actor, "detail": event.detail});
                writeln!(out, "{line}")?;
            } else {
                writeln!(out, "{number}\t{}\t{}\t{}\t{}", event.time, event.kind, event.actor, event.detail)?;
            }
        }
    }
}

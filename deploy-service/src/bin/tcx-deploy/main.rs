//! `tcx-deploy`: the service, and its operator's commands. `docs/domain.md` describes them.

mod accept;
mod ca;
mod config;
mod effects;
mod reference;
mod serve;

use std::{
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Result, bail};
use clap::{Parser, Subcommand};
use tcx_deploy::{Founding, Member, Service};
use tcx_pki::{Digest, Name};

use crate::config::Config;

const SIM_WARNING: &str = "This domain accepts simulated evidence (simulated: not confidential): any of its hosts can take any granted key.";

const AFTER_RESTORE: &str = "It knows nothing that happened later, and releases no key yet. Start the service, and then:
  1. Stop every replica that still has the old database.
  2. Repeat each later `host revoke`, `reference rm` and `accept`.
  3. Have the owners repeat their later revocations, changes of secrets and resizes of volumes. `tcx audit` shows each where its log ends.
  4. Run `tcx-deploy confirm-restore`.
Tokens are gone, and each volume needs `tcx volume accept-rollback`. \"Backups\" in the manual says what else is forgotten.";

const EXAMPLES: &[&str] = &[
    "tcx-deploy init --address deploy.example:7443",
    "tcx-deploy reference add /usr/share/tcx/guests",
    "tcx-deploy serve",
    "tcx-deploy token owner alice",
    "tcx-deploy token host rack1 --count 50 --expires 2h",
    "tcx-deploy reference ls",
    "tcx-deploy reference rm --dry-run 5d41402abc4b",
    "tcx-deploy accept --dry-run --floor Milan:snp=24,microcode=213",
    "tcx-deploy host ls --json",
    "tcx-deploy host revoke rack1",
    "tcx-deploy audit --json",
    "tcx-deploy backup /backups/monday",
    "tcx-deploy restore /backups/monday --master-key /keys/master.key",
    "tcx-deploy confirm-restore",
    "tcx-deploy status --json",
    "tcx-deploy ca export /media/usb/root.key",
    "tcx-deploy ca rotate --root-key /media/usb/root.key",
    "tcx-deploy ca retire",
    "tcx-deploy owner set-key alice 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08",
];

/// The Deploy Service: a domain's certificate authority, hosts, grants and keys
#[derive(Parser)]
#[command(name = "tcx-deploy", version)]
struct Arguments {
    /// The configuration file, which options override [default: /etc/tcx/deploy.toml, if it exists]
    #[arg(long, global = true, value_name = "FILE", env = "TCX_DEPLOY_CONFIG")]
    config: Option<PathBuf>,
    /// The directory of the domain's database [default: /var/lib/tcx-deploy]
    #[arg(long, global = true, value_name = "DIR", env = "TCX_DEPLOY_STATE")]
    state: Option<PathBuf>,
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
        /// Write the root key to this new file, and never to the database
        #[arg(long, value_name = "FILE")]
        root_key: Option<PathBuf>,
        /// This machine is also the domain's host, as with `tcx up`. Every verdict will say so
        #[arg(long)]
        on_one_machine: bool,
    },
    /// Show the domain's id and address, and how its certificate authority stands
    Status {
        /// Print a JSON object
        #[arg(long)]
        json: bool,
    },
    /// The root key and the intermediates
    #[command(subcommand)]
    Ca(ca::Command),
    /// Answer hosts and owners
    Serve {
        /// [default: 0.0.0.0, on the port of the domain's address]
        #[arg(long, value_name = "IP:PORT")]
        listen: Option<String>,
        /// How long a Root VM's certificate lasts, and with it those of its host's VMs [default: 24h]
        #[arg(long, value_name = "DURATION", env = "TCX_DEPLOY_CERTIFICATE_LIFETIME", value_parser = lifetime)]
        certificate_lifetime: Option<Duration>,
    },
    /// Print a token that enrols one owner, one host, or several hosts
    Token {
        member: Member,
        name: Name,
        /// How long the token can be used
        #[arg(long, value_name = "DURATION", default_value = "24h", value_parser = humantime::parse_duration)]
        expires: Duration,
        /// Enrol up to this many hosts, each as NAME.ITS-OWN. It replaces NAME's last such token; 0 only withdraws that
        #[arg(long, value_name = "N")]
        count: Option<u32>,
    },
    /// The guest images that the domain accepts
    #[command(subcommand)]
    Reference(reference::Command),
    /// Show or change which genuine platforms are good enough
    Accept(accept::Command),
    /// The enrolled hosts
    #[command(subcommand)]
    Host(HostCommand),
    /// The enrolled owners
    #[command(subcommand)]
    Owner(OwnerCommand),
    /// Print the audit log, oldest first
    Audit {
        /// One JSON object for each line
        #[arg(long)]
        json: bool,
    },
    /// Write the domain to a new file, while it is in service
    Backup { file: PathBuf },
    /// Fill an empty database from a backup, and print the domain's id. It releases no key until it is confirmed
    Restore { file: PathBuf },
    /// Put a restored domain into service, once later revocations have been repeated
    ConfirmRestore,
}

#[derive(Subcommand)]
enum HostCommand {
    /// List the hosts
    #[command(alias = "list")]
    Ls {
        /// Print a JSON array, with each host's release, firmware, expiry and last refusal
        #[arg(long)]
        json: bool,
    },
    /// Refuse a host's chip, for good
    Revoke { name: Name },
}

#[derive(Subcommand)]
enum OwnerCommand {
    /// Say which key is an owner's, and retire the one on record: after a restore, or a thief's rotation
    SetKey {
        name: Name,
        /// Its whole id, from the owner's `tcx identity show`
        key: Digest,
    },
}

fn main() -> ExitCode {
    match run(tcx_help::parse(EXAMPLES)) {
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
    let (mut config, mut out) = (Config::load(arguments.config.as_deref())?, io::stdout());
    config.state_dir = arguments.state.unwrap_or(config.state_dir);
    config.master_key = arguments.master_key.or(config.master_key);
    match arguments.command {
        Command::Init { address, allow_sim, root_key, on_one_machine: is_on_one_machine } => {
            let root_key = root_key.as_deref();
            let service =
                config.create(Founding { address: &address, allow_sim, is_on_one_machine, root_key })?;
            root_key.inspect(|file| eprintln!("The root key is in {}. {}", file.display(), ca::KEEP_OFFLINE));
            if allow_sim {
                eprintln!("{SIM_WARNING}");
            }
            writeln!(out, "{}", service.domain().id())?;
        }
        Command::Status { json } => ca::status(&config.open()?, json, &mut out)?,
        Command::Ca(command) => ca::run(command, &config.open()?)?,
        Command::Serve { listen, certificate_lifetime } => {
            config.listen = listen.or(config.listen);
            config.certificate_lifetime = certificate_lifetime.unwrap_or(config.certificate_lifetime);
            tokio::runtime::Runtime::new()?.block_on(serve::run(config.open()?, config))?
        }
        Command::Token { member, name, expires, count: None } => {
            writeln!(out, "{}", *config.open()?.token(member, name, expires)?.expose())?
        }
        Command::Token { member: Member::Owner, .. } => {
            bail!("--count is for hosts; each owner has a token of its own")
        }
        Command::Token { name, expires, count: Some(count), .. } => {
            let token = config.open()?.fleet_token(name, count, expires)?;
            if count > 0 {
                writeln!(out, "{}", *token.expose())?
            }
        }
        Command::Reference(command) => reference::run(command, &config.open()?, &mut out)?,
        Command::Host(HostCommand::Ls { json: true }) => {
            writeln!(out, "{:#}", serde_json::json!(config.open()?.host_states()?))?
        }
        Command::Host(HostCommand::Ls { json: false }) => {
            for host in config.open()?.hosts()? {
                let (state, chip) =
                    (if host.revoked { "revoked" } else { "enrolled" }, host.chip.as_deref().unwrap_or("-"));
                writeln!(out, "{}\t{state}\t{chip:.32}\t{}", host.name, host.address)?;
            }
        }
        Command::Host(HostCommand::Revoke { name }) => config.open()?.revoke_host(&name)?,
        Command::Owner(OwnerCommand::SetKey { name, key }) => config.open()?.set_owner_key(&name, key)?,
        Command::Accept(command) => accept::run(command, &config.open()?, &mut out)?,
        Command::Audit { json } => audit(&config.open()?, json, &mut out)?,
        Command::Backup { file } => {
            config.open()?.back_up(&file)?;
            eprintln!(
                "It opens only with {}, which is not in it. Keep a copy of that elsewhere.",
                config.master_key().display()
            );
        }
        Command::Restore { file } => {
            let service = config.restore(&file)?;
            service.held()?.inspect(|time| eprintln!("The domain is as it was at {time}. {AFTER_RESTORE}"));
            writeln!(out, "{}", service.domain().id())?;
        }
        Command::ConfirmRestore => config.open()?.confirm_restore()?,
    }
    Ok(())
}

fn lifetime(text: &str) -> Result<Duration> {
    config::check_lifetime(humantime::parse_duration(text)?)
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

#[cfg(test)]
mod tests {
    #[test]
    fn every_command_has_an_example_that_it_takes() {
        assert_eq!(tcx_help::faults::<super::Arguments>(super::EXAMPLES), [""; 0]);
    }
}

//! Joining and leaving domains.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use serde_json::json;
use tcx_client::HostIdentity;
use tcx_pki::{Credential, Name, Result, Role, Token, require};

use crate::{
    config::Config,
    domains::{self, Domains},
    error::During,
    host::{identity_dir, private_directory},
    platform::Processor,
    vm::{Record, Vm},
};

const RESTART: &str = "Restart its service, which containers outlive.";

#[derive(clap::Args)]
pub struct Joining {
    /// From `tcx-deploy token host NAME`; with -, it is read from standard input
    token: String,
    /// With a token for several hosts, this one's part of its name [default: the machine's]
    #[arg(long)]
    name: Option<Name>,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Join a further domain, such as another vendor's. It gets a Root VM of its own
    Add(Joining),
    /// List this host's domains, the first one first
    #[command(alias = "list")]
    Ls {
        /// Print a JSON array
        #[arg(long)]
        json: bool,
    },
    /// Leave a further domain. Its owners' volumes stay
    Rm {
        /// At least its first 12 hex digits
        id: String,
    },
}

impl Joining {
    fn token(&self) -> Result<Token> {
        if self.token == "-" {
            io::read_to_string(io::stdin()).during("read the token")?.parse()
        } else {
            require!(
                !Path::new(&self.token).is_file(),
                BadToken,
                "that is a file's name; write `- <{}`",
                self.token
            );
            self.token.parse()
        }
    }

    async fn join(self, config: &Config, token: &Token, dir: &Path) -> Result<()> {
        private_directory(&config.state_dir)?;
        // A token is not spent on a host that could launch nothing.
        Processor::open(config)?;
        let name = self
            .name
            .or_else(|| rustix::system::uname().nodename().to_str().ok()?.to_lowercase().parse().ok());
        let Credential { domain, chain, .. } =
            HostIdentity::enrol_as(token, dir, name.as_ref()).await?.credential;
        println!("This host is enrolled in domain {}.", domain.id().short());
        let given = domain.verify_undated(&chain, Role::Host)?.subject.name;
        if name.is_some_and(|own| given.as_str().ends_with(&format!(".{}", own.as_str().replace('.', "-")))) {
            eprintln!("Its name there is {given}.");
        }
        Ok(())
    }
}

pub async fn enrol(config: &Config, joining: Joining) -> Result<()> {
    let token = joining.token()?;
    let is_further =
        HostIdentity::load(&identity_dir(config)).is_ok_and(|own| own.credential.domain.id() != token.domain);
    let joined = joining.join(config, &token, &identity_dir(config)).await;
    joined.map_err(
        |e| if is_further { e.context("for a further domain, use `tcx-host domain add`") } else { e },
    )
}

/// A domain that fails keeps no other from its turn.
pub async fn renew(config: &Config) -> Result<()> {
    let mut outcome = HostIdentity::renew(&identity_dir(config)).await.map(drop);
    for dir in domains::directories(config).into_iter().filter(|dir| domains::is_joined(dir)) {
        let renewed = HostIdentity::renew(&dir.join("identity")).await;
        outcome = outcome.and(renewed.map(drop).map_err(|e| e.context(dir.display())));
    }
    outcome.map(|()| eprintln!("This host has new certificates. {RESTART}"))
}

pub async fn run(config: &Config, command: Command) -> Result<()> {
    match command {
        Command::Add(joining) => add(config, joining).await,
        Command::Ls { json } => list(&Domains::load(config)?, json),
        Command::Rm { id } => remove(config, &id),
    }
}

async fn add(config: &Config, joining: Joining) -> Result<()> {
    let token = joining.token()?;
    if !domains::is_joined(&config.state_dir) {
        return joining.join(config, &token, &identity_dir(config)).await;
    }
    if Domains::load(config)?.all().iter().any(|domain| domain.id() == token.domain) {
        eprintln!("This host is in domain {} already.", token.domain.short());
        return Ok(());
    }
    joining.join(config, &token, &domains::directory(config, token.domain).join("identity")).await?;
    eprintln!("{RESTART}");
    Ok(())
}

fn list(domains: &Domains, as_json: bool) -> Result<()> {
    let (mut rows, mut text) = (Vec::new(), format!("{:14} {:30} DEPLOY SERVICE", "DOMAIN", "HOST"));
    for domain in domains.all() {
        let name =
            domain.credential.domain.verify_undated(&domain.credential.chain, Role::Host)?.subject.name;
        let address = domain.deploy.address();
        text += &format!("\n{:14} {name:30} {}", domain.id().short(), address.escape_debug());
        rows.push(json!({"domain": domain.id(), "host": name, "address": address}));
    }
    writeln!(io::stdout(), "{}", if as_json { format!("{:#}", json!(rows)) } else { text }).during("print")
}

fn remove(config: &Config, id: &str) -> Result<()> {
    let domains = Domains::load(config)?;
    let domain = domains.named(id)?;
    require!(
        domain.further.is_some(),
        Unsupported,
        "a host cannot leave its first domain; use another state_dir"
    );
    let vms = fs::read_dir(config.vms_dir()).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut running = vms.filter(|dir| Vm::has_container(dir)).filter_map(|dir| Record::load(&dir));
    require!(
        running.all(|record| record.domain != domain.further),
        Unavailable,
        "containers of domain {} still run here; stop them, or delete their pods",
        domain.id().short()
    );
    fs::remove_dir_all(domain.dir.join("identity")).during("remove the domain's identity")?;
    eprintln!("This host has left domain {}. {RESTART}", domain.id().short());
    Ok(())
}

//! `tcx up` and `tcx down`. Each step looks at what is there first, so either can be run again.

mod domain;
mod service;

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tcx_client::HostIdentity;
use tcx_evidence::Platform;
use tcx_hardware::{Machine, State};
use tcx_pki::{Code, Domain, Name, Token};

use self::{domain::OwnDomain, service::Service};
use crate::{doctor, identity::token_text, register, system};

const HOST_CONFIG: &str = "/etc/tcx/host.toml";
/// The account that the packages make for QEMU.
const VM_ACCOUNT: &str = "tcx-vm";

#[derive(clap::Args)]
pub struct Up {
    /// Join the domain of this token, from `tcx-deploy token host NAME`; with -, it is read from standard input
    #[arg(long, value_name = "TOKEN")]
    join: Option<String>,
    /// With a token for several hosts, this one's part of its name [default: the machine's]
    #[arg(long, requires = "join")]
    name: Option<Name>,
    /// Where owners reach this host, for `tcx ps` and `tcx attest`. It listens on that port
    #[arg(long, value_name = "HOST:PORT", requires = "join")]
    address: Option<String>,
    /// Simulate the security processor: not confidential [default: only without --join, where there is no hardware]
    #[arg(long)]
    sim: bool,
}

/// The Host Service checks the whole file.
#[derive(Deserialize)]
#[serde(default)]
struct HostConfig {
    platform: Option<Platform>,
    state_dir: PathBuf,
}

impl Default for HostConfig {
    fn default() -> Self {
        Self { platform: None, state_dir: "/var/lib/tcx".into() }
    }
}

impl HostConfig {
    fn read() -> Result<Option<Self>> {
        let config = system::read(HOST_CONFIG.as_ref())?.map(|text| toml::from_str(&text));
        config.transpose().with_context(|| format!("cannot read {HOST_CONFIG}"))
    }

    /// Unless it is not enrolled.
    fn domain(&self) -> Result<Option<Domain>> {
        let dir = self.state_dir.join("identity");
        let identity = dir.join("identity.json").exists().then(|| HostIdentity::load(&dir));
        Ok(identity.transpose()?.map(|identity| identity.credential.domain))
    }
}

/// `home` is where the owner's identity goes, if that was chosen.
pub fn up(command: Up, home: Option<PathBuf>) -> Result<()> {
    prepare("up")?;
    let token = command.join.clone().map(token_text).transpose()?;
    let wanted = token.as_deref().map(str::parse::<Token>).transpose()?.map(|token| token.domain);
    let host = Service::find("tcx-host")?;
    let found = HostConfig::read()?;
    let enrolled = found.as_ref().map_or_else(|| HostConfig::default().domain(), HostConfig::domain)?;
    if let (Some(enrolled), Some(wanted)) = (&enrolled, wanted) {
        ensure!(
            enrolled.id() == wanted,
            "this host is in domain {}, and the token is of domain {}; to leave the first, run `tcx down` and move away /etc/tcx and /var/lib/tcx",
            enrolled.id().short(),
            wanted.short()
        );
        eprintln!("This host is in that domain already, so the token is not used.");
    }
    let is_alone =
        enrolled.as_ref().map_or(token.is_none(), |domain| domain.is_on_one_machine() && OwnDomain::exists());
    let platform = platform(&command, found.as_ref(), is_alone)?;
    require_tools(platform)?;
    let engines = register::Command::default();
    let engines = register::Plan::new(&engines)?;

    let own = is_alone.then(|| OwnDomain::start(platform)).transpose()?;
    if found.is_none() {
        system::write(HOST_CONFIG.as_ref(), Some(&host_config(&command, platform, is_alone)?))?;
    } else if command.address.is_some() {
        eprintln!(
            "{HOST_CONFIG} exists, and is left as it is: `listen` and `address` there count, and not --address."
        );
    }
    if enrolled.is_none() {
        let token = own.as_ref().map_or(Ok(token.unwrap_or_default()), OwnDomain::host_token)?;
        let name = command.name.iter().flat_map(|name| ["--name", name.as_str()]);
        eprint!("{}", system::run_with(Command::new(&host.program).args(["enrol", "-"]).args(name), &token)?);
    }
    if let Some(Err(error)) = own.map(|own| own.enrol_invoker(home.as_deref())) {
        eprintln!("tcx: warning: you were not made an owner: {error:#}");
    }
    host.start()?;
    let has_no_engine = engines.is_empty();
    engines.carry_out()?;
    host.wait_until(|| match system::run(Command::new(&host.program).args(["check", "ready"])) {
        Err(error) if error.to_string().ends_with(&format!("[{}]", Code::Unavailable)) => Ok(Err(error)),
        answer => answer.map(|_| Ok(())),
    })?;

    eprintln!("tcx is up, on {}.", platform.describe());
    if is_alone {
        eprintln!("{}", Domain::NOT_HIDDEN);
    }
    if has_no_engine {
        eprintln!("There is no Docker or containerd here yet. Install one, and run this again.");
    }
    Ok(())
}

pub fn down() -> Result<()> {
    prepare("down")?;
    if let (Ok(host), true) = (Service::find("tcx-host"), Path::new(HOST_CONFIG).exists()) {
        let drained = system::run(Command::new(&host.program).args(["check", "drained"]));
        drained.context("nothing was changed, as a container that outlasts tcx loses its files")?;
    }
    let engines = register::Command::undoing();
    register::Plan::new(&engines)?.carry_out()?;
    Service::find("tcx-host").iter().try_for_each(Service::stop)?;
    if OwnDomain::exists() {
        Service::find("tcx-deploy")?.stop()?;
    }
    eprintln!("tcx is down. Its keys and data are kept, and `tcx up` brings it back.");
    Ok(())
}

/// The services read the machine's own files, so the commands that are run here must too.
fn prepare(command: &str) -> Result<()> {
    system::require_root(command)?;
    for name in ["TCX_HOST_CONFIG", "TCX_DEPLOY_CONFIG", "TCX_DEPLOY_STATE", "TCX_DEPLOY_MASTER_KEY"] {
        ensure!(
            env::var_os(name).is_none(),
            "{name} is set, and `tcx {command}` works with the files in /etc/tcx; unset it"
        );
    }
    Ok(())
}

fn platform(command: &Up, config: Option<&HostConfig>, is_alone: bool) -> Result<Platform> {
    let hardware = Machine::this().platform().ok();
    if let Some(config) = config {
        ensure!(
            !command.sim || config.platform == Some(Platform::Sim),
            "{HOST_CONFIG} exists, and is not for the simulator; write platform = \"sim\" in it, or leave out --sim"
        );
        return config.platform.or(hardware).with_context(|| {
            format!("this machine has no usable SEV-SNP or TDX; see `tcx doctor`, or write platform = \"sim\" in {HOST_CONFIG}")
        });
    }
    match hardware {
        _ if command.sim => Ok(Platform::Sim),
        Some(hardware) => Ok(hardware),
        None if is_alone => Ok(Platform::Sim),
        None => {
            bail!("this machine has no usable SEV-SNP or TDX; see `tcx doctor`, or for development add --sim")
        }
    }
}

/// The Host Service reports the hardware's own faults.
fn require_tools(platform: Platform) -> Result<()> {
    Machine::this().software(platform, &doctor::tools(None)?).iter().try_for_each(|finding| {
        ensure!(finding.state != State::Missing, "{}; {}", finding.detail, finding.cure);
        Ok(())
    })
}

fn host_config(command: &Up, platform: Platform, is_alone: bool) -> Result<String> {
    let mut config = toml::Table::new();
    if platform == Platform::Sim {
        config.insert("platform".into(), "sim".into());
    }
    if system::Account::named(VM_ACCOUNT).is_some() {
        config.insert("qemu_user".into(), VM_ACCOUNT.into());
    }
    if let Some(address) = command.address.as_deref().or(is_alone.then_some("127.0.0.1:7444")) {
        let port = address.rsplit_once(':').and_then(|(_, port)| port.parse::<u16>().ok());
        let port = port.with_context(|| format!("{address} has no port; write HOST:PORT"))?;
        config.insert(
            "listen".into(),
            if is_alone { address.into() } else { format!("0.0.0.0:{port}").into() },
        );
        config.insert("address".into(), address.into());
    }
    Ok(format!("# The Host Service's settings. The manual's page \"A host\" lists them all.\n{config}"))
}

//! The `tcx` command: what a tenant types.
#![forbid(unsafe_code)]

mod attest;
mod audit;
mod channels;
mod checklist;
mod collateral;
mod console;
mod cp;
mod credential;
mod doctor;
mod domain;
mod examples;
mod exec;
mod expected;
mod files;
mod grant;
mod host;
mod hosts;
mod identity;
mod image;
mod logs;
mod measure;
mod port_forward;
mod process;
mod ps;
mod register;
mod secret;
mod system;
mod table;
mod target;
mod terminal;
mod top;
mod up;
mod verify;
mod volume;

use std::{env, io, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Parser, Subcommand};
use tcx_client::Login;
use tcx_pki::Power;

use crate::examples::EXAMPLES;

/// Confidential containers: seal an image, grant it, and attest what runs
#[derive(Parser)]
#[command(name = "tcx", version)]
struct Arguments {
    /// The directory of your identity [default: ~/.config/tcx]
    #[arg(long, global = true, value_name = "DIR", env = "TCX_HOME")]
    home: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Make this machine a host: of a domain of its own, or with a token, of another's
    Up(up::Up),
    /// Stop this machine's services and take the runtime out of Docker and containerd. The data stay
    Down,
    /// Only tell Docker and containerd about the runtime, as remote mode needs
    Register(register::Command),
    /// Join a domain as an owner
    #[command(alias = "enroll")]
    Enrol {
        /// From `tcx-deploy token owner NAME`; with -, it is read from standard input
        token: String,
    },
    /// Your key and your certificate
    #[command(subcommand)]
    Identity(identity::Command),
    /// Further credentials of yours, for CI and for people, each with only some of your powers
    #[command(subcommand)]
    Credential(credential::Command),
    /// Seal images, and directories
    #[command(subcommand)]
    Image(image::Command),
    /// Let hosts run a sealed image, and print the grant's id
    Grant(Box<grant::Command>),
    /// Keep values at the Deploy Service, for grants to deliver
    #[command(subcommand)]
    Secret(secret::Command),
    /// Keep files from one container to the next, encrypted
    #[command(subcommand)]
    Volume(volume::Command),
    /// Choose the host that runs this machine's containers
    // Its manual page would otherwise be the Host Service's.
    #[command(subcommand, display_name = "tcx-hosts")]
    Host(host::Command),
    /// List running VMs, on their hosts' word
    Ps(ps::Command),
    /// Verify a running container or pod, or all of a grant's, with fresh evidence
    Attest(attest::Command),
    /// Run a command in a container, unseen by its host
    Exec(exec::Command),
    /// Reach the ports of a container or a pod from this machine, unseen by its host
    PortForward(port_forward::Command),
    /// Copy files to or from a running container, unseen by its host
    Cp(cp::Command),
    /// List a running container's processes
    Top(top::Command),
    /// Read a container's output from its VM, or open its sealed log: docker logs CONTAINER | tcx logs -
    Logs(logs::Command),
    /// List a container's channels and wrapped connections, and why the latest failed
    Channels(channels::Channels),
    /// List the names under which your containers take channels
    Names(channels::Names),
    /// Show which of your keys went to which VM, when and under which grant, and what you changed
    Audit(audit::Command),
    /// Look at your domain
    #[command(subcommand)]
    Domain(domain::Command),
    /// Check a service at its URL, with no enrolment; or offline, a saved report, quote or bundle
    Verify(Box<verify::Command>),
    /// Compute a firmware's measurement, or a release's reference values
    Measure(measure::Command),
    /// Fetch AMD's or Intel's collateral, and print it as a bundle
    Collateral(collateral::Command),
    /// Say what this host has and lacks for confidential VMs
    Doctor(doctor::Command),
}

#[tokio::main]
async fn main() -> ExitCode {
    run(tcx_help::parse(EXAMPLES)).await.unwrap_or_else(|error| {
        // Whoever was reading has had enough.
        if error.downcast_ref::<io::Error>().is_none_or(|e| e.kind() != io::ErrorKind::BrokenPipe) {
            eprintln!("tcx: {error:#}");
        }
        ExitCode::FAILURE
    })
}

async fn run(Arguments { home: chosen_home, command }: Arguments) -> Result<ExitCode> {
    let home = chosen_home.clone().unwrap_or_else(default_home);
    let login = || credential::login(&home);
    let identity = || login().map(Login::into_identity);
    match command {
        Command::Up(command) => up::up(command, chosen_home)?,
        Command::Down => up::down()?,
        Command::Register(command) => register::run(&command)?,
        Command::Enrol { token } => identity::enrol(token, &home).await?,
        Command::Identity(command) => identity::run(command, &home).await?,
        Command::Credential(command) => credential::run(command, &login()?).await?,
        Command::Image(command) => image::run(command, &login()?.with(Power::Seal)?.into_identity()).await?,
        Command::Grant(command) => return grant::run(*command, login).await,
        Command::Secret(command) => secret::run(command, &identity()?).await?,
        Command::Volume(command) => volume::run(command, &identity()?).await?,
        Command::Host(command) => host::run(command, &home).await?,
        Command::Ps(command) => return ps::run(command, identity()).await,
        Command::Attest(command) => return attest::run(command, &identity()?).await,
        Command::Exec(command) => return exec::run(command, identity()).await,
        Command::PortForward(command) => port_forward::run(command, identity()).await?,
        Command::Cp(command) => cp::run(command, identity()).await?,
        Command::Top(command) => top::run(command, identity()).await?,
        Command::Logs(command) => return logs::run(&command, login()).await,
        Command::Channels(command) => channels::list(command, identity()).await?,
        Command::Names(command) => channels::names(command, &identity()?).await?,
        Command::Audit(command) => audit::run(command, &identity()?).await?,
        Command::Domain(command) => domain::run(command, &identity()?).await?,
        Command::Verify(command) => return verify::run(&command, identity).await,
        Command::Measure(command) => measure::run(&command)?,
        Command::Collateral(command) => collateral::run(command).await?,
        Command::Doctor(command) => return doctor::run(&command),
    }
    Ok(ExitCode::SUCCESS)
}

fn default_home() -> PathBuf {
    let config = env::var_os("XDG_CONFIG_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let config = config.or_else(|| env::home_dir().map(|home| home.join(".config")));
    config.unwrap_or_else(|| "/.config".into()).join("tcx")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_arguments_are_consistent() {
        super::Arguments::command().debug_assert();
    }

    #[test]
    fn every_command_has_an_example_that_it_takes() {
        assert_eq!(tcx_help::faults::<super::Arguments>(super::EXAMPLES), [""; 0]);
    }
}

//! The domain of a machine that is its own host and owner.

use std::{
    env,
    net::{TcpListener, TcpStream},
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tcx_client::Identity;
use tcx_evidence::{Platform, snp::Product};
use tcx_pki::{Digest, Name};

use super::service::Service;
use crate::{
    doctor,
    system::{self, Account},
};

const CONFIG: &str = "/etc/tcx/deploy.toml";
const DATABASE: &str = "/var/lib/tcx-deploy/deploy.db";
const ADDRESS: &str = "127.0.0.1:7443";

pub struct OwnDomain {
    service: Service,
    id: Digest,
}

/// Of `tcx-deploy status`.
#[derive(Deserialize)]
struct Status {
    domain: Digest,
    address: String,
    on_one_machine: bool,
    held: bool,
}

impl Status {
    fn of(service: &Service) -> Result<Self> {
        Ok(serde_json::from_str(&operate(service, &["status", "--json"])?)?)
    }
}

impl OwnDomain {
    pub fn exists() -> bool {
        Service::find("tcx-deploy")
            .and_then(|service| Status::of(&service))
            .is_ok_and(|status| status.on_one_machine)
    }

    /// Creates it if need be, and has it accept the guests that are installed now.
    pub fn start(platform: Platform) -> Result<Self> {
        let service = Service::find("tcx-deploy")?;
        let status = Status::of(&service).or_else(|error| {
            ensure!(!Path::new(DATABASE).exists() && !Path::new(CONFIG).exists(), error);
            let mut init = vec!["init", "--address", ADDRESS, "--on-one-machine"];
            init.extend((platform == Platform::Sim).then_some("--allow-sim"));
            operate(&service, &init).and_then(|_| Status::of(&service))
        })?;
        ensure!(
            status.on_one_machine,
            "this machine has the Deploy Service of domain {}, which was not made by `tcx up`; to be its host too, give --join a token from `tcx-deploy token host NAME`",
            status.domain.short()
        );
        if !Path::new(CONFIG).exists() {
            if platform != Platform::Sim {
                accept_own_firmware(&service)?;
            }
            let heading = "# The Deploy Service's settings. The manual's page \"The domain\" lists them all.";
            system::write(CONFIG.as_ref(), Some(&format!("{heading}\nlisten = \"{}\"\n", status.address)))?;
        }
        operate(&service, &["reference", "add", &doctor::tools(None)?.guests.to_string_lossy()])?;
        ensure!(
            !status.held,
            "the domain was restored, and releases no key; run `tcx-deploy confirm-restore` first"
        );
        if !service.is_running() {
            TcpListener::bind(&status.address).with_context(|| {
                format!("the Deploy Service cannot listen on {}; end what does", status.address)
            })?;
        }
        service.start()?;
        service.wait_until(|| Ok(TcpStream::connect(&status.address).map(drop).map_err(Into::into)))?;
        Ok(Self { service, id: status.domain })
    }

    pub fn host_token(&self) -> Result<String> {
        operate(&self.service, &["token", "host", "this-machine", "--expires", "10m"])
    }

    /// Makes whoever ran sudo an owner, under its own account and its account's name.
    pub fn enrol_invoker(&self, chosen: Option<&Path>) -> Result<()> {
        let user = env::var("SUDO_USER").unwrap_or_else(|_| "root".into());
        let by_hand = "run `sudo tcx-deploy token owner NAME | tcx enrol -`";
        let (Some(account), Ok(name)) = (Account::named(&user), user.to_lowercase().parse::<Name>()) else {
            eprintln!(
                "{user} is not in /etc/passwd, or cannot be an owner's name. To be an owner, {by_hand}."
            );
            return Ok(());
        };
        let is_own_environment = env::var_os("SUDO_USER").is_none();
        let usual = if is_own_environment { crate::default_home() } else { account.home.join(".config/tcx") };
        let home = chosen.map_or(Ok(usual), std::path::absolute)?;
        if home.join("identity.json").exists() {
            if Identity::load(&home)?.credential.domain.id() != self.id {
                eprintln!(
                    "{} is of another domain. To be an owner here too, set TCX_HOME, and {by_hand}.",
                    home.display()
                );
            }
            return Ok(());
        }
        let token = operate(&self.service, &["token", "owner", name.as_str(), "--expires", "10m"])
            .with_context(|| {
                format!(
                    "{} has no identity; name its place with --home, restore it from a backup, or {by_hand}",
                    home.display()
                )
            })?;
        let mut enrol = Command::new(env::current_exe()?);
        enrol
            .uid(account.uid)
            .gid(account.gid)
            .current_dir("/")
            .arg("--home")
            .arg(&home)
            .args(["enrol", "-"]);
        system::run_with(&mut enrol, &token)?;
        eprintln!(
            "You are owner {name}. Back up {}: nothing else can grant the images that you seal.",
            home.display()
        );
        Ok(())
    }
}

fn operate(service: &Service, arguments: &[&str]) -> Result<String> {
    system::run(Command::new(&service.program).args(arguments))
}

/// A floor guards against the host, which here holds every key.
fn accept_own_firmware(service: &Service) -> Result<()> {
    let floors = Product::ALL.map(|product| format!("--floor={product}:snp=0"));
    let floors = floors.iter().map(String::as_str);
    let statuses = "--tcb-status=SWHardeningNeeded,ConfigurationNeeded,ConfigurationAndSWHardeningNeeded,OutOfDate,OutOfDateConfigurationNeeded";
    operate(
        service,
        &["accept", "--missing-crl=accept", statuses].into_iter().chain(floors).collect::<Vec<_>>(),
    )
    .map(drop)
}

//! Who this host is, and what all of its VMs share.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use tcx_client::HostIdentity;
use tcx_pki::{Credential, Name, Result, Role, Token};

use crate::{
    collateral::Collateral, config::Config, deploy::DeployLink, error::During, monitor::Metrics,
    platform::Processor, root_vm::RootVm, user::User, vm::Guest,
};

pub struct Host {
    pub config: Config,
    pub credential: Credential,
    pub processor: Processor,
    pub collateral: Collateral,
    pub user: User,
    pub deploy: DeployLink,
    pub root_vm: RootVm,
    pub metrics: Metrics,
}

pub async fn enrol(config: &Config, token: &Token, name: Option<Name>) -> Result<()> {
    private_directory(&config.state_dir)?;
    // A token is not spent on a host that could launch nothing.
    Processor::open(config)?;
    let name = name.or_else(|| rustix::system::uname().nodename().to_str().ok()?.to_lowercase().parse().ok());
    let identity = HostIdentity::enrol_as(token, &identity_dir(config), name.as_ref()).await?;
    println!("This host is enrolled in domain {}.", identity.credential.domain.id().short());
    let Credential { domain, chain, .. } = &identity.credential;
    let given = domain.verify_undated(chain, Role::Host)?.subject.name;
    if name.is_some_and(|own| given.as_str().ends_with(&format!(".{}", own.as_str().replace('.', "-")))) {
        eprintln!("Its name there is {given}.");
    }
    Ok(())
}

pub async fn renew(config: &Config) -> Result<()> {
    HostIdentity::renew(&identity_dir(config)).await?;
    eprintln!("This host has new certificates. Restart its service, which containers outlive.");
    Ok(())
}

impl Host {
    pub fn load(config: Config) -> Result<Self> {
        let processor = Processor::open(&config)?;
        let identity = HostIdentity::load(&identity_dir(&config))?;
        Ok(Self {
            user: User::named(&config.qemu_user)?,
            deploy: DeployLink::new(identity.owner.deploy_address.clone(), identity.credential.clone()),
            credential: identity.credential,
            root_vm: RootVm::default(),
            metrics: Metrics::default(),
            processor,
            collateral: Collateral::open(&config)?,
            config,
        })
    }

    pub fn files_of(&self, guest: Guest) -> PathBuf {
        self.config.files_of(self.processor.platform(), guest)
    }
}

/// Makes a directory, and any missing parent, that only its owner can enter.
pub fn private_directory(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .during(format_args!("create {}", path.display()))
}

pub fn identity_dir(config: &Config) -> PathBuf {
    config.state_dir.join("identity")
}

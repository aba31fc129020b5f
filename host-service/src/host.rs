//! Who this host is, and what all of its VMs share.

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use tcx_pki::Result;

use crate::{
    collateral::Collateral, config::Config, domains::Domains, error::During, monitor::Metrics,
    platform::Processor, user::User, vm::Guest,
};

pub struct Host {
    pub config: Config,
    pub domains: Domains,
    pub processor: Processor,
    pub collateral: Collateral,
    pub user: User,
    pub metrics: Metrics,
}

impl Host {
    pub fn load(config: Config) -> Result<Self> {
        let processor = Processor::open(&config)?;
        let domains = Domains::load(&config)?;
        Ok(Self {
            user: User::named(&config.qemu_user)?,
            domains,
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

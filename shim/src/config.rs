//! The shim's part of the Host Service's configuration file, which that service checks in full.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use tcx_client::host::Host;

#[derive(Deserialize)]
#[serde(default)]
pub struct Config {
    pub state_dir: PathBuf,
    run_dir: PathBuf,
    #[serde(skip)]
    missing: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self { state_dir: "/var/lib/tcx".into(), run_dir: "/run/tcx".into(), missing: None }
    }
}

impl Config {
    pub fn load() -> Result<Self> {
        let path =
            PathBuf::from(std::env::var_os("TCX_HOST_CONFIG").unwrap_or_else(|| "/etc/tcx/host.toml".into()));
        // A machine whose containers all run elsewhere needs none.
        if !path.exists() {
            return Ok(Self { missing: Some(path), ..Self::default() });
        }
        let read = || anyhow::Ok(toml::from_str(&fs::read_to_string(&path)?)?);
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// This machine's Host Service.
    pub fn host(&self) -> Result<Host> {
        // Docker takes an error that says "no such file or directory" for a missing command.
        if let Some(path) = &self.missing {
            bail!(
                "{} is missing; set up the Host Service on this machine first, or choose another with `tcx host use`",
                path.display()
            );
        }
        Ok(Host::Local(self.run_dir.join("host.sock")))
    }

    pub fn identity_dir(&self) -> PathBuf {
        self.state_dir.join("identity")
    }

    pub fn layer_cache(&self) -> PathBuf {
        self.state_dir.join("layers")
    }
}

//! The configuration file, and the domain that it leads to.

use std::{
    fs::DirBuilder,
    num::NonZeroU32,
    os::unix::fs::{DirBuilderExt, MetadataExt, lchown},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tcx_daemon::{Log, config::duration};
use tcx_deploy::{
    AcmeServer, CALLS_PER_SECOND, Founding, Lifetimes, MasterKey, Service,
    store::{Postgres, Sqlite, Store},
};

const DEFAULT_PATH: &str = "/etc/tcx/deploy.toml";

/// It has no `Debug`, as `database` may hold a password.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub state_dir: PathBuf,
    pub master_key: Option<PathBuf>,
    pub database: Option<String>,
    pub database_ca: Option<PathBuf>,
    pub listen: Option<String>,
    #[serde(deserialize_with = "duration")]
    pub certificate_lifetime: Duration,
    pub calls_per_second: NonZeroU32,
    pub monitor: Option<String>,
    pub log: Log,
    pub acme: Option<AcmeServer>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            state_dir: "/var/lib/tcx-deploy".into(),
            master_key: None,
            database: None,
            database_ca: None,
            listen: None,
            certificate_lifetime: Lifetimes::default().root_vm,
            calls_per_second: CALLS_PER_SECOND,
            monitor: None,
            log: Log::default(),
            acme: None,
        }
    }
}

impl Config {
    /// Only the default file may be missing.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let is_absent =
            |path: &Path| path.symlink_metadata().is_err_and(|e| e.kind() == std::io::ErrorKind::NotFound);
        let Some(path) = path.or(Some(Path::new(DEFAULT_PATH)).filter(|path| !is_absent(path))) else {
            return Ok(Self::default());
        };
        let config: Self = tcx_daemon::config::load(path)?;
        config.check().with_context(|| path.display().to_string()).map(|()| config)
    }

    fn check(&self) -> Result<()> {
        let paths = [
            ("state_dir", Some(&self.state_dir)),
            ("master_key", self.master_key.as_ref()),
            ("database_ca", self.database_ca.as_ref()),
            ("acme.ca", self.acme.as_ref().and_then(|acme| acme.ca.as_ref())),
        ];
        for (key, path) in paths {
            ensure!(path.is_none_or(|path| path.is_absolute()), "{key} must be an absolute path");
        }
        ensure!(
            self.database.is_some() || self.database_ca.is_none(),
            "database_ca is set and database is not"
        );
        ensure!(
            self.acme.as_ref().is_none_or(|acme| acme.directory.starts_with("https://")),
            "acme.directory must be a URL that begins with https://"
        );
        check_lifetime(self.certificate_lifetime).context("certificate_lifetime").map(drop)
    }

    pub fn open(&self) -> Result<Service> {
        let (file, state) = (self.database_file(), self.state_dir.display());
        ensure!(
            self.database.is_some()
                || file.try_exists().with_context(|| format!(
                    "cannot read {state}, which is for root and the service's account"
                ))?,
            "there is no domain in {state}; create one with `tcx-deploy init`, or name another --state"
        );
        Ok(Service::open(
            self.store(Sqlite::open)?,
            MasterKey::read(&self.master_key())?,
            Arc::new(SystemTime::now),
        )?)
    }

    pub fn create(&self, founding: Founding<'_>) -> Result<Service> {
        let (store, master) = (self.new_store()?, MasterKey::read_or_create(&self.master_key())?);
        self.hand_over()?;
        Ok(Service::found(store, master, Arc::new(SystemTime::now), founding)?)
    }

    pub fn restore(&self, backup: &Path) -> Result<Service> {
        let (master, store) = (MasterKey::read(&self.master_key())?, self.new_store()?);
        self.hand_over()?;
        Ok(Service::restore(store, master, Arc::new(SystemTime::now), backup, &self.state_dir)?)
    }

    /// What root has made in the directory of the service's own account goes to that account.
    fn hand_over(&self) -> Result<()> {
        let directory = self.state_dir.metadata()?;
        for name in ["master.key", "deploy.db", "deploy.db-wal", "deploy.db-shm"] {
            let path = self.state_dir.join(name);
            if path
                .symlink_metadata()
                .is_ok_and(|file| file.uid() == 0 && file.nlink() == 1 && directory.uid() != 0)
            {
                lchown(&path, Some(directory.uid()), Some(directory.gid()))
                    .with_context(|| format!("cannot give {} to its directory's owner", path.display()))?;
            }
        }
        Ok(())
    }

    pub fn master_key(&self) -> PathBuf {
        self.master_key.clone().unwrap_or_else(|| self.state_dir.join("master.key"))
    }

    fn new_store(&self) -> Result<Arc<dyn Store>> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.state_dir);
        made.with_context(|| format!("cannot create {}; choose another --state", self.state_dir.display()))?;
        self.store(Sqlite::create)
    }

    fn store(&self, file: fn(&Path) -> tcx_pki::Result<Sqlite>) -> Result<Arc<dyn Store>> {
        Ok(match &self.database {
            Some(address) => Arc::new(Postgres::open(address, self.database_ca.as_deref())?),
            None => Arc::new(file(&self.database_file())?),
        })
    }

    fn database_file(&self) -> PathBuf {
        self.state_dir.join("deploy.db")
    }
}

pub fn check_lifetime(lifetime: Duration) -> Result<Duration> {
    ensure!(
        (Duration::from_secs(10)..=Duration::from_secs(30 * 24 * 3600)).contains(&lifetime),
        "choose from 10s, which leaves time to renew, to 30d"
    );
    Ok(lifetime)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_fatal_and_names_its_file_and_key() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("deploy.toml");
        assert!(Config::load(Some(&path)).is_err());
        for line in [
            "stat_dir = '/a'",
            "state_dir = 'a'",
            "master_key = 'a'",
            "database_ca = '/a'",
            "certificate_lifetime = '1s'",
            "calls_per_second = 0",
            "log = 'xml'",
            "acme.directory = 'http://a'",
            "acme.ca = 'a'\nacme.directory = 'https://a'",
        ] {
            std::fs::write(&path, line).unwrap();
            let error = format!("{:#}", Config::load(Some(&path)).err().unwrap());
            assert!(
                error.contains("deploy.toml") && error.contains(line.split(' ').next().unwrap()),
                "{error}"
            );
        }
    }
}

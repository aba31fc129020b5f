//! Remote mode: which host runs this machine's containers, and what their owner checks before it sends a key.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io::{ErrorKind, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::SystemTime,
};

use serde::{Deserialize, Serialize};
use tcx_evidence::Outcome;
use tcx_pki::{
    Digest, Name, Result,
    encoding::{from_versioned, to_json},
    refusal, require,
    statements::Mode,
};
use tcx_transport::Io;
use tempfile::NamedTempFile;

use crate::{
    Deploy, Identity,
    attest::{Expectation, attest},
    host::Host,
};

/// In place of a host's name: this machine.
pub const LOCAL: &str = "local";
const VERSION: u32 = 1;

/// The shim runs as root for every user of Docker, so these are the machine's.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    version: u32,
    /// The directory of the owner's identity.
    pub home: PathBuf,
    /// With their addresses.
    pub hosts: BTreeMap<Name, String>,
    pub in_use: Option<Name>,
}

impl Settings {
    pub fn new(home: PathBuf) -> Self {
        Self { version: VERSION, home, hosts: BTreeMap::new(), in_use: None }
    }

    pub fn path() -> PathBuf {
        std::env::var_os("TCX_REMOTE_CONFIG").map_or_else(|| "/etc/tcx/remote.json".into(), PathBuf::from)
    }

    /// `None` if no host was ever added.
    pub fn load(path: &Path) -> Result<Option<Self>> {
        match fs::read(path) {
            Err(e) if e.kind() == ErrorKind::NotFound => Ok(None),
            Err(e) => Err(refusal!(Internal, "cannot read {}: {e}", path.display())),
            Ok(bytes) => from_versioned(&bytes, &path.display().to_string(), VERSION).map(Some),
        }
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        let (json, directory) = (to_json(self)?, path.parent().unwrap_or(Path::new(".")));
        let write = || {
            fs::create_dir_all(directory)?;
            let mut file = NamedTempFile::new_in(directory)?;
            file.write_all(&json)?;
            file.as_file().set_permissions(Permissions::from_mode(0o644))?;
            file.as_file().sync_all()?;
            file.persist(path).map(drop).map_err(|e| e.error)
        };
        write().map_err(|e| {
            refusal!(
                Internal,
                "cannot write {}: {e}; run this as root, with `--home {}`",
                path.display(),
                self.home.display()
            )
        })
    }

    pub fn address(&self, host: &Name) -> Result<&str> {
        let address = self.hosts.get(host).map(String::as_str);
        address.ok_or_else(|| {
            refusal!(
                NotFound,
                "this machine knows no host {host}; see `tcx host ls`, or run `tcx host add {host}`"
            )
        })
    }
}

impl Identity {
    /// Its certificate is judged by this machine's clock: nothing rests on a host's word.
    pub fn host_at(&self, address: &str) -> Host {
        Host::Network {
            address: address.into(),
            credential: self.credential.clone(),
            now: SystemTime::now().into(),
        }
    }

    /// Checks that the VM at the far end of `io` holds `key`, and that the Deploy Service bound it to this
    /// owner's one-off `grant`. A certificate shows less: a VM that another owner has taken over has one too.
    pub async fn confirm_bind(&self, io: impl Io, deploy: &Deploy, key: Digest, grant: Digest) -> Result<()> {
        let expected = Expectation { owner: self.name.clone(), grant: Some(grant.to_string()), image: None };
        let report = attest(io, self, deploy, &expected).await?;
        // It has no container yet.
        let mut checks = report.checks.iter().filter(|check| check.name != "image");
        if let Some(check) = checks.find(|check| check.result != Outcome::Pass) {
            return Err(refusal!(
                BadEvidence,
                "the host's VM is not verified, so it was sent no key: {}",
                check.detail
            ));
        }
        require!(
            report.key == Some(key),
            BadEvidence,
            "the host showed one VM and led to another, so neither was sent a key"
        );
        require!(
            report.mode == Some(Mode::Remote),
            WrongOwner,
            "the VM is in local mode, as this identity is its host's own; enrol as a tenant"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_format_loads_and_a_later_one_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("remote.json");
        assert_eq!(Settings::load(&path).unwrap(), None);
        let first = r#"{"version":1,"home":"/h","hosts":{"a":"a.example:7444"},"in_use":"a"}"#;
        fs::write(&path, first).unwrap();
        let settings = Settings::load(&path).unwrap().unwrap();
        assert_eq!(settings.address(settings.in_use.as_ref().unwrap()).unwrap(), "a.example:7444");
        settings.save(&path).unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), first);
        fs::write(&path, first.replace(":1,", ":2,")).unwrap();
        assert_eq!(Settings::load(&path).unwrap_err().code, tcx_pki::Code::UnsupportedVersion);
    }
}

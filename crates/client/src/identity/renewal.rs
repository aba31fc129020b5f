//! New certificates for an identity, and a new key for an owner.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, fchown},
    path::Path,
};

use tcx_pki::{Result, Secret, SigningKey, encoding::to_json, refusal, require};
use tempfile::NamedTempFile;
use zeroize::Zeroizing;

use super::{FILE, HostIdentity, Identity, Stored, io_failure};
use crate::enrol::reissue;

/// The seed of the key that is to come. The Deploy Service may have taken it, so it stays until it is in use.
const NEXT_KEY: &str = "next-key-1";

impl Identity {
    /// Gets a certificate from the domain's present CA, for the same key.
    pub async fn renew(dir: &Path) -> Result<Self> {
        let (_lock, mut stored) = Stored::locked(dir, "tcx enrol TOKEN")?;
        let own = stored.owner()?.credential;
        let enrolment = reissue(&stored.deploy_address, &own, &own.key).await?;
        stored.owner_chain = enrolment.owner.unwrap_or_default().certificates;
        stored.replace(dir, Stored::owner)
    }

    /// Retires the key for a new one, and begins a new epoch. If it is cut short, it can be run again.
    pub async fn rotate(dir: &Path) -> Result<Self> {
        let (_lock, mut stored) = Stored::locked(dir, "tcx enrol TOKEN")?;
        require!(
            stored.host_chain.is_empty(),
            WrongRole,
            "this is a host's identity; for another key, enrol the host again"
        );
        let epoch = stored
            .epoch
            .checked_add(1)
            .ok_or_else(|| refusal!(Malformed, "the identity has no epoch left"))?;
        let (own, path) = (stored.owner()?.credential, dir.join(NEXT_KEY));
        let seed = match fs::read(&path).map(Zeroizing::new) {
            Ok(seed) if *seed != stored.key => {
                Secret::from_slice(&seed).map_err(|e| e.context(path.display()))?
            }
            Err(e) if e.kind() != ErrorKind::NotFound => return Err(io_failure("read", &path, &e)),
            _ => {
                let seed: Secret = Secret::random();
                write(dir, NEXT_KEY, seed.expose()).map(|()| seed)?
            }
        };
        let key = SigningKey::from_seed(seed);
        let enrolment = reissue(&stored.deploy_address, &own, &key).await?;

        let earlier = std::mem::replace(&mut stored.secret, <Secret>::random().expose().into());
        stored.earlier_secrets.push(earlier);
        (stored.version, stored.epoch, stored.key) = (2, epoch, key.seed().expose().into());
        stored.owner_chain = enrolment.owner.unwrap_or_default().certificates;
        let identity = stored.replace(dir, Stored::owner)?;
        fs::remove_file(&path).map_err(|e| io_failure("remove", &path, &e)).map(|()| identity)
    }
}

impl HostIdentity {
    /// Gets certificates from the domain's present CAs, for the same key.
    pub async fn renew(dir: &Path) -> Result<Self> {
        let (_lock, mut stored) = Stored::locked(dir, "tcx-host enrol TOKEN")?;
        let own = stored.host()?.credential;
        let enrolment = reissue(&stored.deploy_address, &own, &own.key).await?;
        stored.owner_chain = enrolment.owner.unwrap_or_default().certificates;
        stored.host_chain = enrolment.host.unwrap_or_default().certificates;
        stored.replace(dir, Stored::host)
    }
}

impl Stored {
    fn locked(dir: &Path, cure: &str) -> Result<(File, Self)> {
        Self::read(dir, cure)?;
        let lock = File::open(dir).map_err(|e| io_failure("open", dir, &e))?;
        lock.try_lock().map_err(|e| {
            refusal!(
                Unavailable,
                "cannot lock {}: {e}; wait for the other command that is changing it",
                dir.display()
            )
        })?;
        Ok((lock, Self::read(dir, cure)?))
    }

    /// Writes it only if it is whole.
    fn replace<T>(&self, dir: &Path, open: fn(&Self) -> Result<T>) -> Result<T> {
        let identity = open(self)?;
        write(dir, FILE, &Zeroizing::new(to_json(self)?)).map(|()| identity)
    }
}

/// At once and for good, and as the identity's owner's even if root writes it.
fn write(dir: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let attempt = || -> io::Result<()> {
        let mut file = NamedTempFile::new_in(dir)?;
        fchown(file.as_file(), Some(dir.join(FILE).metadata()?.uid()), None)?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(dir.join(name))?;
        File::open(dir)?.sync_all()
    };
    attempt().map_err(|e| io_failure("write", &dir.join(name), &e))
}

//! The key under which the store's secrets rest.

use std::{io::ErrorKind, path::Path};

use tcx_pki::{Digest, Name, Result, Secret, encoding::fixed, random, refusal};
use zeroize::Zeroizing;

use crate::key_file::MASTER;

#[derive(Clone)]
pub struct MasterKey(Secret);

impl MasterKey {
    pub fn generate() -> Self {
        Self(Secret::random())
    }

    pub fn read(path: &Path) -> Result<Self> {
        MASTER.read(path).map(Self)
    }

    /// Makes the file unless it exists: a key is never replaced.
    pub fn read_or_create(path: &Path) -> Result<Self> {
        match if path.exists() { Ok(()) } else { MASTER.create(path, &Secret::random()) } {
            Err(e) if e.kind() != ErrorKind::AlreadyExists => {
                Err(refusal!(Internal, "cannot write {}: {e}", path.display()))
            }
            _ => Self::read(path),
        }
    }

    /// What the VM with this key seals its writable disk with.
    pub(crate) fn disk_secret(&self, vm: Digest) -> Secret {
        self.0.derive("tcx kept disk 1", &[&vm.0])
    }

    /// What `owner`'s workloads of this scope seal with.
    pub(crate) fn sealing_key(&self, owner: &Name, scope: &str) -> Secret {
        self.0.derive("tcx sealing key 1", &[owner.as_str().as_bytes(), scope.as_bytes()])
    }

    /// A random nonce, then AES-256-GCM. It opens only for the same `place`, so a row's secret
    /// cannot be moved to another row.
    pub(crate) fn seal(&self, place: &str, plaintext: &[u8]) -> Vec<u8> {
        let nonce = random();
        [&nonce[..], &self.0.encrypt(nonce, place.as_bytes(), plaintext)].concat()
    }

    pub(crate) fn open(&self, place: &str, sealed: &[u8]) -> Result<Zeroizing<Vec<u8>>> {
        let wrong = || {
            refusal!(
                Internal,
                "the master key does not open the stored {place}: it is another domain's key, or the database was changed"
            )
        };
        let (nonce, ciphertext) = sealed.split_at_checked(12).ok_or_else(wrong)?;
        self.0.decrypt(fixed(nonce, "a nonce")?, place.as_bytes(), ciphertext).map_err(|_| wrong())
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn a_secret_opens_only_under_its_key_and_in_its_place() {
        let key = MasterKey::generate();
        let sealed = key.seal("here", b"text");
        assert_eq!(**key.open("here", &sealed).unwrap(), *b"text");
        assert!(key.open("there", &sealed).is_err());
        assert!(key.open("here", &sealed[..5]).is_err());
        assert!(MasterKey::generate().open("here", &sealed).is_err());
    }

    #[test]
    fn the_file_is_private_and_never_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("key");
        let sealed = MasterKey::read_or_create(&path).unwrap().seal("a", b"text");
        assert!(MasterKey::read_or_create(&path).unwrap().open("a", &sealed).is_ok());
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        fs::write(&path, "something else").unwrap();
        assert!(MasterKey::read_or_create(&path).is_err());
        assert_eq!(fs::read(&path).unwrap(), b"something else");
    }
}

//! The private certificate authorities that Docker trusts for one registry.

use std::{
    env, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use oci_client::client::{Certificate, CertificateEncoding};
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::credentials::docker_config;

/// Where the machine's Docker looks.
pub fn directory(registry: &str) -> PathBuf {
    Path::new("/etc/docker/certs.d").join(registry)
}

/// Every `*.crt` of the machine's Docker, of Docker Desktop and of rootless Docker.
pub fn find(registry: &str) -> Result<Vec<Certificate>> {
    let user_config = env::var_os("XDG_CONFIG_HOME")
        .filter(|dir| !dir.is_empty())
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".config")));
    let users = [docker_config(), user_config.map(|dir| dir.join("docker"))];
    let users = users.into_iter().flatten().map(|dir| dir.join("certs.d").join(registry));

    let mut found = Vec::new();
    for dir in users.chain([directory(registry)]) {
        let unlisted = || format!("cannot list {}", dir.display());
        let entries = match fs::read_dir(&dir) {
            // /etc/docker is often for root alone, whether or not it has anything.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
                continue;
            }
            entries => entries.with_context(unlisted)?,
        };
        for entry in entries {
            let path = entry.with_context(unlisted)?.path();
            if path.extension().is_some_and(|extension| extension == "crt") {
                found.extend(read(&path)?);
            }
        }
    }
    Ok(found)
}

fn read(path: &Path) -> Result<Vec<Certificate>> {
    let pem = match fs::read(path) {
        // It is root's, and the machine's own authorities may do.
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Ok(Vec::new()),
        pem => pem.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let certificates = CertificateDer::pem_slice_iter(&pem)
        .map(|der| Some(Certificate { encoding: CertificateEncoding::Der, data: der.ok()?.to_vec() }));
    certificates
        .collect::<Option<Vec<_>>>()
        .filter(|all| !all.is_empty())
        .with_context(|| format!("{} is not a certificate in PEM form; replace or remove it", path.display()))
}

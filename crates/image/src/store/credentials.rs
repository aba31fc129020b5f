//! The passwords that `docker login` stores.

use std::{collections::BTreeMap, env, fs, io::ErrorKind, path::PathBuf};

use anyhow::{Context, Result};
use base64::{Engine, engine::general_purpose::STANDARD};
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;

#[derive(Deserialize)]
struct Config {
    #[serde(default)]
    auths: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
}

/// The credentials for `registry` in Docker's `config.json`, or none.
pub fn find(registry: &str) -> Result<RegistryAuth> {
    let dir =
        env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")));
    let Some(path) = dir.map(|dir| dir.join("config.json")) else { return Ok(RegistryAuth::Anonymous) };
    match fs::read(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => {
            Ok(RegistryAuth::Anonymous)
        }
        bytes => {
            let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
            // The parsers' own messages could quote a password.
            select(&bytes, registry).with_context(|| {
                format!("{} is malformed; run `docker login {registry}` again", path.display())
            })
        }
    }
}

fn select(config: &[u8], registry: &str) -> Option<RegistryAuth> {
    let Config { auths } = serde_json::from_slice(config).ok()?;
    Some(match auths.into_iter().find(|(key, _)| host(key) == host(registry)).map(|(_, entry)| entry) {
        Some(Entry { auth: Some(auth), .. }) if !auth.is_empty() => {
            let pair = String::from_utf8(STANDARD.decode(auth).ok()?).ok()?;
            let (user, password) = pair.split_once(':')?;
            RegistryAuth::Basic(user.into(), password.into())
        }
        Some(Entry { username: Some(user), password: Some(password), .. }) => {
            RegistryAuth::Basic(user, password)
        }
        _ => RegistryAuth::Anonymous,
    })
}

/// Keys may be URLs, and Docker Hub has several names.
fn host(key: &str) -> &str {
    let key = key.split_once("://").map_or(key, |(_, rest)| rest);
    match key.split_once('/').map_or(key, |(host, _)| host) {
        "index.docker.io" | "registry-1.docker.io" => "docker.io",
        host => host,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_goes_only_to_its_own_registry() {
        let config = br#"{"auths": {
            "https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
            "r.example:5000": {"username": "u", "password": "p"},
            "helped.example": {}
        }}"#;
        assert_eq!(select(config, "docker.io"), Some(RegistryAuth::Basic("hub".into(), "a:b".into())));
        assert_eq!(select(config, "r.example:5000"), Some(RegistryAuth::Basic("u".into(), "p".into())));
        for other in ["r.example", "r.example:500", "helped.example", "docker.io.example"] {
            assert_eq!(select(config, other), Some(RegistryAuth::Anonymous));
        }
        assert_eq!(select(br#"{"auths": {"r": {"auth": "?"}}}"#, "r"), None);
    }
}

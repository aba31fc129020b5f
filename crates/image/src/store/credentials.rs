//! The passwords that `docker login` stores, in `config.json` or with a credential helper.
//!
//! The `docker_credential` crate prefers a stale password in the file to `credsStore`, unlike
//! Docker, and cannot say which helper is missing.

use std::{
    collections::BTreeMap,
    env, fs,
    io::{ErrorKind, Write},
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use base64::{Engine, engine::general_purpose::STANDARD};
use oci_client::secrets::RegistryAuth;
use serde::Deserialize;

/// The name under which Docker files the password of Docker Hub.
const HUB: &str = "https://index.docker.io/v1/";
/// What every helper prints when it has no password for a registry.
const NOT_FOUND: &str = "credentials not found in native keychain";
/// The user's name, when a helper's secret is an identity token.
const TOKEN_USER: &str = "<token>";
const NO_TOKENS: &str = "Docker has an identity token for it, and tcx needs a user and a password";

/// What a registry is shown.
pub struct Login {
    pub auth: RegistryAuth,
    /// Where that came from, or why there is nothing: for when the registry denies access.
    pub story: String,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    auths: Option<BTreeMap<String, Entry>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
struct Entry {
    auth: Option<String>,
    username: Option<String>,
    password: Option<String>,
    identitytoken: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// The directory of Docker's `config.json`.
pub fn docker_config() -> Option<PathBuf> {
    let chosen = env::var_os("DOCKER_CONFIG").filter(|dir| !dir.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".docker")))
}

impl Login {
    /// As for `docker pull`, a helper that fails is no error: the registry may need no password.
    pub fn find(registry: &str) -> Result<Self> {
        let Some(path) = docker_config().map(|dir| dir.join("config.json")) else {
            return Ok(Self::anonymous("neither HOME nor DOCKER_CONFIG is set"));
        };
        let file = path.display().to_string();
        // The parsers' own messages could quote a password.
        let malformed = || format!("{file} is malformed; run `docker login {registry}` again");
        let config = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Config::default(),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Ok(Self::anonymous(&format!("you may not read {file}")));
            }
            bytes => serde_json::from_slice(&bytes.with_context(|| format!("cannot read {file}"))?)
                .ok()
                .with_context(malformed)?,
        };

        let stored = || config.stored(registry, &file).with_context(malformed);
        let Some(helper) = config.helper(registry) else { return stored() };
        let unhelped = match ask(&helper, registry) {
            Ok(Some(login)) => return Ok(login),
            Ok(None) => format!("{helper} has none"),
            Err(error) => format!("{error:#}"),
        };
        let stored = stored()?;
        Ok(match stored.auth {
            RegistryAuth::Anonymous => Self::anonymous(&unhelped),
            auth => Self { auth, story: format!("{}, as {unhelped}", stored.story) },
        })
    }

    fn anonymous(why: &str) -> Self {
        Self { auth: RegistryAuth::Anonymous, story: format!("without a password: {why}") }
    }

    fn password(user: &str, password: &str, source: &str) -> Self {
        let story = format!("with the password from {source}");
        Self { auth: RegistryAuth::Basic(user.into(), password.into()), story }
    }
}

impl Config {
    /// The program. An empty name in `credHelpers` exempts a registry from `credsStore`.
    fn helper(&self, registry: &str) -> Option<String> {
        let name = entry(self.cred_helpers.as_ref(), registry).or(self.creds_store.as_ref())?;
        (!name.is_empty()).then(|| format!("docker-credential-{name}"))
    }

    /// `None` if the entry is malformed.
    fn stored(&self, registry: &str, file: &str) -> Option<Login> {
        Some(match entry(self.auths.as_ref(), registry) {
            Some(Entry { identitytoken: Some(token), .. }) if !token.is_empty() => {
                Login::anonymous(NO_TOKENS)
            }
            Some(Entry { auth: Some(auth), .. }) if !auth.is_empty() => {
                let pair = String::from_utf8(STANDARD.decode(auth).ok()?).ok()?;
                let (user, password) = pair.split_once(':')?;
                Login::password(user, password, file)
            }
            Some(Entry { username: Some(user), password: Some(password), .. }) => {
                Login::password(user, password, file)
            }
            _ => Login::anonymous(&format!("{file} has none")),
        })
    }
}

/// It has no deadline, as it may be asking the user to unlock a key ring.
fn ask(helper: &str, registry: &str) -> Result<Option<Login>> {
    let started = Command::new(helper).arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = match started {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            bail!("Docker's configuration names {helper}, which is not on PATH")
        }
        child => child.with_context(|| format!("cannot run {helper}"))?,
    };
    if let Some(mut stdin) = child.stdin.take() {
        // If it has ended without reading, its answer says why.
        let _ = stdin.write_all(if host(registry) == host(HUB) { HUB } else { registry }.as_bytes());
    }
    let output = child.wait_with_output().with_context(|| format!("cannot read from {helper}"))?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stdout);
        // Anything like an answer may hold a password.
        let said = said.split('{').next().unwrap_or_default().trim();
        ensure!(said == NOT_FOUND, "{helper} failed ({}) and said {said:?}", output.status);
        return Ok(None);
    }
    let HelperAnswer { username, secret } = serde_json::from_slice(&output.stdout)
        .ok()
        .with_context(|| format!("{helper} gave a malformed answer"))?;
    ensure!(username != TOKEN_USER, NO_TOKENS);
    Ok((!secret.is_empty()).then(|| Login::password(&username, &secret, helper)))
}

fn entry<'a, T>(entries: Option<&'a BTreeMap<String, T>>, registry: &str) -> Option<&'a T> {
    let entries = entries?;
    let alias = || entries.iter().find(|(key, _)| host(key) == host(registry)).map(|(_, entry)| entry);
    entries.get(registry).or_else(alias)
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

    fn config(json: &str) -> Config {
        serde_json::from_str(json).unwrap()
    }

    #[test]
    fn a_password_goes_only_to_its_own_registry() {
        let stored = config(
            r#"{"auths": {
                "https://index.docker.io/v1/": {"auth": "aHViOmE6Yg=="},
                "http://r.example:5000": {"username": "old", "password": "old"},
                "r.example:5000": {"username": "u", "password": "p"},
                "helped.example": {},
                "token.example": {"auth": "dTo=", "identitytoken": "t"},
                "bad.example": {"auth": "?"}
            }}"#,
        );
        let select = |registry| stored.stored(registry, "file").map(|login| login.auth);
        assert_eq!(select("docker.io"), Some(RegistryAuth::Basic("hub".into(), "a:b".into())));
        assert_eq!(select("r.example:5000"), Some(RegistryAuth::Basic("u".into(), "p".into())));
        for other in ["r.example", "r.example:500", "helped.example", "token.example", "docker.io.example"] {
            assert_eq!(select(other), Some(RegistryAuth::Anonymous));
        }
        assert_eq!(select("bad.example"), None);
    }

    #[test]
    fn a_registrys_own_helper_comes_before_the_store() {
        let helped = config(
            r#"{"credsStore": "all", "credHelpers": {"a.example": "own", "b.example": "", "index.docker.io": "hub"}}"#,
        );
        assert_eq!(helped.helper("a.example").unwrap(), "docker-credential-own");
        assert_eq!(helped.helper("b.example"), None);
        assert_eq!(helped.helper("c.example").unwrap(), "docker-credential-all");
        assert_eq!(helped.helper("docker.io").unwrap(), "docker-credential-hub");
        assert_eq!(config(r#"{"auths": null, "credsStore": ""}"#).helper("a.example"), None);
    }
}

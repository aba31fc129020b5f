//! The values of the options that deliver secrets.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use tcx_policy::secrets::{SecretFile, SecretName};

/// As under Docker Compose.
const DEFAULT_MODE: &str = "444";

/// `NAME[=FILE[:MODE[:GID]]]`.
pub fn file(text: &str) -> Result<(String, SecretFile)> {
    let (secret, rest) = text.split_once('=').unwrap_or((text, text));
    let (secret, mut parts) = (secret.parse()?, rest.splitn(3, ':'));
    let name = parts.next().unwrap_or_default();
    ensure!(!name.starts_with('/'), "every secret file is in /run/secrets; give its name there");
    let mode =
        u32::from_str_radix(parts.next().unwrap_or(DEFAULT_MODE), 8).context("write the mode in octal")?;
    let group = parts.next().unwrap_or("0").parse().context("give the group by its number")?;
    Ok((name.into(), SecretFile { secret, mode, group }))
}

/// `VARIABLE[=NAME]`.
pub fn variable(text: &str) -> Result<(String, SecretName)> {
    let (variable, secret) = text.split_once('=').unwrap_or((text, text));
    Ok((variable.into(), secret.parse()?))
}

pub fn distinct<T: Clone>(pairs: &[(String, T)]) -> Result<BTreeMap<String, T>> {
    let mut all = BTreeMap::new();
    for (name, secret) in pairs {
        ensure!(
            all.insert(name.clone(), secret.clone()).is_none(),
            "two secrets are delivered as {name}; keep one"
        );
    }
    Ok(all)
}

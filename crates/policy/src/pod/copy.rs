//! A ConfigMap, Secret, projected or downward-API volume, whose files the host copies in.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tcx_pki::{Digest, Result, require};

use crate::{grant::is_default, secrets::SecretFile};

/// The files that may be in it, by their paths below the mount. The empty name is the mount itself, as
/// one file. It is read-only, and holds only regular files.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Copied {
    /// These must be there.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned: BTreeMap<String, Pin>,
    /// The host chooses these, and may change them.
    #[serde(skip_serializing_if = "is_default")]
    pub hosts: BTreeSet<String>,
    /// Whether it may add any others.
    #[serde(skip_serializing_if = "is_default")]
    pub any: bool,
    /// The guest writes these itself.
    #[serde(skip_serializing_if = "is_default")]
    pub secrets: BTreeMap<String, SecretFile>,
}

/// A file of root's. Its mode and group are these, whatever the host says.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    /// [`Digest::of`] its contents.
    pub digest: Digest,
    pub mode: u32,
    pub group: u32,
}

impl Copied {
    pub(super) fn validate(&self) -> Result<()> {
        require!(self.pinned.values().all(|pin| pin.mode <= 0o777), Malformed, "a file's mode is above 0777");
        self.secrets.iter().try_for_each(|(name, file)| file.validate(name))?;
        self.pinned.keys().chain(&self.hosts).try_for_each(|name| check_file_name(name))
    }

    /// The first way in which `files` are not what may be in it.
    pub(crate) fn excess(&self, files: &BTreeMap<&str, Digest>) -> Option<String> {
        let changed = self.pinned.iter().find(|(name, pin)| files.get(name.as_str()) != Some(&pin.digest));
        let is_listed = |name: &str| {
            !self.secrets.contains_key(name)
                && (self.any || self.pinned.contains_key(name) || self.hosts.contains(name))
        };
        (changed.map(|(name, _)| format!("a change of the pinned file {name:?}")))
            .or_else(|| files.keys().find(|name| !is_listed(name)).map(|name| format!("the file {name:?}")))
    }
}

/// As in Kubernetes, no name begins with "..", which the volume's own entries do.
pub fn check_file_name(name: &str) -> Result<()> {
    let is_plain = name.split('/').all(|part| !matches!(part, "" | "." | ".."));
    require!(
        name.is_empty() || (is_plain && name.len() < 4096 && !name.starts_with("..") && !name.contains('\0')),
        Malformed,
        "a volume's file cannot be called {name:?}; give a plain relative path"
    );
    Ok(())
}

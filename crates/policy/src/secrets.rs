//! What a grant delivers of its owner's secrets, and their values once the guest has them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use tcx_pki::{Refusal, Result, refusal, require};
use zeroize::Zeroizing;

use crate::{ContainerGrant, grant::is_default, pod::Value};

/// Where a container that is in no pod has its secret files.
pub const DIRECTORY: &str = "/run/secrets";
/// As for a Secret of Kubernetes.
pub const MAX_BYTES: usize = 1 << 20;
/// A namespace, a Secret and a key, with room to spare.
const MAX_NAME: usize = 600;
/// Linux takes no longer argument or variable.
const MAX_TEXT: usize = 127 << 10;

/// Letters, digits, `.`, `_`, `-` and `/`, beginning with a letter or a digit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SecretName(String);

/// For a container that is in no pod. A pod's are among its variables and its copies.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Secrets {
    #[serde(skip_serializing_if = "is_default")]
    pub variables: BTreeMap<String, SecretName>,
    /// Each replaces its `{{NAME}}` in the grant's arguments.
    #[serde(skip_serializing_if = "is_default")]
    pub args: BTreeSet<SecretName>,
    /// By their paths below [`DIRECTORY`].
    #[serde(skip_serializing_if = "is_default")]
    pub files: BTreeMap<String, SecretFile>,
}

/// A file of root's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretFile {
    pub secret: SecretName,
    pub mode: u32,
    pub group: u32,
}

#[derive(Clone, Default)]
pub struct Values(pub BTreeMap<SecretName, Zeroizing<Vec<u8>>>);

impl SecretName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn placeholder(&self) -> String {
        format!("{{{{{self}}}}}")
    }
}

impl TryFrom<String> for SecretName {
    type Error = Refusal;

    fn try_from(text: String) -> Result<Self> {
        require!(
            text.len() <= MAX_NAME
                && text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/".contains(c)),
            Malformed,
            // It may be a value, given by mistake.
            "that is not a secret's name: use up to {MAX_NAME} letters, digits, '.', '_', '-' and '/', beginning with a letter or a digit"
        );
        Ok(Self(text))
    }
}

impl FromStr for SecretName {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for SecretName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Secrets {
    pub(crate) fn validate(&self, args: &[String]) -> Result<()> {
        for name in &self.args {
            let placeholder = name.placeholder();
            require!(
                args.iter().any(|arg| arg.contains(&placeholder)),
                Malformed,
                "no argument has {placeholder}; put it among those after `--`"
            );
        }
        self.files.iter().try_for_each(|(name, file)| {
            require!(!name.is_empty(), Malformed, "a secret's file has no name");
            file.validate(name)
        })
    }

    /// In one pass, so that no value is taken for a placeholder.
    pub(crate) fn fill_in(&self, arg: &str, values: &Values) -> Result<String> {
        let (mut text, mut rest) = (String::new(), arg);
        let next = |rest: &str| {
            self.args.iter().filter_map(|name| Some((rest.find(&name.placeholder())?, name))).min()
        };
        while let Some((at, name)) = next(rest) {
            text.extend([&rest[..at], values.text(name)?]);
            rest = &rest[at + name.placeholder().len()..];
        }
        Ok(text + rest)
    }
}

impl SecretFile {
    pub(crate) fn validate(&self, name: &str) -> Result<()> {
        require!(self.mode <= 0o777, Malformed, "a file's mode is above 0777");
        crate::pod::check_file_name(name)
    }
}

impl Values {
    /// Stand-ins, with which a grant can be tried out.
    pub fn blank<'a>(names: impl IntoIterator<Item = &'a SecretName>) -> Self {
        Self(names.into_iter().map(|name| (name.clone(), Zeroizing::default())).collect())
    }

    pub fn bytes(&self, name: &SecretName) -> Result<&[u8]> {
        let absent = || {
            refusal!(NotFound, "the secret {name} is not set; its owner sets it with `tcx secret set {name}`")
        };
        self.0.get(name).map(|value| value.as_slice()).ok_or_else(absent)
    }

    pub(crate) fn text(&self, name: &SecretName) -> Result<&str> {
        let text = str::from_utf8(self.bytes(name)?).ok();
        text.filter(|text| !text.contains('\0') && text.len() <= MAX_TEXT).ok_or_else(|| {
            refusal!(Malformed, "the secret {name} is not text of up to 127 KiB; deliver it as a file")
        })
    }
}

impl ContainerGrant {
    /// Every secret that it gets, in any form.
    pub fn secret_names(&self) -> BTreeSet<&SecretName> {
        let Secrets { variables, args, files } = &self.secrets;
        let pods_variables =
            self.member.iter().flat_map(|member| &member.variables).filter_map(|variable| {
                if let Value::Secret(name) = &variable.value { Some(name) } else { None }
            });
        let copies = self.member.iter().flat_map(|member| member.copies.values());
        let files = files.values().chain(copies.flat_map(|copied| copied.secrets.values()));
        variables.values().chain(args).chain(pods_variables).chain(files.map(|file| &file.secret)).collect()
    }
}

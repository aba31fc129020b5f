//! A pod's variables: what the grant fixes, and the few kinds of value that Kubernetes adds by itself.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};
use tcx_pki::{Result, require};

use super::Member;
use crate::{
    ContainerRequest, is_host_name, is_plain_name,
    request::{DEFAULT_PATH, DEFAULT_TERM},
    secrets::SecretName,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variable {
    pub name: String,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    Fixed(String),
    /// With `$(NAME)` expanded.
    Expanded(String),
    Host(Shape),
    /// The kubelet does not have it, and so leaves it out.
    Secret(SecretName),
}

/// What a value of the host's may look like. But for `Any`, none can hold a space, a path or an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    /// Such as a pod's or a node's.
    Name,
    /// A name, or nothing.
    Label,
    /// IP addresses, between commas.
    Addresses,
    Number,
    /// It may be left out, too.
    Any,
}

/// The Services whose addresses the host may add, in variables that neither the image nor the grant sets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Services {
    /// The API server's alone.
    #[default]
    Kubernetes,
    All,
}

/// A request's variables, once they are known to be as granted.
pub(crate) struct Environment {
    /// The host's, which the image's own replace.
    pub defaults: Vec<String>,
    /// These replace the image's.
    pub granted: Vec<String>,
    /// What `$(NAME)` can refer to.
    known: BTreeMap<String, String>,
}

impl Variable {
    pub(super) fn validate(&self) -> Result<()> {
        require!(
            !self.name.is_empty() && !self.name.contains(['=', '\0']),
            Malformed,
            "a variable's name is empty or holds '='"
        );
        Ok(())
    }
}

impl Shape {
    pub fn fits(self, value: &str) -> bool {
        match self {
            Self::Name => !value.is_empty() && Self::Label.fits(value),
            Self::Label => is_plain_name(value, 253) && !value.starts_with(['-', '.']),
            Self::Addresses => value.split(',').all(|address| address.parse::<IpAddr>().is_ok()),
            Self::Number => value.bytes().all(|byte| byte.is_ascii_digit()) && value.parse::<u64>().is_ok(),
            Self::Any => true,
        }
    }
}

impl Services {
    fn include(self, name: &str, value: &str) -> bool {
        let is_name = name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
        let is_protocol = |text| matches!(text, "tcp" | "udp" | "sctp");
        let is_url = value.split_once("://").is_some_and(|(protocol, address)| {
            is_protocol(protocol) && address.parse::<SocketAddr>().is_ok()
        });
        let is_port = Shape::Number.fits(value) && value.parse::<u16>().is_ok();
        let is_address = value.parse::<IpAddr>().is_ok();
        let fits = match name.rsplit('_').collect::<Vec<_>>()[..] {
            ["HOST", "SERVICE", _, ..] if is_address => true,
            ["PORT", _, ..] if is_url => true,
            ["TCP" | "UDP" | "SCTP", _, "PORT", _, ..] if is_url => true,
            ["PROTO", "TCP" | "UDP" | "SCTP", _, "PORT", _, ..] if is_protocol(value) => true,
            ["PORT", "TCP" | "UDP" | "SCTP", _, "PORT", _, ..] if is_port => true,
            ["ADDR", "TCP" | "UDP" | "SCTP", _, "PORT", _, ..] if is_address => true,
            _ => is_port && (name.ends_with("_SERVICE_PORT") || name.contains("_SERVICE_PORT_")),
        };
        let is_api_servers =
            ["KUBERNETES_SERVICE_", "KUBERNETES_PORT"].iter().any(|own| name.starts_with(own));
        is_name && fits && (self == Self::All || is_api_servers)
    }
}

impl Environment {
    /// Or the first variable that is not as granted. That quotes no value.
    pub fn of(member: &Member, request: &ContainerRequest) -> Result<Self, String> {
        Self::with(member, request, None)
    }

    /// With `secrets` it is what the container gets, and is no longer compared with the kubelet's.
    pub fn with(
        member: &Member,
        request: &ContainerRequest,
        secrets: Option<&BTreeMap<&SecretName, &str>>,
    ) -> Result<Self, String> {
        let mut asked = BTreeMap::new();
        for variable in &request.env {
            let pair = variable.split_once('=').filter(|_| !variable.contains('\0'));
            let (name, value) = pair.ok_or("a variable that is not NAME=VALUE (env)")?;
            if asked.insert(name, value).is_some() {
                return Err(format!("the variable {name:?} twice (env)"));
            }
        }
        let mut own = Self { defaults: Vec::new(), granted: Vec::new(), known: BTreeMap::new() };
        for (&name, &value) in &asked {
            let variable = format!("{name}={value}");
            if member.variables.iter().any(|granted| granted.name == name) {
                continue;
            } else if variable == DEFAULT_PATH
                || (request.terminal && variable == DEFAULT_TERM)
                || (name == "HOSTNAME" && is_host_name(value))
            {
                own.defaults.push(variable);
                continue;
            } else if member.services.include(name, value) {
                own.defaults.push(variable);
            } else if member.host_prefixes.iter().any(|prefix| name.starts_with(prefix)) {
                own.granted.push(variable);
            } else {
                return Err(format!("the variable {name:?} (env)"));
            }
            own.known.insert(name.into(), value.into());
        }

        let changed = |name: &str| match asked.contains_key(name) {
            true => format!("this value of the variable {name:?} (env)"),
            false => format!("leaving out the variable {name:?} (env)"),
        };
        for Variable { name, value } in &member.variables {
            let value = match (value, asked.get(name.as_str())) {
                (Value::Fixed(value), _) => value.clone(),
                (Value::Expanded(template), _) => own.expand(template),
                (Value::Host(shape), Some(&value)) if shape.fits(value) => value.into(),
                (Value::Host(Shape::Any), None) => continue,
                (Value::Secret(secret), _) => match secrets.and_then(|all| all.get(secret)) {
                    Some(&value) => value.into(),
                    None => continue,
                },
                (Value::Host(_), _) => return Err(changed(name)),
            };
            own.granted.push(format!("{name}={value}"));
            own.known.insert(name.clone(), value);
        }
        let mut names = member.variables.iter().map(|variable| variable.name.as_str());
        match names.find(|name| own.known.get(*name).map(String::as_str) != asked.get(name).copied()) {
            Some(name) if secrets.is_none() => Err(changed(name)),
            _ => Ok(own),
        }
    }

    pub fn expand(&self, template: &str) -> String {
        expand(template, |name| self.known.get(name).map(String::as_str))
    }

    pub fn expand_all<'a>(&self, templates: impl IntoIterator<Item = &'a String>) -> Vec<String> {
        templates.into_iter().map(|template| self.expand(template)).collect()
    }
}

/// As the kubelet does: `$$` is `$`, and `$(NAME)` is its value, or stays if it has none.
pub fn expand<'a>(template: &str, value_of: impl Fn(&str) -> Option<&'a str>) -> String {
    let (mut text, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once('$') {
        text += before;
        rest = match after.strip_prefix('(').and_then(|reference| reference.split_once(')')) {
            Some((name, after)) => {
                text += &value_of(name).map_or_else(|| format!("$({name})"), str::to_owned);
                after
            }
            None => {
                text.push('$');
                after.strip_prefix('$').unwrap_or(after)
            }
        };
    }
    text + rest
}

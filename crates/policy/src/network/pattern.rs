//! Which VMs a rule means.

use std::{collections::BTreeSet, fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use tcx_pki::{Digest, Name, Refusal, Result, refusal, require, statements::Receipt};

use crate::check_id_prefix;

/// `[OWNER/]NAME`, `[OWNER/]*`, `[OWNER/]grant:ID` or `[OWNER/]image:ID`. It always means one owner's
/// VMs, the rule's own if it names none: any owner can put any name or image into a grant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern {
    owner: Option<Name>,
    which: Which,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Which {
    Any,
    Named(Name),
    Grant(String),
    Image(String),
}

/// A VM is among them if it matches any.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peers(BTreeSet<Pattern>);

impl Pattern {
    /// `own` is the owner of the rule.
    pub fn matches(&self, own: &Name, peer: &Receipt) -> bool {
        let begins = |id: &Digest, prefix: &str| id.to_string().starts_with(prefix);
        peer.owner == *self.owner.as_ref().unwrap_or(own)
            && match &self.which {
                Which::Any => true,
                Which::Named(name) => peer.names.contains(name),
                Which::Grant(prefix) => begins(&peer.grant, prefix),
                Which::Image(prefix) => peer.images.iter().any(|image| begins(image, prefix)),
            }
    }

    /// The owner and the name, if it is by name.
    pub fn as_name<'a>(&'a self, own: &'a Name) -> Option<(&'a Name, &'a Name)> {
        let Which::Named(name) = &self.which else { return None };
        Some((self.owner.as_ref().unwrap_or(own), name))
    }
}

impl Peers {
    pub fn has(&self, own: &Name, peer: &Receipt) -> bool {
        self.0.iter().any(|pattern| pattern.matches(own, peer))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// For people: with every owner written out.
    pub fn describe(&self, own: &Name) -> String {
        let whole = |one: &Pattern| Pattern { owner: one.owner.clone().or(Some(own.clone())), ..one.clone() };
        self.0.iter().map(|pattern| whole(pattern).to_string()).collect::<Vec<_>>().join(", ")
    }

    pub(super) fn extend(&mut self, more: &Self) {
        self.0.extend(more.0.iter().cloned());
    }
}

impl FromStr for Peers {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        text.split(',').map(str::parse).collect::<Result<_>>().map(Self)
    }
}

impl FromStr for Pattern {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let parse = || -> Result<Self> {
            let (owner, rest) = match text.split_once('/') {
                Some((owner, rest)) => (Some(owner.parse()?), rest),
                None => (None, text),
            };
            let which = match rest.split_once(':') {
                None if rest == "*" => Which::Any,
                None => Which::Named(rest.parse()?),
                Some((kind, id)) => {
                    require!(matches!(kind, "grant" | "image"), Malformed, "");
                    check_id_prefix(id)?;
                    if kind == "grant" { Which::Grant(id.into()) } else { Which::Image(id.into()) }
                }
            };
            Ok(Self { owner, which })
        };
        parse().map_err(|_| {
            refusal!(
                Malformed,
                "{text:?} is not a peer; write a lower-case NAME, *, grant:ID or image:ID (12 hex digits or more), after OWNER/ if it is another's, and put ';' between rules"
            )
        })
    }
}

impl TryFrom<String> for Pattern {
    type Error = Refusal;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.to_string()
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.owner.iter().try_for_each(|owner| write!(f, "{owner}/"))?;
        match &self.which {
            Which::Any => f.write_str("*"),
            Which::Named(name) => write!(f, "{name}"),
            Which::Grant(id) => write!(f, "grant:{id}"),
            Which::Image(id) => write!(f, "image:{id}"),
        }
    }
}

//! An owner's further credentials, each of which may do only some of what the owner may.

use std::{collections::BTreeSet, fmt, str::FromStr};

use crate::{Name, Peer, Refusal, Result, refusal, require};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Power {
    Seal,
    /// Also storing the secrets and making the volumes that grants name.
    Grant,
    Logs,
    /// All of the owner's console but the logs.
    Exec,
}

/// What a credential's certificate says besides its owner.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub name: Name,
    pub powers: BTreeSet<Power>,
}

impl Power {
    pub const ALL: [Self; 4] = [Self::Seal, Self::Grant, Self::Logs, Self::Exec];
}

impl fmt::Display for Power {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Seal => "seal",
            Self::Grant => "grant",
            Self::Logs => "logs",
            Self::Exec => "exec",
        })
    }
}

impl FromStr for Power {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.into_iter().find(|power| power.to_string() == text);
        found.ok_or_else(|| refusal!(Malformed, "{text:?} is not seal, grant, logs or exec"))
    }
}

impl Scope {
    /// `powers` are between commas.
    pub fn parse(name: &str, powers: &str) -> Result<Self> {
        Ok(Self { name: name.parse()?, powers: powers.split(',').map(str::parse).collect::<Result<_>>()? })
    }

    /// Between commas.
    pub fn listed(&self) -> String {
        self.powers.iter().map(Power::to_string).collect::<Vec<_>>().join(",")
    }

    /// What follows the owner in its certificate's URI. A release that knows no scopes refuses that.
    pub(crate) fn path(&self) -> String {
        format!("/credential/{}/{}", self.name, self.listed().replace(',', "."))
    }

    /// Takes any scope off the end of a URI.
    pub(crate) fn split(uri: &str) -> Result<(&str, Option<Self>)> {
        match uri.rsplitn(4, '/').collect::<Vec<_>>()[..] {
            [powers, name, "credential", rest] if rest.split('/').nth(3) == Some("owner") => {
                Ok((rest, Some(Self::parse(name, &powers.replace('.', ","))?)))
            }
            _ => Ok((uri, None)),
        }
    }
}

impl Peer {
    pub fn require(&self, power: Power) -> Result<()> {
        let Some(scope) = &self.scope else { return Ok(()) };
        require!(
            scope.powers.contains(&power),
            NotGranted,
            "credential {} is limited to {}, and this needs {power}; use one from `tcx credential create --allow {power}`",
            scope.name,
            scope.listed()
        );
        Ok(())
    }

    /// For what no credential may do.
    pub fn require_unlimited(&self) -> Result<()> {
        self.scope.as_ref().map_or(Ok(()), |Scope { name, .. }| {
            Err(refusal!(
                NotGranted,
                "this needs the identity of owner {}, and not its credential {name}; unset TCX_CREDENTIAL",
                self.subject.name
            ))
        })
    }

    /// For the end of an audit event.
    pub fn via(&self) -> String {
        self.scope.as_ref().map(|scope| format!(" credential={}", scope.name)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_owners_uri_has_a_scope() {
        let scope = Scope::parse("credential", "exec,seal").unwrap();
        let own = "spiffe://d/owner/credential";
        assert_eq!(Scope::split(&format!("{own}{}", scope.path())).unwrap(), (own, Some(scope.clone())));
        for uri in [own, "spiffe://d/vm/credential/owner/a", &format!("spiffe://d/host/a{}", scope.path())] {
            assert_eq!(Scope::split(uri).unwrap(), (uri, None));
        }
        assert!(Scope::split("spiffe://d/owner/a/credential/ci/seal.fly").is_err());
        assert!(Scope::split("spiffe://d/owner/a/credential/ci/").is_err());
    }
}

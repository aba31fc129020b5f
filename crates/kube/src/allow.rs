//! What the tenant hands to the host by name.

use std::{cell::RefCell, collections::BTreeSet, fmt, str::FromStr};

const KINDS: [&str; 9] =
    ["configmap", "secret", "volume", "rollback", "subpath", "annotation", "stdin", "message", "port"];

/// `KIND/NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Allow {
    kind: &'static str,
    name: String,
}

/// All that is allowed, and which of it the input has asked for.
pub(crate) struct Allowed<'a> {
    all: &'a [Allow],
    used: RefCell<BTreeSet<Allow>>,
}

impl FromStr for Allow {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parsed = text.split_once('/').filter(|(_, name)| !name.is_empty()).and_then(|(kind, name)| {
            Some(Self {
                kind: KINDS.into_iter().find(|known| known.eq_ignore_ascii_case(kind))?,
                name: name.into(),
            })
        });
        parsed.ok_or_else(|| format!("write KIND/NAME, where KIND is one of {}", KINDS.join(", ")))
    }
}

impl fmt::Display for Allow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)
    }
}

impl<'a> Allowed<'a> {
    pub fn new(all: &'a [Allow]) -> Self {
        Self { all, used: RefCell::default() }
    }

    pub fn has(&self, kind: &str, name: &str) -> bool {
        let found = self.all.iter().find(|allow| allow.kind == kind && allow.name == name);
        self.used.borrow_mut().extend(found.cloned());
        found.is_some()
    }

    /// A refusal's text for each that nothing has asked for.
    pub fn unused(&self) -> Vec<String> {
        let used = self.used.borrow();
        let explain = |allow: &Allow| {
            let wanted = match allow.kind {
                "configmap" | "secret" => "no container uses one of that name",
                "volume" => "no container mounts a host's or a downward-API volume of that name",
                "rollback" => "no container mounts a claim of that name as an encrypted volume",
                "subpath" => "no `subPathExpr` of an emptyDir of that name depends on the host",
                "annotation" => "no variable or file reads that annotation from the host",
                "stdin" => "no container of that name has `stdin` or `tty`",
                "message" => "no container has that name",
                _ => "no container has that TCP `containerPort`",
            };
            format!("--allow {allow} matches nothing: {wanted}; correct it, or leave it out")
        };
        self.all.iter().filter(|allow| !used.contains(*allow)).map(explain).collect()
    }
}

//! A request's options. None needs percent-encoding.

use std::collections::BTreeMap;

use tcx_pki::{Result, refusal, require};

pub struct Query<'a>(BTreeMap<&'a str, &'a str>);

impl<'a> Query<'a> {
    /// `known` has the names that it may hold, between spaces. A misspelt `aad` must not go unnoticed.
    pub fn parse(text: &'a str, known: &str) -> Result<Self> {
        let mut options = BTreeMap::new();
        for pair in text.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            require!(
                known.split_whitespace().any(|known| known == name),
                Malformed,
                "there is no option {name:?} here; there are: {}",
                if known.is_empty() { "none" } else { known }
            );
            require!(options.insert(name, value).is_none(), Malformed, "`{name}` is given twice; keep one");
        }
        Ok(Self(options))
    }

    pub fn get(&self, name: &str) -> Option<&'a str> {
        self.0.get(name).copied()
    }

    /// Whether it is the second. The first is the default.
    pub fn choice(&self, name: &str, [first, second]: [&str; 2]) -> Result<bool> {
        let value = self.get(name).unwrap_or(first);
        require!(
            value == first || value == second,
            Malformed,
            "`{name}` is {first} or {second}, not {value:?}"
        );
        Ok(value == second)
    }

    pub fn hex(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.get(name).map(hex::decode).transpose().map_err(|_| refusal!(Malformed, "write `{name}` in hex"))
    }
}

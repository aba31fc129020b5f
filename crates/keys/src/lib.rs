//! The key service: keys that an application can use, and never read. It does no I/O.
//!
//! `docs/applications.md` has its routes.
#![forbid(unsafe_code)]

mod key;
mod query;
mod sealing;

use std::collections::BTreeMap;

use serde_json::json;
use tcx_pki::{Digest, Name, Result, Secret, random, refusal, require};

use crate::{
    key::{Key, Kind},
    query::Query,
    sealing::Scopes,
};

/// Of what is sealed, encrypted or digested at once.
pub const MAX_DATA: usize = 1 << 20;
/// Room for that once it is sealed or encrypted.
pub const MAX_BODY: usize = MAX_DATA + 1024;
const MAX_KEYS: usize = 1024;
const MAX_RANDOM: usize = 64 << 10;

pub struct Service {
    keys: BTreeMap<Name, Entry>,
    scopes: Scopes,
}

struct Entry {
    key: Key,
    origin: Origin,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Random,
    Lasting,
    /// It cannot be removed, so no process can put another in its place.
    Granted,
}

pub enum Answer {
    Bytes(Vec<u8>),
    Json(serde_json::Value),
}

impl Service {
    /// With the workload's sealing keys, by scope. The first is the default.
    pub fn new(scopes: Vec<(String, Secret)>) -> Self {
        Self { keys: BTreeMap::new(), scopes: Scopes(scopes) }
    }

    /// A key of the grant's: the one in `secret`, or else a lasting P-256 key.
    pub fn grant(&mut self, name: &Name, secret: Option<&[u8]>) -> Result<()> {
        let key = match secret {
            Some(secret) => Key::parse(secret).map_err(|e| e.context(format!("the key {name}")))?,
            None => Key::derive(Kind::P256, self.scopes.choose(None)?.1, name),
        };
        self.keys.insert(name.clone(), Entry { key, origin: Origin::Granted });
        Ok(())
    }

    /// `path` is what follows `/v1/`.
    pub fn answer(&mut self, method: &str, path: &str, query: &str, body: &[u8]) -> Result<Answer> {
        let parts: Vec<_> = path.split('/').collect();
        let is_plain = !matches!(parts.last(), Some(&"unseal" | &"decrypt"));
        require!(
            !is_plain || body.len() <= MAX_DATA,
            Malformed,
            "the body has more than 1 MiB; send it in parts"
        );
        let options = |known| Query::parse(query, known);
        Ok(match (method, &parts[..]) {
            ("GET", ["random"]) => {
                Answer::Bytes(random_bytes(options("bytes")?.get("bytes").unwrap_or("32"))?)
            }
            ("POST", ["sha256"]) => options("").map(|_| Answer::Bytes(Digest::of(body).0.into()))?,
            ("POST", ["seal"]) => Answer::Bytes(self.scopes.seal(options("to")?.get("to"), body)?),
            ("POST", ["unseal"]) => options("").and_then(|_| self.scopes.unseal(body)).map(Answer::Bytes)?,
            ("GET", ["keys"]) => {
                options("").map(|_| Answer::Json(self.keys.iter().map(describe).collect()))?
            }
            ("PUT", ["keys", name]) => self.generate(name.parse()?, &options("type lasting to")?)?,
            ("DELETE", ["keys", name]) => options("").and_then(|_| self.remove(name))?,
            ("GET", ["keys", name]) => options("")
                .and_then(|_| self.find(name)?.key.public_pem())
                .map(|pem| Answer::Bytes(pem.into()))?,
            ("POST", ["keys", name, operation]) => {
                Answer::Bytes(operate(&self.find(name)?.key, operation, query, body)?)
            }
            _ => {
                return Err(refusal!(
                    NotFound,
                    "there is no route {method} /v1/{path}; check the method and the path"
                ));
            }
        })
    }

    fn generate(&mut self, name: Name, options: &Query<'_>) -> Result<Answer> {
        require!(
            !self.keys.contains_key(&name),
            NameTaken,
            "there is a key {name} already; use it, or remove it"
        );
        require!(self.keys.len() < MAX_KEYS, OverQuota, "the VM has {MAX_KEYS} keys; remove some");
        let kind = if options.choice("type", ["p256", "aes256"])? { Kind::Aes } else { Kind::P256 };
        let entry = if options.choice("lasting", ["false", "true"])? {
            Entry {
                key: Key::derive(kind, self.scopes.choose(options.get("to"))?.1, &name),
                origin: Origin::Lasting,
            }
        } else {
            require!(options.get("to").is_none(), Malformed, "`to` is for a lasting key; add lasting=true");
            Entry { key: Key::derive(kind, &Secret::random(), &name), origin: Origin::Random }
        };
        let answer = Answer::Json(describe((&name, &entry)));
        self.keys.insert(name, entry);
        Ok(answer)
    }

    fn remove(&mut self, name: &str) -> Result<Answer> {
        require!(
            self.find(name)?.origin != Origin::Granted,
            NotGranted,
            "the key {name} is the grant's, and stays"
        );
        self.keys.remove(&name.parse()?);
        Ok(Answer::Bytes(Vec::new()))
    }

    fn find(&self, name: &str) -> Result<&Entry> {
        let absent = || refusal!(NotFound, "there is no key {name}; make one with PUT /v1/keys/{name}");
        self.keys.get(&name.parse()?).ok_or_else(absent)
    }
}

fn operate(key: &Key, operation: &str, query: &str, body: &[u8]) -> Result<Vec<u8>> {
    let options = |known| Query::parse(query, known);
    match operation {
        "sign" => {
            let options = options("input format")?;
            let digest = Digest::of(body).0;
            let digest = if options.choice("input", ["message", "digest"])? { body } else { &digest };
            key.sign(digest, options.choice("format", ["der", "raw"])?)
        }
        "ecdh" => options("").and_then(|_| key.agree(body)),
        "encrypt" => {
            let options = options("aad nonce")?;
            let nonce = options.hex("nonce")?.unwrap_or_else(|| random::<12>().into());
            key.encrypt(&nonce, &options.hex("aad")?.unwrap_or_default(), body)
        }
        "decrypt" => key.decrypt(&options("aad")?.hex("aad")?.unwrap_or_default(), body),
        _ => Err(refusal!(
            NotFound,
            "a key has no operation {operation:?}; use sign, ecdh, encrypt or decrypt"
        )),
    }
}

fn describe((name, Entry { key, origin }): (&Name, &Entry)) -> serde_json::Value {
    let origin = match origin {
        Origin::Random => "random",
        Origin::Lasting => "lasting",
        Origin::Granted => "granted",
    };
    json!({"name": name, "type": key.kind().name(), "origin": origin, "point": key.point().map(hex::encode)})
}

fn random_bytes(count: &str) -> Result<Vec<u8>> {
    let count = count.parse().ok().filter(|count| *count <= MAX_RANDOM);
    let count = count.ok_or_else(|| refusal!(Malformed, "`bytes` is a number up to {MAX_RANDOM}"))?;
    Ok(std::iter::repeat_with(random::<256>).flatten().take(count).collect())
}

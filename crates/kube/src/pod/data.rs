//! The ConfigMaps and Secrets that a pod refers to.

use std::collections::BTreeMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use tcx_policy::secrets::SecretName;

use super::Pod;
use crate::{field::Field, object::Object};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    ConfigMap,
    Secret,
}

#[derive(Default, PartialEq, Eq)]
pub struct Contents {
    /// What variables can refer to.
    pub values: BTreeMap<String, Vec<u8>>,
    /// A ConfigMap's `binaryData`, which only volumes have.
    pub binary: BTreeMap<String, Vec<u8>>,
}

pub enum Data {
    Pinned(Contents),
    /// With what it holds for now, if it is in the input.
    Hosts(Option<Contents>),
    /// By key, at the Deploy Service.
    Stored(BTreeMap<String, SecretName>),
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::ConfigMap => "ConfigMap",
            Self::Secret => "Secret",
        }
    }
}

/// The one that `source` names under `key`. It is refused unless it is in the input, is stored or is allowed.
pub(super) fn find(pod: &Pod<'_>, kind: Kind, source: &Field<'_>, key: &str) -> Option<Data> {
    let reference = source.get(key);
    let (name, title) = (reference.required_text()?, kind.name());
    let is_it =
        |object: &&Object<'_>| object.group.is_empty() && object.kind == title && object.name() == Some(name);
    let (here, elsewhere): (Vec<_>, Vec<_>) = pod
        .context
        .objects
        .iter()
        .filter(is_it)
        .partition(|object| object.namespace() == pod.object.namespace());
    let contents = here.first().map(|object| read(kind, &object.root));
    for other in here.iter().skip(1).filter(|other| Some(read(kind, &other.root)) != contents) {
        other.root.refuse(format!("the input has {title} {name} already, with other contents; keep one"));
    }

    let lower = title.to_lowercase();
    if pod.allows(&lower, name) || (pod.context.is_checking && contents.is_none()) {
        return Some(Data::Hosts(contents));
    }
    if let Some(import) =
        pod.context.import.filter(|_| kind == Kind::Secret && (contents.is_some() || elsewhere.is_empty()))
    {
        let values = contents.map(|contents| contents.values);
        return import.take((pod.object.namespace(), name), values, source).map(Data::Stored);
    }
    match here.first() {
        Some(object) if kind == Kind::Secret => object.root.warn(format!(
            "the cluster can read Secret {name}, though it cannot change it; pass `--import-secrets` to keep it from the cluster"
        )),
        Some(_) => {}
        None => {
            let cure = match elsewhere.is_empty() {
                true => "add it to the input",
                false => "give it and the workload the same `namespace`",
            };
            reference.refuse(format!(
                "{title} {name} is not pinned, so the host would choose what it holds; {cure}, or pass `--allow {lower}/{name}`"
            ));
        }
    }
    contents.map(Data::Pinned)
}

/// Refuses a `key` that a pinned one lacks, unless its `source` is optional.
pub(super) fn missing(source: &Field<'_>, key: &Field<'_>) {
    if let Some(name) = key.text().filter(|_| !source.get("optional").is_true()) {
        key.refuse(format!(
            "there is no key {name:?} in what this refers to; add it, or set `optional: true`"
        ));
    }
}

/// The same for a stored one. There, `optional` may be only what an earlier import wrote.
pub(super) fn not_stored(source: &Field<'_>, key: &Field<'_>) {
    missing(source, key);
    if let Some(name) = key.text().filter(|_| source.get("optional").is_true()) {
        key.warn(format!("this Secret has no key {name:?}, so the container goes without it"));
    }
}

fn read(kind: Kind, root: &Field<'_>) -> Contents {
    let entries = |key, is_encoded| {
        root.get(key).entries().into_iter().map(move |(name, field)| {
            let text = field.text().unwrap_or_default();
            let bytes = match is_encoded {
                true => STANDARD.decode(text.replace(['\r', '\n'], "")).unwrap_or_else(|_| {
                    field.refuse(format!("`{name}` is not base64; encode it"));
                    Vec::new()
                }),
                false => text.into(),
            };
            (name.to_owned(), bytes)
        })
    };
    match kind {
        Kind::ConfigMap => Contents {
            values: entries("data", false).collect(),
            binary: entries("binaryData", true).collect(),
        },
        Kind::Secret => Contents {
            values: entries("data", true).chain(entries("stringData", false)).collect(),
            ..Contents::default()
        },
    }
}

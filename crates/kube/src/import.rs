//! Moving the input's Secrets to the Deploy Service.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use tcx_policy::secrets::{MAX_BYTES, SecretName};

use crate::{Change, field::Field, object::Object, yaml::Value};

/// What is to be stored, and the changes that take it out of the YAML.
#[derive(Default)]
pub struct Imported {
    pub values: BTreeMap<SecretName, Vec<u8>>,
    pub changes: Vec<Change>,
}

pub(crate) struct Import<'a> {
    /// The owner's secrets so far.
    stored: &'a BTreeSet<SecretName>,
    found: RefCell<Imported>,
    /// The namespace and name of each Secret that was moved.
    moved: RefCell<BTreeSet<String>>,
}

impl<'a> Import<'a> {
    pub fn new(stored: &'a BTreeSet<SecretName>) -> Self {
        Self { stored, found: RefCell::default(), moved: RefCell::default() }
    }

    /// The secret for each key of the Secret `name`, which `source` refers to. It has `values` if it is in the input.
    pub fn take(
        &self,
        (namespace, name): (Option<&str>, &str),
        values: Option<BTreeMap<String, Vec<u8>>>,
        source: &Field<'_>,
    ) -> Option<BTreeMap<String, SecretName>> {
        let (prefix, mut found, mut keys) =
            (prefix(namespace, name), self.found.borrow_mut(), BTreeMap::new());
        if let Some(values) = values {
            for (key, value) in values {
                let secret: SecretName = source.check(format!("{prefix}{key}").parse())?;
                if value.len() > MAX_BYTES {
                    source.refuse(format!(
                        "the key {key:?} of Secret {name} has more than 1 MiB; put it in the image"
                    ));
                }
                found.values.insert(secret.clone(), value);
                keys.insert(key, secret);
            }
            self.moved.borrow_mut().insert(prefix);
        } else {
            keys.extend(keys_of(self.stored, &prefix).map(|(key, secret)| (key.into(), secret.clone())));
            if keys.is_empty() {
                source.refuse(format!(
                    "Secret {name} is neither in the input nor stored; add it, run `tcx secret set {prefix}KEY`, or pass `--allow secret/{name}`"
                ));
                return None;
            }
        }
        // The kubelet then starts the pod without it.
        found.changes.push(Change::new(source.get("optional"), Value::Bool(true)));
        Some(keys)
    }

    /// Once every workload has been reviewed.
    pub fn finish(self, objects: &[Object<'_>]) -> Imported {
        let (mut found, moved) = (self.found.into_inner(), self.moved.into_inner());
        for object in objects.iter().filter(|object| object.group.is_empty() && object.kind == "Secret") {
            let prefix = prefix(object.namespace(), object.name().unwrap_or_default());
            if !moved.contains(&prefix) {
                object.root.warn(format!(
                    "{object} stays in the output, where the cluster can read it: it is allowed, or no container's variable or file comes from it"
                ));
            } else if object.root.path.is_empty() {
                let root = &object.root;
                if object.namespace().is_none() {
                    root.warn(format!("{object} has no `namespace`, so {prefix}KEY is one secret for every namespace that it is applied in; give it one if their values differ"));
                }
                for (_, stale) in
                    keys_of(self.stored, &prefix).filter(|(_, secret)| !found.values.contains_key(*secret))
                {
                    root.warn(format!(
                        "{object} no longer has a key that is stored; remove it with `tcx secret rm {stale}`"
                    ));
                }
                if let Some(user) = objects.iter().find(|other| is_needed_by(object, other)) {
                    root.refuse(format!(
                        "the cluster itself needs {object}, for {user}; give that a Secret of its own, or pass `--allow {object}`"
                    ));
                }
                found.changes.push(Change::new(object.root.clone(), Value::Null));
            } else {
                object.root.refuse(format!(
                    "{object} cannot be taken out of its list; make it a document of its own"
                ));
            }
        }
        found
    }
}

fn prefix(namespace: Option<&str>, name: &str) -> String {
    namespace.into_iter().chain([name]).map(|part| format!("{part}/")).collect()
}

fn keys_of<'a>(
    stored: &'a BTreeSet<SecretName>,
    prefix: &str,
) -> impl Iterator<Item = (&'a str, &'a SecretName)> {
    stored.iter().filter_map(move |secret| {
        Some((secret.as_str().strip_prefix(prefix).filter(|key| !key.contains('/'))?, secret))
    })
}

/// To pull its images, or to end an Ingress's TLS.
fn is_needed_by(secret: &Object<'_>, other: &Object<'_>) -> bool {
    let (list, key) = match other.template() {
        Some(template) => (template.at(&["spec", "imagePullSecrets"]), "name"),
        None if other.kind == "Ingress" => (other.root.at(&["spec", "tls"]), "secretName"),
        None => return false,
    };
    other.namespace() == secret.namespace()
        && list.items().iter().any(|item| item.get(key).text() == secret.name())
}

//! Kubernetes objects, and which of them make pods.

use std::fmt;

use crate::{field::Field, yaml::Value};

pub struct Object<'a> {
    /// Empty for the core group.
    pub group: &'a str,
    pub kind: &'a str,
    pub root: Field<'a>,
}

impl<'a> Object<'a> {
    /// The object at `root`, or a list's. Those of a `PodList`, say, take its `apiVersion` and its kind.
    pub fn all_in(root: Field<'a>, implied: Option<(&'a str, &'a str)>) -> Vec<Self> {
        match root.value() {
            Value::Null => return Vec::new(),
            Value::Map(_) => {}
            _ => {
                root.refuse("this is not a Kubernetes object, which has `apiVersion` and `kind`; remove it");
                return Vec::new();
            }
        }
        let (version, kind) = (root.get("apiVersion"), root.get("kind"));
        let named = match implied {
            Some(implied) if !kind.is_set() => Some(implied),
            _ => version.required_text().zip(kind.required_text()),
        };
        let Some((version, kind)) = named else { return Vec::new() };
        let items = root.get("items");
        // kubectl goes by `items`, whatever the kind.
        if matches!(items.value(), Value::List(_)) {
            let implied =
                kind.strip_suffix("List").filter(|kind| !kind.is_empty()).map(|kind| (version, kind));
            return items.items().into_iter().flat_map(|item| Self::all_in(item, implied)).collect();
        }
        vec![Self { group: version.split_once('/').map_or("", |(group, _)| group), kind, root }]
    }

    pub fn name(&self) -> Option<&'a str> {
        self.root.at(&["metadata", "name"]).text()
    }

    pub fn namespace(&self) -> Option<&'a str> {
        self.root.at(&["metadata", "namespace"]).text()
    }

    /// What holds the `metadata` and the `spec` of its pods, if it makes any.
    pub fn template(&self) -> Option<Field<'a>> {
        Some(match (self.group, self.kind) {
            ("", "Pod") => self.root.clone(),
            ("", "ReplicationController")
            | ("apps", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet") => {
                self.root.at(&["spec", "template"])
            }
            _ => self.job()?.get("template"),
        })
    }

    /// The `spec` of the Job that it is or makes.
    pub fn job(&self) -> Option<Field<'a>> {
        match (self.group, self.kind) {
            ("batch", "Job") => Some(self.root.get("spec")),
            ("batch", "CronJob") => Some(self.root.at(&["spec", "jobTemplate", "spec"])),
            _ => None,
        }
    }

    /// For one that has no [`Self::template`], and may make pods all the same.
    pub fn warn_of_containers(&self) {
        if has_containers(self.root.value()) {
            self.root.warn(format!(
                "{self} has containers, but tcx does not know its apiVersion and kind: it is left as it is, and its pods are not confidential"
            ));
        }
    }
}

impl fmt::Display for Object<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name().or_else(|| self.root.at(&["metadata", "generateName"]).text());
        write!(f, "{}/{}", self.kind.to_lowercase().escape_debug(), name.unwrap_or_default().escape_debug())
    }
}

fn has_containers(value: &Value) -> bool {
    match value {
        Value::List(items) => items.iter().any(|item| has_containers(&item.value)),
        Value::Map(map) => map.entries.iter().any(|(key, node)| {
            (key == "containers" && matches!(*node.value, Value::List(_))) || has_containers(&node.value)
        }),
        _ => false,
    }
}

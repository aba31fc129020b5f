//! What a review leaves: all of a grant but its images' ids, and the changes that name it in the YAML.

use std::{collections::BTreeMap, fmt};

use tcx_pki::{Digest, Name, Result, refusal};
use tcx_policy::{ContainerGrant, Grant, Terms, network::Network, pod::Pod};

use crate::{
    Place,
    field::Field,
    yaml::{self, Step, Value},
};

pub(crate) const RUNTIME_CLASS: &str = "tcx";
pub(crate) const DOMAIN_ANNOTATION: &str = "io.tcx.domain";
pub(crate) const GRANT_ANNOTATION: &str = "io.tcx.grant";

/// An object that makes pods.
pub struct Workload {
    /// Such as `deployment/web`.
    pub name: String,
    pub place: Place,
    /// The owner's volumes that its pods need, with the size of each whose claim is in the input.
    pub volumes: BTreeMap<Name, Option<u64>>,
    pub(crate) pod: Pod,
    pub(crate) network: Network,
    pub(crate) containers: Vec<Container>,
    pub(crate) annotation: Change,
    /// Those that depend on no id.
    pub(crate) changes: Vec<Change>,
}

pub(crate) struct Container {
    /// Its `image` is not yet known.
    pub grant: ContainerGrant,
    /// As it is written.
    pub image: String,
    pub image_field: Change,
}

/// What an `image:` stands for.
#[derive(Clone, Debug)]
pub struct Pinned {
    /// The id of the image's signed manifest.
    pub id: Digest,
    /// Where a node finds it, by digest.
    pub reference: String,
}

/// A new value for a field of the input.
#[derive(Clone)]
pub struct Change {
    pub(crate) document: usize,
    pub(crate) path: Vec<Step>,
    pub(crate) value: Value,
}

impl Change {
    pub(crate) fn new(field: Field<'_>, value: Value) -> Self {
        Self { document: field.document, path: field.path, value }
    }

    fn with_text(&self, text: String) -> Self {
        Self { value: Value::Text(text), ..self.clone() }
    }
}

/// It goes on from "must".
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let step = |step: &Step| match step {
            Step::Key(key) => format!(".{key}"),
            Step::Index(index) => format!("[{index}]"),
        };
        let path: String = self.path.iter().map(step).collect();
        match &self.value {
            Value::Null if path.is_empty() => f.write_str("leave this object out"),
            Value::Null => write!(f, "leave out {path}"),
            value => write!(f, "set {path} to {}", yaml::flow(value)),
        }
    }
}

impl Workload {
    /// Each container's name, and its `image:` as it is written.
    pub fn images(&self) -> impl Iterator<Item = (&Name, &str)> {
        self.containers.iter().map(|container| (&container.grant.name, container.image.as_str()))
    }

    /// Those of its changes that depend on no id.
    pub fn plain_changes(&self) -> &[Change] {
        &self.changes
    }

    /// Its terms, with what the YAML does not say taken from `common`, and the changes that make its pods
    /// run under them. `images` is by [`Input::images`](crate::Input::images).
    pub fn grant(&self, common: &Terms, images: &BTreeMap<String, Pinned>) -> Result<(Terms, Vec<Change>)> {
        let mut terms = Terms {
            containers: Vec::new(),
            pod: Some(self.pod.clone()),
            network: self.network.clone(),
            ..common.clone()
        }
        .settled();
        let mut changes = self.changes.clone();
        for Container { grant, image, image_field } in &self.containers {
            let pinned = images.get(image).ok_or_else(|| refusal!(Internal, "{image} was not resolved"))?;
            terms.containers.push(ContainerGrant { image: pinned.id, ..grant.clone() });
            changes.push(image_field.with_text(pinned.reference.clone()));
        }
        changes.push(self.annotation.with_text(Grant::new(&terms, None)?.id().to_string()));
        Ok((terms, changes))
    }
}

//! The VM's containers by id and by name, and what became of those that are gone.

use std::{collections::BTreeMap, sync::Arc};

use tcx_pki::{Name, Result, refusal};
use tcx_policy::{
    Policy,
    pod::{Progress, Stage},
};

use crate::container::Container;

#[derive(Default)]
pub(crate) struct Containers {
    /// The latest last.
    present: Vec<Arc<Container>>,
    gone: BTreeMap<Name, Progress>,
}

impl Containers {
    pub fn all(&self) -> &[Arc<Container>] {
        &self.present
    }

    pub fn has(&self, container: &Container) -> bool {
        self.present.iter().any(|present| std::ptr::eq(&**present, container))
    }

    pub fn add(&mut self, container: Container) {
        self.present.push(Arc::new(container));
    }

    /// `last` is its progress before its deletion ended it.
    pub fn remove(&mut self, container: &Arc<Container>, last: Progress) {
        self.present.retain(|other| !Arc::ptr_eq(other, container));
        note(&mut self.gone, container, Progress { is_live: false, ..last });
    }

    /// Of each name that has ever been created.
    pub fn progress(&self) -> BTreeMap<Name, Progress> {
        let mut all = self.gone.clone();
        self.present.iter().for_each(|container| note(&mut all, container, container.progress()));
        all
    }

    /// By any of the forms that `ProcessId.container` has.
    pub fn find(&self, wanted: &str, policy: Option<&Policy>) -> Result<Arc<Container>> {
        let name = match wanted.strip_prefix('/') {
            Some(name) => name,
            None if wanted.is_empty() => self.default_name(policy)?,
            None => {
                let found = self.present.iter().find(|container| container.id == wanted);
                return found.cloned().ok_or_else(|| refusal!(NotFound, "the VM has no such container"));
            }
        };
        let found = self.present.iter().rfind(|container| container.granted_as == name);
        found.cloned().ok_or_else(|| {
            refusal!(NotFound, "the VM runs no container {name:?} now; it has: {}", self.names())
        })
    }

    fn default_name<'a>(&'a self, policy: Option<&'a Policy>) -> Result<&'a str> {
        let mut granted = policy.iter().flat_map(|policy| &policy.terms().containers);
        let main =
            granted.find(|granted| granted.member.as_ref().is_some_and(|member| member.stage == Stage::Main));
        match (main, &self.present[..]) {
            (Some(main), _) => Ok(main.name.as_str()),
            (None, [only]) => Ok(&only.granted_as),
            (None, []) => Err(refusal!(NotFound, "the VM has no such container")),
            (None, _) => {
                Err(refusal!(NotFound, "the VM has several containers; name one of: {}", self.names()))
            }
        }
    }

    fn names(&self) -> String {
        self.present.iter().map(|container| container.granted_as.as_str()).collect::<Vec<_>>().join(", ")
    }
}

fn note(all: &mut BTreeMap<Name, Progress>, container: &Container, run: Progress) {
    let progress = all.entry(container.plan.name().clone()).or_default();
    progress.is_live |= run.is_live;
    progress.has_started |= run.has_started;
    progress.has_succeeded |= run.has_succeeded;
}

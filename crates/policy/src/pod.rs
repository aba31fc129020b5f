//! What a grant says of a Kubernetes pod, beyond what it says of any container.

mod copy;
mod order;
mod variables;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tcx_layer::PLACEHOLDER_COMMAND;
use tcx_pki::{Name, Result, require};

pub(crate) use self::variables::Environment;
pub use self::{
    copy::{Copied, Pin, check_file_name},
    order::{Progress, Restart, Stage},
    variables::{Services, Shape, Value, Variable, expand},
};
use crate::{ContainerGrant, ContainerRequest, grant::is_default, names::check_mount_point};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pod {
    /// The ports of the pod's loopback that the host may reach, as with `kubectl port-forward`.
    #[serde(skip_serializing_if = "is_default")]
    pub forwards: BTreeSet<u16>,
    /// The grant names no container: its owner brings each with its own terms, and the host may do nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub is_open: bool,
}

/// A container of a pod. The grant lists them in the pod's order, init containers and sidecars first.
///
/// Its `args` are expanded as `command` is, and `variables` stand in for its `env` and `host_env`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Member {
    pub stage: Stage,
    pub restart: Restart,
    /// In place of the image's entry point and command. `$(NAME)` is expanded.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
    /// In order: a later one may refer to an earlier one, or replace it.
    #[serde(skip_serializing_if = "is_default")]
    pub variables: Vec<Variable>,
    pub services: Services,
    /// The host may set any variable that begins with one of these, unless `variables` has it.
    #[serde(skip_serializing_if = "is_default")]
    pub host_prefixes: BTreeSet<String>,
    /// By path.
    #[serde(skip_serializing_if = "is_default")]
    pub scratch: BTreeMap<String, Scratch>,
    /// By path.
    #[serde(skip_serializing_if = "is_default")]
    pub copies: BTreeMap<String, Copied>,
    /// Where it may write a termination message.
    #[serde(skip_serializing_if = "is_default")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub host_reads_message: bool,
    /// Whether it is in the pod's PID namespace.
    #[serde(skip_serializing_if = "is_default")]
    pub shares_pids: bool,
    /// Besides the guest's own.
    #[serde(skip_serializing_if = "is_default")]
    pub masked_paths: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub read_only_paths: Vec<String>,
}

/// A mount of an `emptyDir`, which is private to the guest. Its first mount decides `memory` and `group`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scratch {
    pub volume: Name,
    /// Empty for all of it. In a grant, `$(NAME)` is expanded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub sub_path: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Its size in bytes if it is in memory, where zero is no size of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub memory: Option<u64>,
    /// The pod's `fsGroup`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<u32>,
}

/// The part of a request that only a pod's container has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemberRequest {
    pub scratch: BTreeMap<String, Scratch>,
    /// The paths at which files are copied in.
    pub copies: BTreeSet<String>,
    pub message: Option<String>,
    pub shares_pids: bool,
}

impl Member {
    pub(crate) fn validate(&self, container: &ContainerGrant) -> Result<()> {
        require!(
            container.env.is_empty() && container.host_env.is_empty() && is_default(&container.secrets),
            Malformed,
            "a pod's container has variables, and no env, host_env or secrets"
        );
        require!(
            self.stage != Stage::Init || self.restart != Restart::Always,
            Malformed,
            "an init container that always restarts is a sidecar"
        );
        self.variables.iter().try_for_each(Variable::validate)?;
        let mut paths = BTreeSet::new();
        let others = container.shares.keys().chain(container.tmpfs.keys()).chain(container.persistent.keys());
        for path in self.scratch.keys().chain(self.copies.keys()).chain(&self.message).chain(others) {
            check_mount_point("a volume", path)?;
            require!(paths.insert(path), Malformed, "two volumes are mounted at {path:?}; keep one");
        }
        self.copies.values().try_for_each(Copied::validate)
    }

    /// As [`ContainerRequest::excess`], for what differs in a pod.
    pub(crate) fn excess(&self, grant: &ContainerGrant, request: &ContainerRequest) -> Option<String> {
        let Some(asked) = &request.member else { return Some("a container outside its pod (member)".into()) };
        let environment = match Environment::of(self, request) {
            Ok(environment) => environment,
            Err(excess) => return Some(excess),
        };
        let args = environment.expand_all(self.command.iter().chain(&grant.args));
        if request.args != args && !(args.is_empty() && request.args == [PLACEHOLDER_COMMAND]) {
            return Some("this command or these arguments (args)".into());
        }
        if asked.shares_pids != self.shares_pids {
            return Some("this process namespace (shares_pids)".into());
        }
        let is_same = |path: &String| {
            self.scratch.get(path).zip(asked.scratch.get(path)).is_some_and(|(granted, asked)| {
                let sub_path = environment.expand(&granted.sub_path);
                (&granted.volume, granted.read_only) == (&asked.volume, asked.read_only)
                    && parts(&sub_path).eq(parts(&asked.sub_path))
            })
        };
        let pinned = self
            .copies
            .iter()
            .filter(|(_, copied)| !copied.pinned.is_empty() || !copied.secrets.is_empty())
            .map(|(path, _)| path);
        let mut added = asked.scratch.keys().filter(|path| !is_same(path)).chain(
            asked
                .copies
                .iter()
                .filter(|path| !self.copies.contains_key(*path))
                .chain(asked.message.iter().filter(|path| self.message.as_ref() != Some(path))),
        );
        let mut dropped = (self.scratch.keys().filter(|path| !asked.scratch.contains_key(*path)))
            .chain(pinned.filter(|path| !asked.copies.contains(*path)));
        (added.next().map(|path| format!("this mount at {path:?} (mounts)")))
            .or_else(|| dropped.next().map(|path| format!("leaving out the mount at {path:?} (mounts)")))
    }
}

fn parts(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|part| !matches!(*part, "" | "."))
}

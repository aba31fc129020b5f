//! From containerd's OCI spec to what the shim asks for. The guest never sees the spec.

mod annotations;
mod mounts;
mod oci;
mod unsupported;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tcx_policy::{ContainerRequest, Ulimit};

use self::mounts::Mounts;
pub use self::{annotations::Sizes, mounts::EtcFiles, oci::Hook};

#[derive(Debug)]
pub struct Plan {
    /// Absolute, or relative to the bundle.
    pub root: PathBuf,
    pub request: ContainerRequest,
    pub seccomp: Option<Value>,
    /// Rows and columns.
    pub console_size: Option<(u32, u32)>,
    pub hostname: String,
    pub etc: EtcFiles,
    /// `None` for a fresh one.
    pub network_namespace: Option<PathBuf>,
    pub hooks: Vec<Hook>,
    pub annotations: BTreeMap<String, String>,
    pub sizes: Sizes,
    pub grant: Option<String>,
}

impl Plan {
    /// Refuses a spec that asks for anything that the plan cannot hold.
    pub fn parse(config_json: &[u8]) -> Result<Self> {
        let spec: oci::Spec =
            serde_json::from_slice(config_json).context("cannot understand the container's OCI spec")?;
        let (sizes, grant) = annotations::read(&spec.annotations)?;
        unsupported::refuse(&spec)?;
        let Mounts { etc, volumes, tmpfs } = Mounts::sort(&spec.mounts)?;
        let ulimits = spec.ulimits();

        let oci::Spec { process, root, hostname, hooks, annotations, linux, .. } = spec;
        let console_size = process.console();
        let request =
            ContainerRequest { read_only: root.readonly, volumes, tmpfs, ulimits, ..process.into() };
        let network = linux
            .namespaces
            .into_iter()
            .find(|namespace| namespace.kind == "network" && !namespace.path.is_empty());
        Ok(Self {
            root: root.path,
            request,
            seccomp: linux.seccomp,
            console_size,
            hostname,
            etc,
            network_namespace: network.map(|namespace| namespace.path.into()),
            hooks: hooks.prestart.into_iter().chain(hooks.create_runtime).collect(),
            annotations,
            sizes,
            grant,
        })
    }
}

/// A further process in a container.
pub struct ExecPlan {
    pub request: ContainerRequest,
    pub console_size: Option<(u32, u32)>,
}

impl ExecPlan {
    pub fn parse(process_json: &[u8], container: &Plan, as_owner: bool) -> Result<Self> {
        let process: oci::Process =
            serde_json::from_slice(process_json).context("cannot understand the process's OCI spec")?;
        let console_size = process.console();
        let mut request = ContainerRequest::from(process);
        ensure!(
            request.capabilities == container.request.capabilities,
            "a process has its container's capabilities; leave out --privileged"
        );
        // To the agent, an owner's unset field means the container's own value.
        if as_owner {
            request.user.get_or_insert_with(|| "0:0".into());
            request.working_dir.get_or_insert_with(|| "/".into());
        }
        Ok(Self { request, console_size })
    }
}

impl oci::Spec {
    /// containerd's default is no one's request, and no grant need name it.
    fn ulimits(&self) -> BTreeMap<String, Ulimit> {
        let mut limits: BTreeMap<_, _> = self
            .process
            .rlimits
            .iter()
            .map(|oci::Rlimit { kind, soft, hard }| {
                (kind.trim_start_matches("RLIMIT_").to_lowercase(), Ulimit { soft: *soft, hard: *hard })
            })
            .collect();
        if self.mounts.iter().any(oci::Mount::is_containerds_run) {
            limits.retain(|name, limit| (name.as_str(), limit.soft, limit.hard) != ("nofile", 1024, 1024));
        }
        limits
    }
}

impl oci::Process {
    fn console(&self) -> Option<(u32, u32)> {
        self.console_size.as_ref().map(|size| (size.height, size.width)).filter(|&size| size != (0, 0))
    }
}

/// Stdin and the terminal come with containerd's request.
impl From<oci::Process> for ContainerRequest {
    fn from(process: oci::Process) -> Self {
        let oci::User { uid, gid, additional_gids, .. } = process.user;
        Self {
            args: process.args,
            env: process.env,
            user: ((uid, gid) != (0, 0)).then(|| format!("{uid}:{gid}")),
            groups: additional_gids.into_iter().filter(|&group| group != gid).collect(),
            working_dir: Some(process.cwd).filter(|cwd| !matches!(cwd.as_str(), "" | "/")),
            capabilities: process.capabilities.bounding.into_iter().collect(),
            no_new_privileges: process.no_new_privileges,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests;

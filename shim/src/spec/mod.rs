//! From containerd's OCI spec to what the shim asks for. The guest never sees the spec.

mod annotations;
mod mounts;
mod oci;
mod unsupported;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use tcx_policy::ContainerRequest;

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
        let Mounts { etc, volumes } = Mounts::sort(&spec.mounts)?;

        let oci::Spec { process, root, hostname, hooks, annotations, linux, .. } = spec;
        let oci::User { uid, gid, additional_gids, .. } = process.user;
        let request = ContainerRequest {
            args: process.args,
            env: process.env,
            user: ((uid, gid) != (0, 0)).then(|| format!("{uid}:{gid}")),
            groups: additional_gids.into_iter().filter(|&group| group != gid).collect(),
            working_dir: Some(process.cwd).filter(|cwd| !matches!(cwd.as_str(), "" | "/")),
            capabilities: process.capabilities.bounding.into_iter().collect(),
            read_only: root.readonly,
            no_new_privileges: process.no_new_privileges,
            volumes,
            // Stdin and the terminal come with containerd's request.
            ..ContainerRequest::default()
        };
        let network = linux
            .namespaces
            .into_iter()
            .find(|namespace| namespace.kind == "network" && !namespace.path.is_empty());
        Ok(Self {
            root: root.path,
            request,
            seccomp: linux.seccomp,
            console_size: process
                .console_size
                .map(|size| (size.height, size.width))
                .filter(|&size| size != (0, 0)),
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

#[cfg(test)]
mod tests;

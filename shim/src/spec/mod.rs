//! From containerd's OCI spec to what the shim asks for. The guest never sees the spec.

mod annotations;
mod limits;
mod mounts;
mod oci;
mod pod;
mod unsupported;

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tcx_policy::{ContainerRequest, INIT_PATH, Ulimit, network::Network};
use tcx_proto::agent::Limits;

use self::{annotations::Annotations, mounts::Mounts};
pub use self::{
    annotations::{DISPOSABLE, HOST_ADDRESS, Sizes},
    limits::{updated, updated_in_pod},
    mounts::{Bind, EtcFiles},
    oci::Hook,
    pod::{Kind, MemberPlan, PodPlan},
};

/// Docker sets these in every container, and so does the guest.
const DEFAULT_SYSCTLS: [(&str, &str); 2] =
    [("net.ipv4.ip_unprivileged_port_start", "0"), ("net.ipv4.ping_group_range", "0 2147483647")];

#[derive(Debug)]
pub struct Plan {
    pub kind: Kind,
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
    pub limits: Limits,
    pub grant: Option<String>,
    /// In place of the one in use.
    pub host: Option<tcx_pki::Name>,
    /// Which of the host's domains is to run it. Empty to let the host find out.
    pub domain: String,
    /// Whether it is to have one on a remote host's own network.
    pub has_host_address: bool,
    /// What its annotations say.
    pub network: Network,
    pub binds: BTreeMap<String, Bind>,
    pub dockers_directory: Option<PathBuf>,
    pub is_disposable: bool,
}

impl Plan {
    /// Refuses a spec that asks for anything that the plan cannot hold.
    pub fn parse(config_json: &[u8], id: &str) -> Result<Self> {
        let mut spec: oci::Spec =
            serde_json::from_slice(config_json).context("cannot understand the container's OCI spec")?;
        let Annotations { sizes, grant, host, domain, has_host_address, is_disposable, network, persistent } =
            annotations::read(&spec.annotations)?;
        let kind = Kind::take(&mut spec, id)?;
        ensure!(
            (host.is_none() && !has_host_address) || matches!(kind, Kind::Alone),
            "a pod runs on its own node; leave out io.tcx.host and {HOST_ADDRESS}"
        );
        ensure!(
            persistent.is_empty() || matches!(kind, Kind::Alone),
            "a pod's volumes are its claims, under `tcx grant -f`; leave out {}",
            annotations::VOLUME
        );
        let limits = match kind {
            Kind::Alone => {
                unsupported::refuse(&spec)?;
                limits::apply(Limits::default(), &spec.linux.resources)?
            }
            Kind::Pod(_) => {
                unsupported::refuse_in_sandbox(&spec)?;
                spec.mounts.clear();
                Limits::default()
            }
            Kind::Member(_) => {
                unsupported::refuse_in_pod(&mut spec)?;
                limits::apply_in_pod(Limits::default(), &mut spec.linux.resources)?
            }
        };
        let Mounts { etc, volumes, tmpfs, mut binds } = Mounts::sort(&spec.mounts)?;
        let dockers_directory = etc.dockers_directory(id).filter(|_| matches!(kind, Kind::Alone));
        dockers_directory.as_deref().map(unsupported::refuse_cgroup_parent).transpose()?;
        let ulimits = spec.ulimits();

        let oci::Spec { mut process, root, hostname, hooks, annotations, linux, .. } = spec;
        // The guest has an init of its own.
        let init =
            process.args.starts_with(&[INIT_PATH.into(), "--".into()]) && binds.remove(INIT_PATH).is_some();
        process.args.drain(..if init { 2 } else { 0 });
        let mut sysctls = linux.sysctl;
        sysctls.retain(|name, value| !DEFAULT_SYSCTLS.contains(&(name, value)));
        let shares = binds.iter().map(|(path, bind)| (path.clone(), bind.is_writable)).collect();
        let console_size = process.console();
        let request = ContainerRequest {
            read_only: root.readonly,
            volumes,
            tmpfs,
            ulimits,
            init,
            sysctls,
            shares,
            persistent,
            member: kind.member().map(|member| member.request.clone()),
            ..process.into()
        };
        let network_namespace = linux
            .namespaces
            .into_iter()
            .find(|namespace| namespace.kind == "network" && !namespace.path.is_empty());
        Ok(Self {
            kind,
            root: root.path,
            request,
            seccomp: linux.seccomp,
            console_size,
            hostname,
            etc,
            network_namespace: network_namespace.map(|namespace| namespace.path.into()),
            hooks: hooks.prestart.into_iter().chain(hooks.create_runtime).collect(),
            annotations,
            sizes: sizes.holding(&limits),
            limits,
            grant,
            host,
            domain,
            has_host_address,
            network,
            binds,
            dockers_directory,
            is_disposable,
        })
    }
}

/// The id of the pod's sandbox, if this is the spec of a pod's container.
pub fn sandbox_in(config_json: &[u8]) -> Option<String> {
    pod::sandbox_of(&serde_json::from_slice::<oci::Spec>(config_json).ok()?.annotations).cloned()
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

//! Creating a pod's sandbox, which is its VM, and then each of its containers.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use containerd_shim_protos::{
    api::{CreateTaskRequest, Empty},
    protobuf::{Message, UnknownValueRef},
};
use serde::Deserialize;
use tcx_client::{HostIdentity, Laps};
use tcx_proto::{
    agent::{Create, ProcessId, request::Call},
    common::{
        Selector,
        selector::{Choice, Stored},
    },
    host::Labels,
};

use super::{
    Shared,
    create::{self, Made, Workload},
    warn_if_failed,
};
use crate::{
    cgroup,
    config::Config,
    container::Container,
    copies::Copies,
    disk::Disk,
    holder::Holder,
    image::{self, Sealed},
    network::Network,
    process::Process,
    shares::Shares,
    spec::{MemberPlan, Plan, PodPlan},
    stdio,
    vm::{Placement, Vm},
};

/// The `options` of the runtime's handler in containerd's configuration.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Options {
    local: bool,
}

impl Options {
    /// They come as TOML, in the third field of containerd's `runtimeoptions.v1.Options`.
    fn of(task: &CreateTaskRequest) -> Result<Self> {
        let fields = Empty::parse_from_bytes(&task.options.value)?;
        let body = match fields.unknown_fields().get(3) {
            Some(UnknownValueRef::LengthDelimited(body))
                if task.options.type_url.contains("runtimeoptions") =>
            {
                body
            }
            _ => &[],
        };
        toml::from_slice(body)
            .context("cannot understand the runtime's options in containerd's configuration")
    }
}

/// After a failure, the caller releases the VM.
pub async fn sandbox(
    vm_id: &str,
    config: &Config,
    task: &CreateTaskRequest,
    plan: Arc<Plan>,
    pod: &PodPlan,
) -> Result<Made> {
    let (host, laps) = (config.host()?, Laps::default());
    let (owner, selector) = match (Options::of(task)?.local, &plan.grant) {
        (false, Some(grant)) => {
            let stored = Stored { grant: grant.clone(), ..Stored::default() };
            (None, Selector { choice: Some(Choice::Stored(stored)), kept_disk: None })
        }
        (false, None) => bail!(
            "the pod has no grant; apply the YAML that `tcx grant -f FILE` prints, or use runtimeClassName: tcx-local, which hides nothing from the node [no-grant]"
        ),
        (true, None) => {
            let owner = HostIdentity::load(&config.identity_dir())?.owner;
            let selector = owner.open_pod_with(&plan.network)?;
            (Some(owner), selector)
        }
        (true, Some(_)) => {
            bail!("the pod names a grant, and its class runs it in local mode; use runtimeClassName: tcx")
        }
    };
    let sizes = pod.sizes(plan.sizes, cgroup::parents_memory_limit(&pod.cgroup))?;
    let disk = Disk::prepare(&plan, &config.state_dir, None)?;
    let paths = create::paths(task);
    let (streams, holds) = stdio::open(&paths)?;
    let holder = Holder::spawn(plan.network_namespace.as_deref())?;
    let network = Network::open(&holder.namespace(), &plan)?;

    let grant = plan.grant.clone().map(|grant| Stored { grant, ..Stored::default() });
    let placement = Placement { cgroup: pod.cgroup.clone(), grant, domain: plan.domain.clone() };
    let vm = Arc::new(Vm::acquire(&host, vm_id, sizes, placement, owner.as_ref(), laps).await?);
    let lun = vm.attach_disks(Vec::new(), Some(&disk)).await?.writable_lun;
    vm.laps.note("attach");
    let persistent = create::bind(
        &vm,
        (selector, &plan),
        (&disk, lun),
        Labels { pod: pod.name.clone(), ..Labels::default() },
        None,
    )
    .await?;

    let container = Container::new(
        task.bundle.clone().into(),
        plan.clone(),
        holder.pid,
        Process::new(&task.id, "", paths, holds),
    );
    let shared = Arc::new(Shared { vm, holder, network, disk, persistent, owner });
    Ok(Made { container, shared, streams, shares: Default::default(), copies: Copies::default() })
}

/// After a failure, the caller unmounts the root.
pub async fn member(
    config: &Config,
    task: &CreateTaskRequest,
    plan: Arc<Plan>,
    member: &MemberPlan,
    shared: Arc<Shared>,
) -> Result<Made> {
    let (bundle, paths) = (Path::new(&task.bundle), create::paths(task));
    let (shares, (copies, fills)) = (Shares::open(&plan.binds)?, Copies::read(&task.id, &member.copies)?);
    let (streams, holds) = stdio::open(&paths)?;
    let root = image::mount(bundle, &plan.root, &task.rootfs).await?;
    let sealed = Sealed::open(&root)?;
    let (workload, terms) = match &shared.owner {
        None => {
            let sealed = sealed.as_ref().with_context(|| {
                format!(
                    "the pod's grant does not allow the image of container {} (image): it is not one that `tcx grant -f` printed; apply that YAML, or grant the pod again; in place of `kubectl debug`, use `tcx exec` [wrong-image]",
                    member.name
                )
            })?;
            (Workload::sealed(sealed, &plan), Vec::new())
        }
        Some(owner) => {
            ensure!(
                sealed.is_none(),
                "a sealed image needs a grant; apply the YAML that `tcx grant -f FILE` prints"
            );
            let (layers, disks) = create::convert(config, bundle, &root).await?;
            let terms = (member.name.clone(), member.own_terms());
            let brought = owner.bring_member(layers, plan.request.clone(), plan.seccomp.clone(), terms)?;
            let workload = Workload {
                manifest: brought.manifest,
                key: Some(brought.key),
                request: brought.request,
                disks,
            };
            (workload, serde_json::to_vec(&brought.terms)?)
        }
    };

    let vm = &shared.vm;
    let layer_luns = vm.attach_disks(workload.disks.clone(), None).await?.layer_luns;
    let shares = shares.serve(vm, member.name.as_str(), &task.id);
    let create = Create {
        container: task.id.clone(),
        granted_as: member.name.to_string(),
        layer_luns,
        terms,
        fills,
        ..Create::default()
    };
    if let Err(error) = workload.create(vm, create, &plan).await {
        let id = ProcessId { container: task.id.clone(), process: String::new() };
        warn_if_failed(vm.call(Call::Delete(id)).await.map(drop));
        return Err(error);
    }
    shared.network.add_files(&plan.etc);
    let container = Container::new(
        bundle.into(),
        plan.clone(),
        shared.holder.pid,
        Process::new(&task.id, "", paths, holds),
    );
    Ok(Made { container, shared, streams, shares, copies })
}

//! Creating a container that has a VM to itself: acquire, attach, bind.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use containerd_shim_protos::api::CreateTaskRequest;
use serde_json::json;
use tcx_client::{HostIdentity, Identity, Laps};
use tcx_pki::Envelope;
use tcx_policy::{ContainerRequest, Policy};
use tcx_proto::{
    agent::{AttachWritable, Create, Limits, request::Call, response::Answer},
    common::{
        SecretBytes, Selector,
        selector::{Choice, Stored},
    },
    host::{Labels, attach_disks_request::Layer},
};
use tokio::task::JoinSet;

use super::{Shared, warn_if_failed};
use crate::{
    config::Config,
    container::Container,
    copies::Copies,
    disk::Disk,
    holder::Holder,
    hooks,
    image::{self, Sealed},
    network::Network,
    persistent::Persistent,
    process::Process,
    remote::Remote,
    shares::Shares,
    spec::Plan,
    stdio::{self, Paths, Streams},
    vm::{Placement, Vm},
};

/// A new container, and what must be carried for it.
pub struct Made {
    pub container: Container,
    pub shared: Arc<Shared>,
    pub streams: Streams,
    pub shares: JoinSet<()>,
    pub copies: Copies,
}

/// What the agent is to run. The modes differ only in how they make this, and in the grant.
pub struct Workload {
    pub manifest: Vec<u8>,
    pub key: Option<SecretBytes>,
    pub request: ContainerRequest,
    pub disks: Vec<Layer>,
}

/// After a failure, the caller releases the VM and unmounts the root.
pub async fn alone(vm_id: &str, config: &Config, task: &CreateTaskRequest, plan: Arc<Plan>) -> Result<Made> {
    let (bundle, paths, laps) = (Path::new(&task.bundle), paths(task), Laps::default());
    let remote = Remote::choose(&plan, bundle)?;
    let host = remote.as_ref().map_or_else(|| config.host(), |remote| Ok(remote.host.clone()))?;
    let disk = Disk::prepare(&plan, &config.state_dir, remote.as_ref().map(|remote| &remote.name))?;
    if let Some(remote) = &remote {
        remote
            .sweep_disks(config, plan.dockers_directory.as_deref().map(|directory| (vm_id, directory)))
            .await?;
    }
    let shares = Shares::open(&plan.binds)?;
    let (streams, holds) = stdio::open(&paths)?;

    let root = image::mount(bundle, &plan.root, &task.rootfs).await?;
    let sealed = Sealed::open(&root)?;
    let owner = match (&sealed, &plan.grant) {
        _ if remote.is_some() => None,
        (Some(_), _) => None,
        (None, None) => Some(HostIdentity::load(&config.identity_dir())?.owner),
        (None, Some(_)) => bail!(
            "io.tcx.grant names a grant, and this image is not sealed; run the image that `tcx image seal` made"
        ),
    };
    let stored = sealed.as_ref().filter(|_| remote.is_none()).map(|sealed| stored(sealed, &plan));
    let sizes = super::size::of(config, &plan, &root, sealed.as_ref(), stored.clone()).await?;
    let placement = Placement { cgroup: String::new(), grant: stored, domain: plan.domain.clone() };
    let workload = async {
        match (&remote, &sealed, &owner) {
            (Some(remote), sealed, _) => {
                remote.workload(config, (bundle, &root), sealed.as_ref(), &plan).await
            }
            (None, Some(sealed), _) => Ok(granted(sealed, &plan)),
            (None, None, owner) => {
                local(owner.as_ref().context("this host has no owner")?, config, bundle, &root, &plan).await
            }
        }
    };

    let holder = Holder::spawn(plan.network_namespace.as_deref())?;
    let network = Network::open(&holder.namespace(), &plan)?;
    let state = json!({
        "ociVersion": "1.1.0", "id": task.id, "status": "creating", "pid": holder.pid, "bundle": bundle, "annotations": plan.annotations,
    });
    let caller = remote.as_ref().map(|remote| &remote.owner).or(owner.as_ref());
    // A hook that fails must not use up one of the grant's binds.
    let (vm, workload, ()) = tokio::try_join!(
        Vm::acquire(&host, vm_id, sizes, placement, caller, laps),
        workload,
        hooks::run(&plan.hooks, &state)
    )?;
    let vm = Arc::new(vm);
    vm.laps.note("image");
    let install = install(&vm, &task.id, workload, &plan, &disk, shares, remote.as_ref());
    let wire = async {
        // Another's namespace is left alone until there is a container to give it back.
        if plan.network_namespace.is_none() {
            network.wire_early(&vm).await;
        }
    };
    let (shares, persistent) = match tokio::join!(install, wire).0 {
        Ok(installed) => installed,
        Err(error) => {
            // The files of an earlier run are this VM's to hand on.
            warn_if_failed(disk.close(&vm).await);
            return Err(disk.explain(error));
        }
    };

    let owner = remote.map(|remote| remote.owner).or(owner);
    let container = Container::new(bundle.into(), plan, holder.pid, Process::new(&task.id, "", paths, holds));
    let shared = Arc::new(Shared { vm, holder, network, disk, persistent, owner });
    Ok(Made { container, shared, streams, shares, copies: Copies::default() })
}

pub fn paths(task: &CreateTaskRequest) -> Paths {
    Paths {
        stdin: task.stdin.clone(),
        stdout: task.stdout.clone(),
        stderr: task.stderr.clone(),
        terminal: task.terminal,
    }
}

/// An ordinary image's layers, and their disks.
pub async fn convert(
    config: &Config,
    bundle: &Path,
    root: &Path,
) -> Result<(Vec<tcx_layer::Layer>, Vec<Layer>)> {
    let converted = image::convert(config.layer_cache(), bundle.into(), root.into(), None).await?;
    Ok(converted.iter().map(|one| (one.layer.clone(), image::disk_of(one))).unzip())
}

/// Binds the VM, and opens the disk at `lun`. `labels` has what the bind does not tell.
pub async fn bind(
    vm: &Vm,
    (selector, plan): (Selector, &Plan),
    (disk, lun): (&Disk, u32),
    labels: Labels,
    remote: Option<&Remote>,
) -> Result<Persistent> {
    let Some(Answer::Bound(bound)) =
        vm.call(Call::Bind(Selector { kept_disk: disk.selector(), ..selector.clone() })).await?
    else {
        bail!("the VM's agent did not say what it was bound to");
    };
    vm.laps.note("bind");
    // First, as only this VM can now hand on the kept files. It is sent nothing secret.
    vm.call(Call::AttachWritable(AttachWritable { lun, size_mib: vm.sizes().disk_mib })).await?;
    disk.opened(bound.keeps_disk)?;
    vm.laps.note("writable");
    if let (Some(remote), Some(Choice::OneOff(grant))) = (remote, &selector.choice) {
        vm.confirm_bind(&remote.owner, Policy::open(&remote.owner.credential.domain, grant)?.id()).await?;
        ensure!(
            bound.can_tunnel,
            "the guest of host {} is too old to hide the container's network; its operator must upgrade tcx",
            remote.name
        );
    }
    // Whoever asks for a wrapped port must not get a plain one.
    ensure!(
        plan.network == Default::default() || bound.network == plan.network.id()?.0,
        "the annotations about names, channels, ports and keys differ from grant {:.12}, which decides; grant them, or leave them out [not-granted]",
        bound.grant
    );
    let persistent = Persistent::new(&bound, &labels.pod);
    vm.label(Labels { owner: bound.owner, grant: bound.grant, mode: bound.mode, ..labels })
        .await
        .map(|()| persistent)
}

impl Workload {
    pub fn sealed(sealed: &Sealed, plan: &Plan) -> Self {
        Self {
            manifest: sealed.manifest.clone(),
            key: None,
            request: plan.request.clone(),
            disks: sealed.disks(),
        }
    }

    /// `create` has the rest of the call.
    pub async fn create(self, vm: &Vm, create: Create, plan: &Plan) -> Result<()> {
        ensure!(vm.is_trusted(), "the shim has not verified the VM, and sends it no key");
        let (container, request) = (create.container.clone(), serde_json::to_vec(&self.request)?);
        vm.call(Call::Create(Create { manifest: self.manifest, key: self.key, request, ..create })).await?;
        if plan.limits != Limits::default() {
            vm.call(Call::Limit(Limits { container, ..plan.limits.clone() })).await?;
        }
        Ok(())
    }
}

fn stored(sealed: &Sealed, plan: &Plan) -> Stored {
    Stored {
        image: sealed.id.0.into(),
        domain: sealed.domain.0.into(),
        grant: plan.grant.clone().unwrap_or_default(),
    }
}

fn granted(sealed: &Sealed, plan: &Plan) -> (Selector, Workload) {
    (
        Selector { choice: Some(Choice::Stored(stored(sealed, plan))), kept_disk: None },
        Workload::sealed(sealed, plan),
    )
}

async fn local(
    owner: &Identity,
    config: &Config,
    bundle: &Path,
    root: &Path,
    plan: &Plan,
) -> Result<(Selector, Workload)> {
    let (layers, disks) = convert(config, bundle, root).await?;
    let image = layers.into_iter().map(|layer| (layer, None)).collect();
    let one_off = owner.one_off_on(None, &plan.network, image, plan.request.clone(), plan.seccomp.clone())?;
    let workload =
        Workload { manifest: one_off.manifest, key: Some(one_off.key), request: one_off.request, disks };
    Ok((one_off.selector, workload))
}

/// Gives the tasks that serve the shares, and the volumes.
async fn install(
    vm: &Arc<Vm>,
    container: &str,
    (selector, workload): (Selector, Workload),
    plan: &Plan,
    disk: &Disk,
    shares: Shares,
    remote: Option<&Remote>,
) -> Result<(JoinSet<()>, Persistent)> {
    // Disks first: a host that cannot attach them must not use up one of the grant's binds.
    let disks = vm.attach_disks(workload.disks.clone(), Some(disk)).await?;
    vm.laps.note("attach");
    let image = Envelope::parse(&workload.manifest)?.digest().to_string();
    let persistent =
        bind(vm, (selector, plan), (disk, disks.writable_lun), Labels { image, ..Labels::default() }, remote)
            .await?;
    let serving = shares.serve(vm, "", "");
    let create = Create { container: container.into(), layer_luns: disks.layer_luns, ..Create::default() };
    let created = async {
        persistent.open_all(vm).await?;
        workload.create(vm, create, plan).await
    };
    let created = created.await;
    vm.laps.note("create");
    if created.is_err() {
        warn_if_failed(persistent.close(vm).await);
    }
    created.map(|()| (serving, persistent))
}

//! Creating a sandbox's first container: acquire, attach, bind.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, bail};
use containerd_shim_protos::api::CreateTaskRequest;
use serde_json::json;
use tcx_client::{HostIdentity, Identity};
use tcx_pki::Envelope;
use tcx_policy::ContainerRequest;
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
    disk::Disk,
    error::unimplemented,
    holder::Holder,
    hooks,
    image::{self, Sealed},
    network::Network,
    process::Process,
    shares::Shares,
    spec::Plan,
    stdio::{self, Paths, Streams},
    vm::Vm,
};

/// What the agent is to run, and on whose word. The modes differ only in how they make this.
struct Workload {
    selector: Selector,
    manifest: Vec<u8>,
    key: Option<SecretBytes>,
    request: ContainerRequest,
    disks: Vec<Layer>,
}

/// After a failure, the caller releases the VM and unmounts the root.
pub async fn first_container(
    vm_id: &str,
    config: &Config,
    task: &CreateTaskRequest,
) -> Result<(Container, Shared, Streams)> {
    if !task.checkpoint.is_empty() {
        return Err(unimplemented("restoring a checkpoint"));
    }
    let bundle = Path::new(&task.bundle);
    let mut plan = Plan::parse(
        &fs::read(bundle.join("config.json")).context("cannot read the bundle's config.json")?,
        &task.id,
    )?;
    let paths = Paths {
        stdin: task.stdin.clone(),
        stdout: task.stdout.clone(),
        stderr: task.stderr.clone(),
        terminal: task.terminal,
    };
    plan.request.stdin = !paths.stdin.is_empty();
    plan.request.terminal = paths.terminal;
    let (shares, disk) = (Shares::open(&plan.binds)?, Disk::prepare(&plan, &config.state_dir)?);
    let (streams, holds) = stdio::open(&paths)?;

    let root = image::mount(bundle, &plan.root, &task.rootfs).await?;
    let sealed = Sealed::open(&root)?;
    let owner = match (&sealed, &plan.grant) {
        (Some(_), _) => None,
        (None, None) => Some(HostIdentity::load(&config.identity_dir())?.owner),
        (None, Some(_)) => bail!(
            "io.tcx.grant names a grant, and this image is not sealed; run the image that `tcx image seal` made"
        ),
    };
    let workload = async {
        match (&sealed, &owner) {
            (Some(sealed), _) => Ok(granted(sealed, &plan)),
            (None, owner) => {
                local(owner.as_ref().context("this host has no owner")?, config, bundle, &root, &plan).await
            }
        }
    };

    let holder = Holder::spawn(plan.network_namespace.as_deref())?;
    let network = Network::open(&holder.namespace(), &plan)?;
    let state = json!({
        "ociVersion": "1.1.0", "id": task.id, "status": "creating", "pid": holder.pid, "bundle": bundle, "annotations": plan.annotations,
    });
    let socket = config.socket();
    let (vm, workload, ()) = tokio::try_join!(
        Vm::acquire(&socket, vm_id, plan.sizes, owner.as_ref()),
        workload,
        hooks::run(&plan.hooks, &state)
    )?;
    let vm = Arc::new(vm);
    let _shares = match install(&vm, &task.id, workload, &plan, &disk, shares).await {
        Ok(serving) => serving,
        Err(error) => {
            // The files of an earlier run are this VM's to hand on.
            warn_if_failed(disk.close(&vm).await);
            return Err(disk.explain(error));
        }
    };

    let container = Container::new(bundle.into(), plan, holder.pid, Process::new(&task.id, "", paths, holds));
    Ok((container, Shared { vm, holder, network, disk, _shares }, streams))
}

fn granted(sealed: &Sealed, plan: &Plan) -> Workload {
    let stored = Stored {
        image: sealed.id.0.into(),
        domain: sealed.domain.0.into(),
        grant: plan.grant.clone().unwrap_or_default(),
    };
    Workload {
        selector: Selector { choice: Some(Choice::Stored(stored)), kept_disk: None },
        manifest: sealed.manifest.clone(),
        key: None,
        request: plan.request.clone(),
        disks: sealed.disks(),
    }
}

async fn local(
    owner: &Identity,
    config: &Config,
    bundle: &Path,
    root: &Path,
    plan: &Plan,
) -> Result<Workload> {
    let converted = image::convert(config.layer_cache(), bundle.into(), root.into()).await?;
    let disks = converted
        .iter()
        .map(|(layer, path)| Layer { digest: layer.digest.to_string(), path: path.display().to_string() })
        .collect();
    let one_off = owner.one_off(
        converted.into_iter().map(|(layer, _)| layer).collect(),
        plan.request.clone(),
        plan.seccomp.clone(),
    )?;
    Ok(Workload {
        selector: one_off.selector,
        manifest: one_off.manifest,
        key: Some(one_off.key),
        request: one_off.request,
        disks,
    })
}

/// Gives the tasks that serve the shares.
async fn install(
    vm: &Arc<Vm>,
    container: &str,
    workload: Workload,
    plan: &Plan,
    disk: &Disk,
    shares: Shares,
) -> Result<JoinSet<()>> {
    let Workload { selector, manifest, key, request, disks } = workload;
    // Disks first: a host that cannot attach them must not use up one of the grant's binds.
    let disks = vm.attach_disks(disks, disk.path()).await?;
    let Some(Answer::Bound(bound)) =
        vm.call(Call::Bind(Selector { kept_disk: disk.selector(), ..selector })).await?
    else {
        bail!("the VM's agent did not say what it was bound to");
    };
    let serving = shares.serve(vm);
    vm.call(Call::AttachWritable(AttachWritable { lun: disks.writable_lun, size_mib: plan.sizes.disk_mib }))
        .await?;
    disk.opened(bound.keeps_disk);
    let image = Envelope::parse(&manifest)?.digest().to_string();
    vm.label(Labels {
        owner: bound.owner,
        grant: bound.grant,
        mode: bound.mode,
        image,
        ..Default::default()
    })
    .await?;

    let request = serde_json::to_vec(&request)?;
    let create = Create {
        container: container.into(),
        granted_as: String::new(),
        manifest,
        layer_luns: disks.layer_luns,
        request,
        key,
    };
    vm.call(Call::Create(create)).await?;
    if plan.limits != Limits::default() {
        vm.call(Call::Limit(Limits { container: container.into(), ..plan.limits.clone() })).await?;
    }
    Ok(serving)
}

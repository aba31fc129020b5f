//! Starting a VM's processes.

use std::{
    fs::{self, File},
    os::fd::OwnedFd,
    path::Path,
    sync::Arc,
};

use tcx_pki::{Result, refusal};

use super::{
    Parts, Vm,
    console::Console,
    processes::{Part, Place},
};
use crate::{
    cgroup,
    error::During,
    guest_api,
    host::{Host, private_directory},
    platform::Processor,
    process::Launcher,
    qemu::{Plan, VsockDevice},
    socket, tap,
    vsock::{self, Vsock},
};

pub const QMP_SOCKET: &str = "qmp.sock";

/// A guest's files as they are at this launch.
struct Image {
    firmware: File,
    kernel: File,
    cmdline: String,
    root: File,
}

/// Everything that is started goes into `parts` at once, so this may be dropped at any point.
pub async fn start(host: &Arc<Host>, vm: &Arc<Vm>, parts: &mut Parts) -> Result<()> {
    let record = vm.record();
    let image = Image::open(&host.files_of(record.guest))?;
    let kernel_vsock = vsock::claim_cid()?;
    private_directory(&vm.dir)?;
    vm.update(|record| record.cid = kernel_vsock.as_ref().map(|(_, cid)| *cid))?;
    let cgroups = record.cgroup.as_deref().map(cgroup::create).transpose()?.unwrap_or_default();
    let place = Place { user: record.user, dir: &vm.dir, cgroups };

    let mut qemu = Launcher::new(&host.config.qemu);
    let vsock = start_vsock(host, vm, parts, &place, &mut qemu, kernel_vsock).await?;
    guest_api::serve(host, vm, &mut parts.services)?;

    let host_data = tcx_evidence::host_data(host.domains.of(&record)?.id(), record.pinned_grant);
    if let Processor::Simulated(simulator) = &host.processor {
        let processor = simulator.launcher(&vm.vsock(), &image.firmware, record.size.vcpus, host_data)?;
        parts.processes.start(Part::SecurityProcessor, processor, &place)?;
    }

    let mut console = None;
    if host.config.debug {
        console = Some(qemu.pass(Console::listen(&vm.dir)?));
        parts.console = Console::resume(&vm.dir).await;
    }
    let plan = Plan {
        name: format!("tcx-{}", record.id),
        machine: host.processor.machine(host_data, &mut qemu, &vm.dir, record.user)?,
        memory_mib: record.size.memory_mib,
        vcpus: record.size.vcpus,
        kvm: host.processor.kvm()?.map(|kvm| qemu.pass(kvm)),
        // A pod pays for it, out of its runtime class's overhead.
        code_cache_mib: if record.cgroup.is_some() { 64 } else { 128 },
        firmware: qemu.pass(image.firmware),
        kernel: qemu.pass(image.kernel),
        cmdline: image.cmdline,
        root: qemu.pass(image.root),
        vsock,
        tap: record.tap.as_deref().map(tap::create).transpose()?.map(|tap| qemu.pass(tap)),
        qmp: qemu.pass(socket::bind(&vm.dir.join(QMP_SOCKET)).during("make QEMU's monitor socket")?),
        console,
    };
    qemu.command.args(plan.arguments());
    parts.processes.start(Part::Qemu, qemu, &place)
}

async fn start_vsock(
    host: &Host,
    vm: &Vm,
    parts: &mut Parts,
    place: &Place<'_>,
    qemu: &mut Launcher,
    kernel: Option<(OwnedFd, u32)>,
) -> Result<VsockDevice> {
    match (kernel, vm.vsock()) {
        (Some((device, cid)), _) => Ok(VsockDevice::Kernel { device: qemu.pass(device), cid }),
        (None, Vsock::Backend { dir, user, .. }) => {
            parts.processes.start(
                Part::VsockBackend,
                vsock::backend(&host.config.vsock_backend, &dir, user)?,
                place,
            )?;
            tokio::select! {
                socket = vsock::connect_for_qemu(&dir) => Ok(VsockDevice::Backend { socket: qemu.pass(socket?) }),
                reason = parts.processes.first_ending() => Err(reason),
            }
        }
        (None, Vsock::Kernel { cid }) => {
            Err(refusal!(Internal, "vsock address {cid} was recorded and never claimed"))
        }
    }
}

impl Image {
    fn open(dir: &Path) -> Result<Self> {
        let unreadable = |name: &str, e| {
            refusal!(
                Internal,
                "the Host Service cannot read {}: {e}; install the tcx guest images, or correct `guests`",
                dir.join(name).display()
            )
        };
        let open = |name| File::open(dir.join(name)).map_err(|e| unreadable(name, e));
        let cmdline = fs::read_to_string(dir.join("cmdline")).map_err(|e| unreadable("cmdline", e))?;
        Ok(Self { firmware: open("firmware.fd")?, kernel: open("kernel")?, cmdline, root: open("root.img")? })
    }
}

//! The life of a guest's first process.

use std::{ffi::CString, io, sync::Arc};

use rustix::{
    mount::{MountFlags, mount},
    process::{Resource, Rlimit, setrlimit},
};
use tcx_pki::Result;
use tcx_proto::exit::Stop;

use crate::{Guest, Host, Processor, vsock::Vsock};

const OPEN_FILES: u64 = 1 << 20;

/// Sets the machine up and runs `main`, which returns only to stop the VM.
pub fn run<F: Future<Output = Stop>>(
    processor: impl FnOnce(Arc<dyn Host>) -> Result<Box<dyn Processor>>,
    main: impl FnOnce(Guest) -> F,
) -> ! {
    if std::process::id() != 1 {
        eprintln!("this program is the first process of a tcx guest, and runs nowhere else");
        std::process::exit(2);
    }
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        stop(Stop::Panic)
    }));
    let runtime = prepare().and_then(|()| tokio::runtime::Builder::new_current_thread().enable_all().build());
    let runtime = or_stop(runtime, Stop::Setup);
    stop(runtime.block_on(async {
        let started: Result<Guest> = async {
            let host: Arc<dyn Host> = Arc::new(Vsock::open()?);
            Guest::start(host.clone(), or_stop(processor(host), Stop::NoProcessor)).await
        }
        .await;
        main(or_stop(started, Stop::NoHost)).await
    }))
}

/// The value, or the end of the VM. Only a debug guest has a console for the reason.
pub fn or_stop<T>(result: Result<T, impl std::fmt::Display>, code: Stop) -> T {
    result.unwrap_or_else(|error| {
        eprintln!("tcx: {error}");
        stop(code)
    })
}

fn prepare() -> io::Result<()> {
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("proc", "/proc", "proc", inert, None)?;
    mount("sysfs", "/sys", "sysfs", inert, None)?;
    mount("tmpfs", "/run", "tmpfs", MountFlags::NOSUID | MountFlags::NODEV, c"mode=0755")?;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: Some(OPEN_FILES), maximum: Some(OPEN_FILES) })?)
}

/// The guest kernel turns this restart command into QEMU's exit status.
fn stop(code: Stop) -> ! {
    let command = CString::new(format!("tcx:{:02x}", code as u8)).unwrap_or_default();
    // SAFETY: reboot(2) only reads the string, which ends with a NUL and outlives the call.
    unsafe {
        libc::syscall(
            libc::SYS_reboot,
            libc::LINUX_REBOOT_MAGIC1,
            libc::LINUX_REBOOT_MAGIC2,
            libc::LINUX_REBOOT_CMD_RESTART2,
            command.as_ptr(),
        );
    }
    // The kernel panics when PID 1 ends, which stops the VM too.
    std::process::exit(1)
}

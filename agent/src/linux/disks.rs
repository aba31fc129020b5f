//! Finding a hot-plugged disk. Where it is proves nothing: its contents must.

use std::{fs, os::fd::OwnedFd, time::Duration};

use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType, bind, netlink, recv, socket_with};
use tcx_pki::Result;
use tcx_transport::deadline;
use tokio::io::{Interest, unix::AsyncFd};

use super::Doing;

const TIMEOUT: Duration = Duration::from_secs(60);
const KERNEL_EVENTS: u32 = 1;

/// The device node of a LUN on target 0, once the kernel has made it.
pub async fn find(lun: u32) -> Result<String> {
    if let Some(node) = node(lun) {
        return Ok(node);
    }
    let events = device_events().doing("listen for devices")?;
    // The controller announces no disk.
    super::blocking(move || {
        fs::write("/sys/class/scsi_host/host0/scan", format!("0 0 {}", flat(lun))).doing("scan for a disk")
    })
    .await?;
    let appears = async {
        loop {
            if let Some(node) = node(lun) {
                return Ok(node);
            }
            // An error here is a full queue, which is as good a reason to look again.
            let _ = events
                .async_io(Interest::READABLE, |socket| Ok(recv(socket, &mut [0; 16], RecvFlags::empty())?))
                .await;
        }
    };
    deadline(TIMEOUT, &format!("the host to attach a disk at LUN {lun}"), appears).await
}

/// Linux's number for a LUN: above 255, QEMU uses flat addressing.
fn flat(lun: u32) -> u32 {
    if lun < 256 { lun } else { lun | 0x4000 }
}

fn node(lun: u32) -> Option<String> {
    let entry =
        fs::read_dir(format!("/sys/bus/scsi/devices/0:0:0:{}/block", flat(lun))).ok()?.next()?.ok()?;
    let node = format!("/dev/{}", entry.file_name().to_str()?);
    // The node comes a moment before the disk can be opened.
    fs::File::open(&node).is_ok().then_some(node)
}

fn device_events() -> std::io::Result<AsyncFd<OwnedFd>> {
    let socket = socket_with(
        AddressFamily::NETLINK,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        Some(netlink::KOBJECT_UEVENT),
    )?;
    bind(&socket, &netlink::SocketAddrNetlink::new(0, KERNEL_EVENTS))?;
    // SAFETY: the `AsyncFd` owns the descriptor, and nothing here replaces or closes it.
    Ok(unsafe { AsyncFd::register(socket) }?)
}

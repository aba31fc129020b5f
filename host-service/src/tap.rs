//! A VM's tap. It lasts as long as QEMU holds it, so there is never one to clean up.

use std::{
    fs::File,
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use rtnetlink::LinkUnspec;
use tcx_pki::{Result, random};

use crate::error::During;

pub fn fresh_name() -> String {
    format!("tcx{}", hex::encode(random::<6>()))
}

/// The tap stays down, and so carries nothing, until the shim joins it to a container's network.
pub fn create(name: &str) -> Result<OwnedFd> {
    let tun = File::options().read(true).write(true).open("/dev/net/tun").during("open /dev/net/tun")?;
    // The virtio header carries checksum and segmentation offloads between the veth and the guest.
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_TUN_EXCL;
    // SAFETY: `ifreq` is plain data, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    if unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error()).during("create a tap");
    }
    Ok(tun.into())
}

pub async fn move_to(name: &str, namespace: &File) -> Result<()> {
    let (connection, netlink, _) = rtnetlink::new_connection().during("open a netlink socket")?;
    let connection = tokio::spawn(connection);
    let moved = netlink
        .link()
        .set(LinkUnspec::new_with_name(name).setns_by_fd(namespace.as_raw_fd()).build())
        .execute()
        .await;
    connection.abort();
    moved.during("move the VM's tap into the container's network namespace")
}

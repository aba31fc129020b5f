//! A VM's tap. It lasts as long as QEMU holds it, so there is never one to clean up.

use std::{
    fs::File,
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
    // The virtio header carries checksum and segmentation offloads between the veth and the guest.
    tcx_tap::create(name, true).during("create a tap with /dev/net/tun")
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

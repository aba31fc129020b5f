//! A VM's tap. It lasts as long as QEMU holds it, so there is never one to clean up.

use std::{
    fs::{self, File},
    net::Ipv4Addr,
    os::fd::{AsRawFd, OwnedFd},
};

use futures_util::TryStreamExt;
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder, packet_route::route::RouteScope};
use tcx_pki::{Result, random, require};
use tcx_proto::{ports::HOST_GATEWAY, required};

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
    let link = LinkUnspec::new_with_name(name).setns_by_fd(namespace.as_raw_fd()).build();
    netlink()?
        .link()
        .set(link)
        .execute()
        .await
        .during("move the VM's tap into the container's network namespace")
}

/// Makes the tap the way to `address`, and takes no packet from it with another source. All this goes with it.
pub async fn route(name: &str, address: Ipv4Addr) -> Result<()> {
    let setting = |path: &str| format!("/proc/sys/net/{path}");
    // The kernel takes the greater of the two.
    require!(
        fs::read_to_string(setting("ipv4/conf/all/rp_filter")).during("read rp_filter")?.trim() != "2",
        Unsupported,
        "with net.ipv4.conf.all.rp_filter at 2, this host could not keep a VM to its own address; its operator must set 0 or 1"
    );
    for path in [
        format!("ipv4/conf/{name}/rp_filter"),
        format!("ipv4/conf/{name}/forwarding"),
        format!("ipv6/conf/{name}/disable_ipv6"),
    ] {
        match fs::write(setting(&path), "1") {
            Err(e) if e.kind() == std::io::ErrorKind::NotFound && path.starts_with("ipv6") => {}
            written => written.during(format_args!("set {path}"))?,
        }
    }
    let netlink = netlink()?;
    let link =
        netlink.link().get().match_name(name).execute().try_next().await.during("find the VM's tap")?;
    let index = required(link, "tap")?.header.index;
    let route =
        RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(address, 32).output_interface(index);
    let join = async {
        netlink.address().add(index, HOST_GATEWAY.into(), 32).replace().execute().await?;
        netlink.link().set(LinkUnspec::new_with_index(index).up().build()).execute().await?;
        netlink.route().add(route.scope(RouteScope::Link).build()).replace().execute().await
    };
    join.await.during("route an address to the VM")
}

/// Its connection ends with it.
fn netlink() -> Result<Handle> {
    let (connection, netlink, _) = rtnetlink::new_connection().during("open a netlink socket")?;
    tokio::spawn(connection);
    Ok(netlink)
}

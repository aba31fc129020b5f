//! The sandbox's network, which is the guest's own: the agent uses only vsock.

use std::net::IpAddr;

use futures_util::TryStreamExt;
use rtnetlink::{Handle, LinkUnspec, RouteMessageBuilder, packet_route::route::RouteScope};
use tcx_pki::{Result, refusal, require};
use tcx_proto::{
    agent::{Interface, Prefix},
    required,
};

use super::Doing;

const MAX_ENTRIES: usize = 256;

pub async fn configure(interface: Option<&Interface>) -> Result<()> {
    let (connection, netlink, _) = rtnetlink::new_connection().doing("open netlink")?;
    let apply = async {
        let loopback = LinkUnspec::new_with_index(index(&netlink, "lo").await?).up().build();
        netlink.link().set(loopback).execute().await.doing("raise its loopback")?;
        match interface {
            Some(interface) => raise(&netlink, interface).await,
            None => Ok(()),
        }
    };
    tokio::select! { result = apply => result, () = connection => Err(refusal!(GuestFailed, "the guest's netlink socket closed")) }
}

async fn raise(netlink: &Handle, interface: &Interface) -> Result<()> {
    require!(
        interface.addresses.len() + interface.routes.len() <= MAX_ENTRIES,
        Malformed,
        "the interface has too many addresses and routes"
    );
    let index = index(netlink, "eth0").await?;
    // The host's side has checked the addresses already, and a container should not wait for it.
    std::fs::write("/proc/sys/net/ipv6/conf/eth0/accept_dad", "0")
        .doing("turn off duplicate address detection")?;
    let link =
        LinkUnspec::new_with_index(index).address(interface.mac.clone()).mtu(interface.mtu).up().build();
    netlink.link().set(link).execute().await.doing("raise eth0")?;
    for address in &interface.addresses {
        let (address, length) = prefix(address)?;
        netlink.address().add(index, address, length).replace().execute().await.doing("add an address")?;
    }

    // A gateway must be reachable before a route can use it.
    let mut routes: Vec<_> = interface.routes.iter().collect();
    routes.sort_by_key(|route| !route.gateway.is_empty());
    for route in routes {
        let (destination, length) = prefix(required(route.destination.as_ref(), "destination")?)?;
        let message = RouteMessageBuilder::<IpAddr>::new()
            .destination_prefix(destination, length)
            .doing("read a route")?
            .output_interface(index);
        let message = if route.gateway.is_empty() {
            message.scope(RouteScope::Link)
        } else {
            message.gateway(address(&route.gateway)?).doing("read a route")?
        };
        netlink.route().add(message.build()).replace().execute().await.doing("add a route")?;
    }
    Ok(())
}

async fn index(netlink: &Handle, name: &str) -> Result<u32> {
    let link = netlink
        .link()
        .get()
        .match_name(name.to_owned())
        .execute()
        .try_next()
        .await
        .doing(&format!("find {name}"))?;
    Ok(link.ok_or_else(|| refusal!(GuestFailed, "the guest has no {name}"))?.header.index)
}

fn prefix(prefix: &Prefix) -> Result<(IpAddr, u8)> {
    let address = address(&prefix.address)?;
    require!(
        prefix.length as usize <= 8 * prefix.address.len(),
        Malformed,
        "a prefix is longer than its address"
    );
    Ok((address, prefix.length as u8))
}

fn address(bytes: &[u8]) -> Result<IpAddr> {
    let (v4, v6) =
        (<[u8; 4]>::try_from(bytes).map(IpAddr::from), <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    v4.or(v6).map_err(|_| refusal!(Malformed, "an address has 4 or 16 bytes"))
}

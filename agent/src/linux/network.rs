//! The sandbox's network, which is the guest's own: the agent uses only vsock.
//!
//! The VM's one card is kept in a namespace apart. Each of the sandbox's interfaces is a macvlan on
//! it, so they come and go with no hot-plug, and the host tells them apart by their MAC addresses.
//! In a tunnelled sandbox they are on a tap beside the card, which stays down unless the sandbox is to
//! have an address on the host's own network.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::{AsRawFd, OwnedFd},
};

use futures_util::TryStreamExt;
use rtnetlink::{
    AddressMessageBuilder, Handle, LinkMacVlan, LinkUnspec, RouteMessageBuilder,
    packet_route::{
        link::MacVlanMode,
        route::{RouteMessage, RouteScope},
    },
};
use rustix::thread::{UnshareFlags, unshare_unsafe};
use tcx_pki::{Result, refusal, require};
use tcx_proto::{
    agent::{Interface, Prefix, Route},
    required,
};

use super::{Doing, routing::Routing};

const CARD: &str = "eth0";
const TAP: &str = "tap0";
/// On the host's own network.
const EXPOSED: &str = "host0";

pub struct Network {
    sandbox: Handle,
    /// In the card's namespace, which this keeps in being.
    hidden: Handle,
    card: u32,
    card_mtu: u32,
    routing: Routing,
    is_diverting: bool,
    /// The index of [`EXPOSED`].
    exposed: Option<u32>,
    /// Until somebody carries its frames.
    pub tap: Option<OwnedFd>,
    /// By name, with their indices, as far as they have been applied.
    present: BTreeMap<String, (u32, Interface)>,
}

impl Network {
    /// With loopback alone.
    pub async fn new(is_tunnelled: bool) -> Result<Self> {
        Self::on(if is_tunnelled { &[CARD, TAP] } else { &[CARD] }).await
    }

    /// One that leads nowhere, and leaves the card alone.
    pub async fn unconnected() -> Result<Self> {
        Self::on(&[TAP]).await
    }

    /// Hides `links`. The interfaces will be on the tap, if that is among them.
    async fn on(links: &[&str]) -> Result<Self> {
        let is_tunnelled = links.contains(&TAP);
        let sandbox = netlink().doing("open netlink")?;
        let loopback = LinkUnspec::new_with_index(index(&sandbox, "lo").await?).up().build();
        sandbox.link().set(loopback).execute().await.doing("raise its loopback")?;
        // Every interface hears the broadcasts of all, and must answer only for its own addresses.
        set("ipv4/conf/default/arp_ignore", true)?;
        // The host's side has checked the addresses already, and a container should not wait for it.
        set("ipv6/conf/default/accept_dad", false)?;

        let (hidden, namespace) = super::blocking(hidden_namespace).await?;
        let tap = is_tunnelled.then(|| tcx_tap::create(TAP, false)).transpose().doing("make a tap")?;
        for name in links {
            let moved = LinkUnspec::new_with_name(name).setns_by_fd(namespace.as_raw_fd()).build();
            sandbox.link().set(moved).execute().await.doing("hide its network card")?;
        }
        let card = index(&hidden, if is_tunnelled { TAP } else { CARD }).await?;
        Ok(Self {
            routing: Routing::new(sandbox.clone()),
            is_diverting: false,
            exposed: None,
            card,
            card_mtu: 0,
            tap,
            sandbox,
            hidden,
            present: BTreeMap::new(),
        })
    }

    /// Brings the containers' connections to these ports back in at the loopback.
    pub async fn divert(&mut self, ports: impl ExactSizeIterator<Item = u16>) -> Result<()> {
        self.routing.confine().await.doing("route its wrapped ports")?;
        if ports.len() == 0 {
            return Ok(());
        }
        // The kernel checks a packet's source by routing an answer to it, which these rules would make local.
        set("ipv4/conf/all/accept_local", true)?;
        self.routing.divert(ports).await.doing("route its wrapped ports")?;
        self.is_diverting = true;
        for index in self.present.values().map(|(index, _)| *index).chain(self.exposed).collect::<Vec<_>>() {
            self.hold_back(index).await?;
        }
        Ok(())
    }

    /// Puts the card to use, for this address alone.
    pub async fn expose(&mut self, address: Ipv4Addr) -> Result<()> {
        if self.exposed.is_some() {
            return Ok(());
        }
        let card = index(&self.hidden, CARD).await?;
        let raised = LinkUnspec::new_with_index(card).up().build();
        self.hidden.link().set(raised).execute().await.doing("raise its network card")?;
        let mac = [&[0x02, 0x74][..], &address.octets()].concat();
        let link = LinkMacVlan::new(EXPOSED, card, MacVlanMode::Private).address(mac).setns_by_pid(1);
        self.hidden.link().add(link.build()).execute().await.doing(&format!("add {EXPOSED}"))?;
        let addresses = vec![Prefix { address: address.octets().into(), length: 32 }];
        let interface =
            Interface { name: EXPOSED.into(), addresses, without_ipv6: true, ..Interface::default() };
        let index = index(&self.sandbox, EXPOSED).await?;
        self.fill(index, &interface).await?;
        self.routing.expose((EXPOSED, index), address).await.doing("route its host's network")?;
        self.exposed = Some(index);
        Ok(())
    }

    async fn hold_back(&self, index: u32) -> Result<()> {
        if self.is_diverting {
            self.routing.hold_back(index).await.doing("route its wrapped ports")?;
        }
        Ok(())
    }

    /// Changes only what differs, so connections and the container's own changes are left alone.
    pub async fn apply(&mut self, wanted: &[Interface]) -> Result<()> {
        for (name, (index, present)) in self.present.clone() {
            // One that lost its last address would be up, and no longer held back.
            let is_whole = |new: &Interface| {
                let mut addresses = present.addresses.iter().filter(|old| old.address.len() == 4);
                !self.is_diverting || addresses.all(|old| new.addresses.contains(old))
            };
            let is_same = |new: &&Interface| {
                (&new.name, &new.mac, new.mtu) == (&name, &present.mac, present.mtu) && is_whole(new)
            };
            // The container may have removed any of these itself.
            match wanted.iter().find(is_same) {
                Some(new) => self.remove_surplus(index, &present, new).await?,
                None => {
                    let _ = self.sandbox.link().del(index).execute().await;
                    self.present.remove(&name);
                }
            }
        }
        for interface in wanted {
            let index = match self.present.get(&interface.name) {
                Some((_, present)) if present == interface => continue,
                Some((index, _)) => *index,
                None => self.add(interface).await?,
            };
            self.fill(index, interface).await?;
            self.present.insert(interface.name.clone(), (index, interface.clone()));
        }
        Ok(())
    }

    async fn add(&mut self, Interface { name, mac, mtu, .. }: &Interface) -> Result<u32> {
        if *mtu > self.card_mtu {
            let card = LinkUnspec::new_with_index(self.card).mtu(*mtu).up().build();
            self.hidden.link().set(card).execute().await.doing("raise its network card")?;
            self.card_mtu = *mtu;
        }
        let link = LinkMacVlan::new(name, self.card, MacVlanMode::Private)
            .address(mac.clone())
            .mtu(*mtu)
            .setns_by_pid(1);
        self.hidden.link().add(link.build()).execute().await.doing(&format!("add {name}"))?;
        let index = index(&self.sandbox, name).await?;
        let bare = Interface { name: name.clone(), mac: mac.clone(), mtu: *mtu, ..Interface::default() };
        self.present.insert(name.clone(), (index, bare));
        Ok(index)
    }

    async fn fill(&self, index: u32, interface: &Interface) -> Result<()> {
        let Interface { name, addresses, routes, without_ipv6, .. } = interface;
        // Below IPv6's least MTU there is no such setting.
        let ipv6 = set(&format!("ipv6/conf/{name}/disable_ipv6"), *without_ipv6);
        ipv6.or_else(|failure| if *without_ipv6 { Ok(()) } else { Err(failure) })?;
        self.hold_back(index).await?;
        let netlink = &self.sandbox;
        netlink
            .link()
            .set(LinkUnspec::new_with_index(index).up().build())
            .execute()
            .await
            .doing("raise an interface")?;
        for address in addresses {
            let (address, length) = prefix(address)?;
            netlink
                .address()
                .add(index, address, length)
                .replace()
                .execute()
                .await
                .doing("add an address")?;
        }
        // A gateway must be reachable before a route can use it.
        let mut routes: Vec<_> = routes.iter().collect();
        routes.sort_by_key(|route| !route.gateway.is_empty());
        for wanted in routes {
            netlink.route().add(route(index, wanted)?).replace().execute().await.doing("add a route")?;
        }
        Ok(())
    }

    async fn remove_surplus(&self, index: u32, old: &Interface, new: &Interface) -> Result<()> {
        for surplus in old.routes.iter().filter(|route| !new.routes.contains(route)) {
            let _ = self.sandbox.route().del(route(index, surplus)?).execute().await;
        }
        for surplus in old.addresses.iter().filter(|address| !new.addresses.contains(address)) {
            let message = match prefix(surplus)? {
                (IpAddr::V4(address), length) => {
                    AddressMessageBuilder::<Ipv4Addr>::new().index(index).address(address, length).build()
                }
                (IpAddr::V6(address), length) => {
                    AddressMessageBuilder::<Ipv6Addr>::new().index(index).address(address, length).build()
                }
            };
            let _ = self.sandbox.address().del(message).execute().await;
        }
        Ok(())
    }
}

/// A new namespace without IPv6, which would have the card itself speak, and a socket in it.
fn hidden_namespace() -> Result<(Handle, File)> {
    let runtime = tokio::runtime::Handle::current();
    let make = move || {
        let _runtime = runtime.enter();
        // SAFETY: only unsharing the descriptor table is unsafe, and this does not.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.doing("make a network namespace")?;
        set("ipv6/conf/default/disable_ipv6", true)?;
        Ok((
            netlink().doing("open netlink")?,
            File::open("/proc/thread-self/ns/net").doing("open a namespace")?,
        ))
    };
    // On a thread that ends, and not one of the pool's.
    std::thread::spawn(make).join().map_err(|_| refusal!(Internal, "a thread panicked"))?
}

fn netlink() -> std::io::Result<Handle> {
    let (connection, handle, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    Ok(handle)
}

fn set(setting: &str, value: bool) -> Result<()> {
    fs::write(format!("/proc/sys/net/{setting}"), u8::from(value).to_string())
        .doing(&format!("set {setting}"))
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

fn route(index: u32, route: &Route) -> Result<RouteMessage> {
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
    Ok(message.build())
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
    crate::configure::ip(bytes).ok_or_else(|| refusal!(Malformed, "an address has 4 or 16 bytes"))
}

//! Reading another network namespace.

use std::{fs::File, io, net::IpAddr, os::fd::AsFd, path::Path};

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, TryStreamExt, stream::BoxStream};
use rtnetlink::{
    Handle, MulticastGroup,
    packet_route::{
        AddressFamily,
        address::{AddressAttribute, AddressMessage, AddressScope},
        link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage},
        route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType},
    },
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tcx_proto::agent::{Interface, Prefix, Route};
use tokio::task::JoinSet;

pub struct Namespace {
    file: File,
    pub netlink: Handle,
    _connection: JoinSet<()>,
}

pub struct Changes {
    messages: BoxStream<'static, ()>,
    _connection: JoinSet<()>,
}

/// An Ethernet interface that is up, and is no tap.
#[derive(Default, PartialEq, Eq)]
pub struct Card {
    pub index: u32,
    name: String,
    pub mac: [u8; 6],
    pub mtu: u32,
}

impl Namespace {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).context("cannot open the container's network namespace")?;
        // A socket stays in the namespace in which it was made.
        let (connection, netlink, _) = inside(&file, rtnetlink::new_connection)?;
        let mut task = JoinSet::new();
        task.spawn(connection);
        Ok(Self { file, netlink, _connection: task })
    }

    pub async fn cards(&self) -> Result<Vec<Card>> {
        let links: Vec<_> = self
            .netlink
            .link()
            .get()
            .execute()
            .try_collect()
            .await
            .context("cannot list the container's interfaces")?;
        Ok(links.iter().filter_map(Card::of).collect())
    }

    pub async fn describe(&self, card: &Card) -> Result<Interface> {
        let addresses: Vec<_> =
            self.netlink.address().get().set_link_index_filter(card.index).execute().try_collect().await?;
        let all_routes: Vec<_> =
            self.netlink.route().get(RouteMessage::default()).execute().try_collect().await?;
        let mut routes: Vec<_> = all_routes.iter().filter_map(|message| route(message, card.index)).collect();
        // A gateway must be reachable before a route can use it.
        routes.sort_by_key(|route| !route.gateway.is_empty());
        Ok(Interface {
            name: card.name.clone(),
            without_ipv6: addresses.iter().all(|address| address.header.family != AddressFamily::Inet6),
            mac: card.mac.into(),
            mtu: card.mtu,
            addresses: addresses.iter().filter_map(address).collect(),
            routes,
        })
    }

    /// Of its links, addresses and routes, from now on.
    pub fn changes(&self) -> Result<Changes> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
        let groups = [Link, Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route];
        let (connection, _, messages) = self.inside(|| rtnetlink::new_multicast_connection(&groups))?;
        let mut task = JoinSet::new();
        task.spawn(connection);
        Ok(Changes { messages: messages.map(drop).ready_chunks(1024).map(drop).boxed(), _connection: task })
    }

    pub fn inside<T: Send>(&self, work: impl FnOnce() -> io::Result<T> + Send) -> Result<T> {
        inside(&self.file, work)
    }
}

impl Changes {
    pub async fn next(&mut self) -> Result<()> {
        self.messages.next().await.context("the netlink socket closed")
    }
}

impl Card {
    fn of(link: &LinkMessage) -> Option<Self> {
        if link.header.link_layer_type != LinkLayerType::Ether || !link.header.flags.contains(LinkFlags::Up) {
            return None;
        }
        let mut card = Self { index: link.header.index, ..Self::default() };
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::LinkInfo(info) if info.contains(&LinkInfo::Kind(InfoKind::Tun)) => {
                    return None;
                }
                LinkAttribute::IfName(name) => card.name.clone_from(name),
                LinkAttribute::Address(mac) => card.mac = mac[..].try_into().ok()?,
                LinkAttribute::Mtu(mtu) => card.mtu = *mtu,
                _ => {}
            }
        }
        Some(card)
    }
}

/// Runs `work` on a thread of its own, so that no other ever changes its namespace.
fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> io::Result<T> + Send) -> Result<T> {
    let runtime = tokio::runtime::Handle::current();
    let entered = || {
        let _runtime = runtime.enter();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        work()
    };
    let outcome =
        std::thread::scope(|scope| scope.spawn(entered).join()).map_err(|_| anyhow!("a thread panicked"))?;
    outcome.context("cannot work in the container's network namespace")
}

/// The guest makes its own link-local IPv6 address, from the same MAC address.
fn address(message: &AddressMessage) -> Option<Prefix> {
    let find = |local| {
        message.attributes.iter().find_map(|attribute| match attribute {
            AddressAttribute::Local(address) if local => Some(*address),
            AddressAttribute::Address(address) if !local => Some(*address),
            _ => None,
        })
    };
    let address = match find(true).or_else(|| find(false))? {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(_) if message.header.scope == AddressScope::Link => return None,
        IpAddr::V6(address) => address.octets().into(),
    };
    Some(Prefix { address, length: message.header.prefix_len.into() })
}

/// The guest's kernel makes the routes that follow from its addresses.
fn route(message: &RouteMessage, card: u32) -> Option<Route> {
    let header = &message.header;
    let is_wanted = header.table == RouteHeader::RT_TABLE_MAIN
        && header.kind == RouteType::Unicast
        && header.protocol != RouteProtocol::Kernel;
    if !is_wanted || !message.attributes.contains(&RouteAttribute::Oif(card)) {
        return None;
    }
    let octets = |address: &RouteAddress| match address {
        RouteAddress::Inet(address) => Some(address.octets().to_vec()),
        RouteAddress::Inet6(address) => Some(address.octets().to_vec()),
        _ => None,
    };
    let mut address = match header.address_family {
        AddressFamily::Inet => vec![0; 4],
        AddressFamily::Inet6 => vec![0; 16],
        _ => return None,
    };
    let mut gateway = Vec::new();
    for attribute in &message.attributes {
        match attribute {
            RouteAttribute::Destination(found) => address = octets(found)?,
            RouteAttribute::Gateway(found) => gateway = octets(found)?,
            _ => {}
        }
    }
    Some(Route {
        destination: Some(Prefix { address, length: header.destination_prefix_length.into() }),
        gateway,
    })
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use rtnetlink::RouteMessageBuilder;

    use super::*;

    #[test]
    fn only_the_cards_own_added_routes_are_copied() {
        let default = || {
            RouteMessageBuilder::<Ipv4Addr>::new().output_interface(5).gateway(Ipv4Addr::new(172, 17, 0, 1))
        };
        let expected = Route {
            destination: Some(Prefix { address: vec![0; 4], length: 0 }),
            gateway: vec![172, 17, 0, 1],
        };
        assert_eq!(route(&default().build(), 5), Some(expected));
        assert_eq!(route(&default().build(), 6), None);
        assert_eq!(route(&default().protocol(RouteProtocol::Kernel).build(), 5), None);
        assert_eq!(route(&default().table_id(255).build(), 5), None);
    }
}

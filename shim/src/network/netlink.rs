//! Reading and wiring another network namespace.

use std::{fs::File, io, net::IpAddr, os::fd::AsFd, path::Path};

use anyhow::{Context, Result, anyhow};
use futures_util::TryStreamExt;
use rtnetlink::{
    Handle, LinkUnspec,
    packet_route::{
        AddressFamily,
        address::{AddressAttribute, AddressMessage, AddressScope},
        link::{LinkAttribute, LinkFlags, LinkLayerType, LinkMessage},
        route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteType},
        tc::TcHandle,
    },
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tcx_proto::agent::{Interface, Prefix, Route};
use tokio::task::JoinSet;

/// The ingress queueing discipline's handle, `ffff:`.
const INGRESS: u32 = 0xffff_0000;

pub struct Namespace {
    file: File,
    netlink: Handle,
    _connection: JoinSet<()>,
}

/// An Ethernet interface that is up.
pub struct Card {
    index: u32,
    mac: Vec<u8>,
    mtu: u32,
}

impl Namespace {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).context("cannot open the container's network namespace")?;
        let runtime = tokio::runtime::Handle::current();
        // A socket stays in the namespace in which it was made.
        let (connection, netlink, _) = inside(&file, || {
            let _runtime = runtime.enter();
            rtnetlink::new_connection()
        })?;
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
            mac: card.mac.clone(),
            mtu: card.mtu,
            addresses: addresses.iter().filter_map(address).collect(),
            routes,
        })
    }

    pub async fn join(&self, card: &Card, tap: &str) -> Result<()> {
        // The namespace would otherwise solicit routers and neighbours from the guest.
        inside(&self.file, || {
            match std::fs::write(format!("/proc/sys/net/ipv6/conf/{tap}/disable_ipv6"), "1") {
                Err(e) if e.kind() == io::ErrorKind::NotFound => Ok(()),
                result => result,
            }
        })?;
        let tap = self
            .netlink
            .link()
            .get()
            .match_name(tap)
            .execute()
            .try_next()
            .await?
            .context("the tap is gone")?
            .header
            .index;
        self.netlink
            .link()
            .set(LinkUnspec::new_with_index(tap).mtu(card.mtu).arp(false).up().build())
            .execute()
            .await?;
        self.redirect(tap, card.index).await?;
        self.redirect(card.index, tap).await
    }

    pub async fn unjoin(&self, card: &Card) -> Result<()> {
        let mut request = self.netlink.qdisc().del(card.index as i32);
        request.message_mut().header.parent = TcHandle::INGRESS;
        request.execute().await.context("cannot remove the redirection from the container's interface")
    }

    async fn redirect(&self, from: u32, to: u32) -> Result<()> {
        self.netlink.qdisc().add(from as i32).ingress().execute().await?;
        let every_protocol = (libc::ETH_P_ALL as u16).to_be();
        Ok(self
            .netlink
            .traffic_filter(from as i32)
            .add()
            .parent(INGRESS)
            .protocol(every_protocol)
            .redirect(to)?
            .execute()
            .await?)
    }
}

impl Card {
    fn of(link: &LinkMessage) -> Option<Self> {
        if link.header.link_layer_type != LinkLayerType::Ether || !link.header.flags.contains(LinkFlags::Up) {
            return None;
        }
        let mut card = Self { index: link.header.index, mac: Vec::new(), mtu: 0 };
        for attribute in &link.attributes {
            match attribute {
                LinkAttribute::Address(mac) => card.mac.clone_from(mac),
                LinkAttribute::Mtu(mtu) => card.mtu = *mtu,
                _ => {}
            }
        }
        Some(card)
    }
}

/// Runs `work` on a thread of its own, so that no other ever changes its namespace.
fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> io::Result<T> + Send) -> Result<T> {
    let entered = || {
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

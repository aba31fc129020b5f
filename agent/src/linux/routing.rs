//! Routing rules: by port for wrapped connections, and by address for the host's own network.
//!
//! | Priority | For                                            | Then                        |
//! | -------- | ---------------------------------------------- | --------------------------- |
//! | 5, 6     | The agent's plain side of a wrapped connection | The local table, or nowhere |
//! | 10, 11   | A container's TCP to a wrapped port            | Back in at the loopback     |
//! | 20, 21   | What comes from the host's network             | Only to the address there   |
//! | 100      | The sandbox's own addresses                    | The kernel's local table    |
//! | 1000     | What is from the address on that network       | Out through the card        |
//! | 32766    | Anything else                                  | The main table              |
//! | 40000    | What has no other route                        | Out through the card        |

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use rtnetlink::{
    Error, Handle, RouteMessageBuilder,
    packet_route::{
        AddressFamily, IpProtocol,
        route::{RouteAttribute, RouteScope, RouteType},
        rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
    },
};
use tcx_proto::ports::HOST_GATEWAY;

/// On the agent's own connections, which no rule diverts.
pub const AGENTS_MARK: u32 = 1 << 30;
/// On those of its sockets that face a container.
pub const INNER_MARK: u32 = 1 << 29;

const DIVERTED: u8 = 100;
const HOSTS: u8 = 101;
const LOCAL: u8 = 255;
const LOOPBACK_INDEX: u32 = 1;
const FAMILIES: [AddressFamily; 2] = [AddressFamily::Inet, AddressFamily::Inet6];

pub struct Routing {
    netlink: Handle,
    has_room: bool,
}

impl Routing {
    pub fn new(netlink: Handle) -> Self {
        Self { netlink, has_room: false }
    }

    /// The host can take away a container's address, and what is sent there would then leave in the clear.
    pub async fn confine(&self) -> Result<(), Error> {
        let matches = [RuleAttribute::FwMark(INNER_MARK), RuleAttribute::FwMask(INNER_MARK)];
        for family in FAMILIES {
            self.add(rule(family, 5, Some(LOCAL), &matches)).await?;
            self.add(rule(family, 6, None, &matches)).await?;
        }
        Ok(())
    }

    pub async fn divert(&mut self, ports: impl Iterator<Item = u16>) -> Result<(), Error> {
        self.make_room().await?;
        let local = |family: AddressFamily, source: IpAddr| {
            let mut route =
                RouteMessageBuilder::<IpAddr>::new().table_id(DIVERTED.into()).kind(RouteType::Local);
            route = route.scope(RouteScope::Host).output_interface(LOOPBACK_INDEX);
            route.get_mut().header.address_family = family;
            route.get_mut().attributes.push(RouteAttribute::PrefSource(source.into()));
            route.build()
        };
        for (family, source) in
            FAMILIES.into_iter().zip([Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
        {
            self.netlink.route().add(local(family, source)).execute().await?;
        }
        for port in ports {
            let matches = [
                RuleAttribute::Iifname("lo".into()),
                RuleAttribute::FwMark(0),
                RuleAttribute::FwMask(AGENTS_MARK),
                RuleAttribute::IpProtocol(IpProtocol::Tcp),
                RuleAttribute::DestinationPortRange(RulePortRange { start: port, end: port }),
            ];
            for family in FAMILIES {
                self.add(rule(family, 10, Some(DIVERTED), &matches)).await?;
                self.add(rule(family, 11, None, &matches)).await?;
            }
        }
        Ok(())
    }

    /// A socket that is bound to an interface finds no route through another, and IPv4 then takes its
    /// peer to be on the link. With this one, its connection to a wrapped port stays in the sandbox.
    /// It can be added while the interface is down, and goes with the interface's last address.
    pub async fn hold_back(&self, interface: u32) -> Result<(), Error> {
        let route = RouteMessageBuilder::<Ipv4Addr>::new().table_id(DIVERTED.into()).kind(RouteType::Local);
        let route = route.scope(RouteScope::Host).output_interface(interface).priority(interface);
        self.netlink.route().add(route.build()).replace().execute().await
    }

    /// The host gets no route of its choice, and reaches none of the sandbox's other addresses.
    pub async fn expose(&mut self, (name, interface): (&str, u32), address: Ipv4Addr) -> Result<(), Error> {
        self.make_room().await?;
        let from_host = RuleAttribute::Iifname(name.into());
        let to_own = [from_host.clone(), RuleAttribute::Destination(address.into())];
        for (priority, table, matches) in [
            (20, Some(LOCAL), &to_own[..]),
            (21, None, &[from_host]),
            (1000, Some(HOSTS), &[RuleAttribute::Source(address.into())]),
            (40000, Some(HOSTS), &[]),
        ] {
            self.add(rule(AddressFamily::Inet, priority, table, matches)).await?;
        }
        let route = RouteMessageBuilder::<Ipv4Addr>::new().table_id(HOSTS.into()).output_interface(interface);
        self.netlink
            .route()
            .add(route.gateway(HOST_GATEWAY).onlink().pref_source(address).build())
            .execute()
            .await
    }

    /// Moves the kernel's first rule down.
    async fn make_room(&mut self) -> Result<(), Error> {
        if !std::mem::replace(&mut self.has_room, true) {
            for family in FAMILIES {
                self.add(rule(family, 100, Some(LOCAL), &[])).await?;
                self.netlink.rule().del(rule(family, 0, Some(LOCAL), &[])).execute().await?;
            }
        }
        Ok(())
    }

    async fn add(&self, rule: RuleMessage) -> Result<(), Error> {
        let mut request = self.netlink.rule().add();
        *request.message_mut() = rule;
        request.execute().await
    }
}

/// With no table, what matches has no route.
fn rule(family: AddressFamily, priority: u32, table: Option<u8>, matches: &[RuleAttribute]) -> RuleMessage {
    let mut rule = RuleMessage::default();
    (rule.header.family, rule.header.table) = (family, table.unwrap_or(0));
    rule.header.action = if table.is_some() { RuleAction::ToTable } else { RuleAction::Blackhole };
    for one in matches {
        match one {
            RuleAttribute::Source(_) => rule.header.src_len = 32,
            RuleAttribute::Destination(_) => rule.header.dst_len = 32,
            _ => {}
        }
    }
    rule.attributes = [matches, &[RuleAttribute::Priority(priority)]].concat();
    rule
}

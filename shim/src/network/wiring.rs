//! The traffic filters that put the guest in the place of the namespace's own network stack.
//!
//! What arrives on a card goes to the tap. What arrives on the tap goes to the card that has its
//! source's MAC address.

use anyhow::{Context, Result};
use futures_util::TryStreamExt;
use rtnetlink::{
    LinkUnspec,
    packet_route::tc::{
        TcAction, TcActionAttribute, TcActionMirror, TcActionMirrorOption, TcActionOption, TcActionType,
        TcFilterU32Option, TcHandle, TcMirror, TcMirrorActionType, TcU32Key, TcU32Selector,
        TcU32SelectorFlags,
    },
};

use super::netlink::{Card, Namespace};

/// The ingress queueing discipline's handle, `ffff:`.
const INGRESS: u32 = 0xffff_0000;

/// Docker's DNS server asks other servers from inside the namespace, and so from the guest's own
/// address. It is given the ports from this one up, and only DNS answers to those stay on the host.
const FIRST_HOST_PORT: u32 = 0xfe00;

/// A word of the packet, by its offset from the network header, with a mask and a value.
type Match = (i32, u32, u32);
const DNS_ANSWER: (u32, u32) = (0xffff_0000 | FIRST_HOST_PORT, 53 << 16 | FIRST_HOST_PORT);

#[derive(Clone, Copy)]
enum Fate {
    MoveTo(u32),
    /// And stay.
    CopyTo(u32),
    Stay,
}

impl Namespace {
    /// Gives the tap's index.
    pub async fn adopt_tap(&self, name: &str) -> Result<u32> {
        // The namespace would otherwise solicit routers and neighbours from the guest.
        self.inside(|| match std::fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1") {
            Err(e) if e.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result,
        })?;
        let tap = self.netlink.link().get().match_name(name).execute().try_next().await?;
        Ok(tap.context("the tap is gone")?.header.index)
    }

    /// A frame from any other address goes to the first card.
    pub async fn wire_tap(&self, tap: u32, cards: &[Card]) -> Result<()> {
        let mtu = cards.iter().map(|card| card.mtu).fold(1500, u32::max);
        self.netlink
            .link()
            .set(LinkUnspec::new_with_index(tap).mtu(mtu).arp(false).up().build())
            .execute()
            .await?;
        self.reset(tap).await?;
        for (priority, card) in (1..).zip(cards.iter().rev()) {
            let [a, b, c, d, e, f] = card.mac;
            let source = [
                (-8, u32::MAX, u32::from_be_bytes([a, b, c, d])),
                (-4, 0xffff_0000, u32::from_be_bytes([e, f, 0, 0])),
            ];
            let matches = if *card == cards[0] { &[][..] } else { &source };
            self.filter(tap, priority, libc::ETH_P_ALL, matches, Fate::MoveTo(card.index)).await?;
        }
        Ok(())
    }

    pub async fn wire_card(&self, card: &Card, tap: u32) -> Result<()> {
        self.reset(card.index).await?;
        self.filter(card.index, u16::MAX, libc::ETH_P_ALL, &[], Fate::MoveTo(tap)).await
    }

    /// After [`Self::wire_card`], lets Docker's DNS server hear its own answers, and find its neighbours.
    pub async fn let_resolver_out(&self, card: &Card, tap: u32) -> Result<()> {
        self.inside(|| {
            std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", format!("{FIRST_HOST_PORT} 65535"))
        })?;
        let (mask, ports) = DNS_ANSWER;
        let (arp_reply, advertisement) =
            ((4, 0xffff, 2), [(4, 0xff00, 58 << 8), (40, 0xff00_0000, 136 << 24)]);
        self.filter(card.index, 1, libc::ETH_P_ARP, &[arp_reply], Fate::CopyTo(tap)).await?;
        self.filter(card.index, 2, libc::ETH_P_IPV6, &advertisement, Fate::CopyTo(tap)).await?;
        for (priority, protocol) in [(3, libc::IPPROTO_UDP as u32), (5, libc::IPPROTO_TCP as u32)] {
            // With no options, and not a later fragment.
            let v4 = [
                (0, 0x0f00_0000, 0x0500_0000),
                (4, 0x1fff, 0),
                (8, 0xff_0000, protocol << 16),
                (20, mask, ports),
            ];
            self.filter(card.index, priority, libc::ETH_P_IP, &v4, Fate::Stay).await?;
            let v6 = [(4, 0xff00, protocol << 8), (40, mask, ports)];
            self.filter(card.index, priority + 1, libc::ETH_P_IPV6, &v6, Fate::Stay).await?;
        }
        Ok(())
    }

    /// It may have had no filters.
    pub async fn unwire(&self, link: u32) {
        let mut request = self.netlink.qdisc().del(link as i32);
        request.message_mut().header.parent = TcHandle::INGRESS;
        let _ = request.execute().await;
    }

    async fn reset(&self, link: u32) -> Result<()> {
        let add = || self.netlink.qdisc().add(link as i32).ingress().execute();
        if add().await.is_err() {
            self.unwire(link).await;
            add().await?;
        }
        Ok(())
    }

    async fn filter(
        &self,
        link: u32,
        priority: u16,
        protocol: i32,
        matches: &[Match],
        fate: Fate,
    ) -> Result<()> {
        let mut selector = TcU32Selector::default();
        for &(offset, mask, value) in if matches.is_empty() { &[(0, 0, 0)] } else { matches } {
            let mut key = TcU32Key::default();
            (key.off, key.mask, key.val) = (offset, mask, value);
            selector.keys.push(key);
        }
        (selector.flags, selector.nkeys) = (TcU32SelectorFlags::Terminal, selector.keys.len().try_into()?);
        let mut options = vec![TcFilterU32Option::Selector(selector)];
        options.extend(fate.action().map(|action| TcFilterU32Option::Action(vec![action])));
        let request = self.netlink.traffic_filter(link as i32).add().parent(INGRESS).priority(priority);
        Ok(request.protocol((protocol as u16).to_be()).u32(&options)?.execute().await?)
    }
}

impl Fate {
    fn action(self) -> Option<TcAction> {
        let mut mirror = TcMirror::default();
        (mirror.ifindex, mirror.eaction, mirror.generic.action) = match self {
            Self::MoveTo(link) => (link, TcMirrorActionType::EgressRedir, TcActionType::Stolen),
            Self::CopyTo(link) => (link, TcMirrorActionType::EgressMirror, TcActionType::Ok),
            Self::Stay => return None,
        };
        let mut action = TcAction::default();
        action.attributes = vec![
            TcActionAttribute::Kind(TcActionMirror::KIND.into()),
            TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror))]),
        ];
        Some(action)
    }
}

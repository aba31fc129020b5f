//! The proxy's ports and lists, as they are typed.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroU16,
    str::FromStr,
};

use ipnet::IpNet;
use tcx_pki::{Refusal, Result, refusal, require};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Inbound {
    pub listen: SocketAddr,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Outbound {
    pub port: u16,
    pub to: Option<Target>,
}

/// A name in lower case or an address, and a port.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Destination {
    Named(Target),
    Within(IpNet, u16),
}

impl Destination {
    /// A name that is not listed is never looked up: the query itself could carry data out.
    pub fn has(&self, target: &Target) -> bool {
        match self {
            Self::Named(named) => named == target,
            Self::Within(network, port) => {
                *port == target.port
                    && target.host.parse().is_ok_and(|ip: IpAddr| network.contains(&ip.to_canonical()))
            }
        }
    }
}

pub fn network(text: &str) -> Result<IpNet> {
    let parsed = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    parsed.map_err(|_| refusal!(Malformed, "{text:?} is no address or network; write one such as 10.0.0.0/8"))
}

impl FromStr for Inbound {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let malformed = || refusal!(Malformed, "write [ADDRESS:]PORT=VM-PORT, such as 0.0.0.0:443=8443");
        let (listen, own) = text.split_once('=').ok_or_else(malformed)?;
        let listen =
            listen.parse().or_else(|_| listen.parse().map(|port: u16| (Ipv4Addr::LOCALHOST, port).into()));
        Ok(Self { listen: listen.map_err(|_| malformed())?, port: port(own)? })
    }
}

impl FromStr for Outbound {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let (own, to) = text.split_once('=').map_or((text, None), |(own, to)| (own, Some(to)));
        Ok(Self { port: port(own)?, to: to.map(str::parse).transpose()? })
    }
}

impl FromStr for Target {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = host_and_port(text)?;
        let is_name = (1..=253).contains(&host.len())
            && host.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b));
        require!(is_name || host.parse::<IpAddr>().is_ok(), Malformed, "{host:?} is no name or address");
        Ok(Self { host: host.to_ascii_lowercase(), port })
    }
}

impl FromStr for Destination {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let (host, port) = host_and_port(text)?;
        network(host).map(|network| Self::Within(network, port)).or_else(|_| text.parse().map(Self::Named))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "port {} of {}", self.port, self.host)
    }
}

fn host_and_port(text: &str) -> Result<(&str, u16)> {
    let (host, number) =
        text.rsplit_once(':').ok_or_else(|| refusal!(Malformed, "{text:?} has no port; write HOST:PORT"))?;
    Ok((host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), port(number)?))
}

fn port(text: &str) -> Result<u16> {
    text.parse()
        .map(NonZeroU16::get)
        .map_err(|_| refusal!(Malformed, "{text:?} is not a port; give a number from 1 to 65535"))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn allows(list: &str, target: &str) -> bool {
        target.parse().is_ok_and(|target| list.parse::<Destination>().unwrap().has(&target))
    }

    #[test]
    fn a_destination_is_exactly_its_name_or_network_and_its_port() {
        for (list, target) in [
            ("Api.example:443", "api.EXAMPLE:443"),
            ("10.0.0.0/8:80", "10.1.2.3:80"),
            ("10.0.0.1:80", "[::ffff:10.0.0.1]:80"),
            ("[fd00::/8]:80", "[fd00::1]:80"),
        ] {
            assert!(allows(list, target), "{list} {target}");
        }
        for (list, target) in [
            ("api.example:443", "api.example:80"),
            ("api.example:443", "a.api.example:443"),
            ("10.0.0.0/8:80", "11.0.0.1:80"),
            ("10.0.0.0/8:80", "10.0.0.1:81"),
            ("10.0.0.0/8:80", "10.0.0.1.example:80"),
            ("127.0.0.0/8:80", "localhost:80"),
            ("[::/0]:80", "[::ffff:127.0.0.1]:80"),
        ] {
            assert!(!allows(list, target), "{list} {target}");
        }
    }

    #[test]
    fn mistakes_are_refused() {
        assert_eq!("80=81".parse(), Ok(Inbound { listen: (Ipv4Addr::LOCALHOST, 80).into(), port: 81 }));
        assert!(
            ["80", "80=0", "a:80=80", "80=a:80", "=80"].iter().all(|text| text.parse::<Inbound>().is_err())
        );
        assert!(
            ["0", "80=", "80=a", "80=a b:1", "80=:1"].iter().all(|text| text.parse::<Outbound>().is_err())
        );
        assert!(
            ["a", "*.example:1", "10.0.0.0/33:1"].iter().all(|text| text.parse::<Destination>().is_err())
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

        #[test]
        fn whatever_a_container_asks_for_is_printable_and_allowed_only_if_listed(text in "(10\\.0\\.0\\.[0-9]|[]\\[a-c0-9:./ \n-]{0,12}):(80|8)") {
            if let Ok(target) = text.parse::<Target>() {
                prop_assert!(!target.host.contains([' ', '\n', '/']));
                let is_listed = ["10.0.0.0", "10.0.0.1"].contains(&&*target.host) && target.port == 80;
                prop_assert_eq!(allows("10.0.0.0/31:80", &text), is_listed);
            }
        }
    }
}

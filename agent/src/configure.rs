//! Checking what the host chooses for the sandbox.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use tcx_pki::{Result, require, statements::Mode};
use tcx_proto::agent::{Configure, Interface, Prefix};

const MAX_FILE: usize = 64 * 1024;
const MAX_INTERFACES: usize = 32;
const MAX_ENTRIES: usize = 256;

pub(crate) fn checked(mut configure: Configure, mode: Mode) -> Result<Configure> {
    require!(
        tcx_policy::is_host_name(&configure.hostname),
        Malformed,
        "a host name has up to 64 letters, digits, '.', '_' and '-'"
    );
    let files = [&configure.resolv_conf, &configure.hosts, &configure.etc_hostname];
    require!(
        files.iter().all(|file| file.len() <= MAX_FILE),
        Malformed,
        "resolv.conf, hosts and hostname may each have {MAX_FILE} bytes"
    );
    require!(
        configure.interfaces.len() <= MAX_INTERFACES,
        Unsupported,
        "a VM can be on {MAX_INTERFACES} networks"
    );
    let mut names = BTreeSet::new();
    for interface in &mut configure.interfaces {
        if interface.name.is_empty() {
            interface.name = "eth0".into();
        }
        check(interface)?;
        require!(names.insert(&interface.name), Malformed, "two interfaces have the same name");
    }
    check_host_address(&configure)?;
    if mode == Mode::Granted {
        configure.hosts = tcx_policy::with_own_localhost(&configure.hosts);
    }
    Ok(configure)
}

/// All that the sandbox has, but for the loopback's.
pub(crate) fn addresses(configure: &Configure) -> Vec<IpAddr> {
    let own =
        configure.interfaces.iter().flat_map(|interface| &interface.addresses).map(|prefix| &prefix.address);
    own.chain([&configure.host_address]).filter_map(|bytes| ip(bytes)).collect()
}

pub(crate) fn ip(bytes: &[u8]) -> Option<IpAddr> {
    let (v4, v6) =
        (<[u8; 4]>::try_from(bytes).map(IpAddr::from), <[u8; 16]>::try_from(bytes).map(IpAddr::from));
    v4.or(v6).ok()
}

/// The host chose it. All that is sent from it goes to the host, and so it may be no other network's.
fn check_host_address(Configure { host_address, tunnelled, interfaces, .. }: &Configure) -> Result<()> {
    if host_address.is_empty() {
        return Ok(());
    }
    let address = Ipv4Addr::from(tcx_pki::encoding::fixed::<4>(host_address, "the host's address")?);
    require!(
        *tunnelled && !matches!(address.octets()[0], 0 | 127 | 224..),
        Malformed,
        "{address} cannot be the sandbox's address on its host's network"
    );
    let holds = |prefix: &Prefix| match ip(&prefix.address) {
        Some(IpAddr::V4(own)) => (own.to_bits() ^ address.to_bits()).leading_zeros() >= prefix.length.min(32),
        _ => false,
    };
    require!(
        !interfaces.iter().flat_map(|interface| &interface.addresses).any(holds),
        NotGranted,
        "the host's address {address} is within one of the container's own networks; give that another subnet"
    );
    Ok(())
}

fn check(Interface { name, addresses, routes, .. }: &Interface) -> Result<()> {
    // The name is also that of a directory of the kernel's settings.
    require!(
        tcx_policy::is_plain_name(name, 15)
            && !name.starts_with('.')
            && !matches!(name.as_str(), "lo" | "all" | "default"),
        Malformed,
        "an interface cannot be called {name:?}"
    );
    require!(
        addresses.len() + routes.len() <= MAX_ENTRIES,
        Malformed,
        "{name} has too many addresses and routes"
    );
    require!(
        !addresses.iter().chain(routes.iter().flat_map(|route| &route.destination)).any(is_loopback),
        NotGranted,
        "the sandbox's loopback addresses are its own; give {name} other addresses and routes"
    );
    Ok(())
}

fn is_loopback(prefix: &Prefix) -> bool {
    ip(&prefix.address).is_some_and(|address| address.to_canonical().is_loopback())
}

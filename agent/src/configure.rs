//! Checking what the host chooses for the sandbox.

use std::{collections::BTreeSet, net::IpAddr};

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
    if mode == Mode::Granted {
        configure.hosts = tcx_policy::with_own_localhost(&configure.hosts);
    }
    Ok(configure)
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
    let v6 = <[u8; 16]>::try_from(&prefix.address[..]).map(|address| IpAddr::from(address).to_canonical());
    matches!(prefix.address[..], [127, _, _, _]) || v6.is_ok_and(|address| address.is_loopback())
}

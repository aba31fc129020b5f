//! `/etc/hosts`, when the host may not say where `localhost` is.

use std::net::IpAddr;

const OWN: &str = "127.0.0.1\tlocalhost localhost.localdomain\n::1\tlocalhost ip6-localhost ip6-loopback\n";

/// The host's entries, after the loopback's own and without its names. Otherwise a service that
/// listens on `localhost` would listen to the host, and its clients would call the host.
///
/// The file is written afresh from what parses strictly, so no resolver can read it differently.
pub fn with_own_localhost(hosts: &[u8]) -> Vec<u8> {
    let mut file = String::from(OWN);
    for line in String::from_utf8_lossy(hosts).lines() {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let address = words.next().and_then(|address| address.parse::<IpAddr>().ok());
        let names: Vec<_> =
            words.filter(|name| crate::is_plain_name(name, 253) && !is_loopbacks(name)).collect();
        if let (Some(address), false) = (address, names.is_empty()) {
            file += &format!("{address}\t{}\n", names.join(" "));
        }
    }
    file.into()
}

fn is_loopbacks(name: &str) -> bool {
    name.to_ascii_lowercase().split('.').any(|label| {
        matches!(label, "localhost" | "localhost4" | "localhost6" | "ip6-localhost" | "ip6-loopback")
    })
}

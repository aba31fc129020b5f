//! What a grant says of the network.

use tcx_pki::Name;
use tcx_policy::network::{Api, Network, Outbound, TCP_PROBE, Tls};

use super::{Section, listed};

pub fn explain(network: &Network, owner: &Name, all: &mut Section) {
    let Network {
        names,
        channels,
        inbound,
        outbound,
        probes,
        proxy_in,
        proxy_out,
        api,
        tls,
        deny_owner,
        verifiable,
    } = network;
    if !names.is_empty() {
        all.fact(format!(
            "Its peers know it as {}.",
            listed(names.iter().map(|name| format!("{owner}/{name}")))
        ));
    }
    if *channels {
        all.fact("Its containers can open and take channels in its name.");
    }
    let Api { attestation, key_service: _, keys } = api;
    if *attestation {
        all.fact("Its containers can get evidence over their own data.");
    }
    if api.has_key_service() {
        all.fact("Its containers have the key service, and open what was sealed to this grant or to one of its names.");
    }
    for (name, secret) in keys {
        let source = secret
            .as_ref()
            .map_or("the same in every run".into(), |secret| format!("from the secret {secret}"));
        all.fact(format!("They can use, and not read, the key {name}, which is {source}."));
    }
    let Tls { ports, names, acme } = tls;
    for port in ports {
        let issuer = if *acme { "an ACME server's" } else { "the domain's" };
        all.fact(format!(
            "Its port {port} takes anyone's TLS, under {issuer} certificate for {}.",
            listed(names)
        ));
    }
    if !deny_owner.is_empty() {
        all.fact(format!("Its owner is denied {}.", listed(deny_owner)));
    }
    if *verifiable {
        all.fact("Each VM's launch data commit to this grant, so it starts cold and keeps no disk.");
    }
    for (port, peers) in inbound {
        all.fact(format!("Its port {port} takes only mutual TLS, from {}.", peers.describe(owner)));
    }
    for (dialled, Outbound { to, port }) in outbound {
        all.fact(format!(
            "Its connections to port {dialled} go in mutual TLS, to port {port} of {}.",
            to.describe(owner)
        ));
    }
    for (port, path) in probes.iter().flat_map(|(port, paths)| paths.keys().map(move |path| (port, path))) {
        all.host(match path.as_str() {
            TCP_PROBE => format!("learn whether port {port} takes connections"),
            _ => format!("have GET {path} sent to port {port} at any time, and learn its status"),
        });
    }
    if !proxy_in.is_empty() {
        all.host(format!("connect to these ports of the loopback: {}", listed(proxy_in)));
    }
    if !proxy_out.is_empty() {
        all.host(format!("answer at these ports of the loopback: {}", listed(proxy_out)));
    }
}

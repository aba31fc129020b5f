//! What a verified grant still leaves to those whom a client does not trust.

use std::collections::BTreeSet;

use tcx_policy::{Logs, Terms, capabilities, network::Door};

use crate::grant::show::hosts_powers;

/// For each party: its key in JSON, its title, and what goes on from "can still".
pub fn remaining(terms: &Terms) -> [(&'static str, &'static str, Vec<String>); 3] {
    [
        ("owner_can", "Its owner", owners(terms)),
        ("deploy_service_can", "The Deploy Service", services(terms)),
        ("host_can", "The host", hosts_powers(terms)),
    ]
}

fn owners(terms: &Terms) -> Vec<String> {
    let mut all =
        vec!["have written the images' programs, which may do anything with what you send them".into()];
    for door in Door::ALL.into_iter().filter(|door| !terms.network.deny_owner.contains(door)) {
        all.push(match door {
            Door::Exec => "run any command in the containers, and so read and change everything".into(),
            Door::Cp => "read and change the containers' files".into(),
            Door::PortForward => "connect to any port of the containers, past TLS".into(),
            Door::Logs if terms.logs == Logs::Nobody => {
                "see the addresses of clients whose connections failed".into()
            }
            Door::Logs => "read the containers' output".into(),
        });
    }
    for container in &terms.containers {
        let escaping = capabilities::escaping(&container.capabilities).join(", ");
        if !escaping.is_empty() {
            all.push(format!(
                "have container {} take over the VM and its keys, with {escaping}",
                container.name
            ));
        }
    }
    all.extend(stored(terms));
    if terms.network.names.is_empty() && terms.network.outbound.is_empty() && terms.network.inbound.is_empty()
    {
        return all;
    }
    all.push("grant other workloads under the same names, which its peers then accept".into());
    all
}

fn services(terms: &Terms) -> Vec<String> {
    let Terms { owner, network, .. } = terms;
    let mut all = vec!["act as the owner, read the images, and set the VM's clock".into()];
    all.extend(stored(terms));
    for (port, rule) in &network.outbound {
        let peers = rule.to.describe(owner);
        all.push(format!("pass for {peers}, and so read what is sent to port {port}, or read the volumes in which that is kept"));
    }
    for (port, peers) in &network.inbound {
        all.push(format!("pass for {}, and so connect to port {port}", peers.describe(owner)));
    }
    if network.channels {
        all.push("pass for any peer of its channels".into());
    }
    all.push(
        "get a certificate for its names elsewhere, which fools any client that does not verify or pin"
            .into(),
    );
    all
}

/// What has a key at the Deploy Service, which obeys the owner.
fn stored(terms: &Terms) -> Vec<String> {
    let volumes: BTreeSet<_> = terms.volume_mounts().map(|mount| mount.volume.as_str()).collect();
    let mut all: Vec<_> =
        volumes.iter().map(|name| format!("read and change the volume {name}, given its files")).collect();
    all.extend(terms.secret_names().iter().map(|name| format!("read and change the secret {name}")));
    if terms.network.api.has_key_service() {
        all.push("open what the containers seal, and use their lasting keys".into());
    }
    all
}

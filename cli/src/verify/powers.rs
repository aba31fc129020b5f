//! What a verified grant still leaves to those whom a client does not trust.

use std::collections::BTreeSet;

use tcx_client::outside::Demands;
use tcx_evidence::Platform;
use tcx_policy::{Logs, Terms, capabilities, network::Door};

use crate::grant::show::hosts_powers;

/// For each party: its key in JSON, its title, and what goes on from "can still".
pub fn remaining(
    terms: &Terms,
    demands: &Demands,
    platform: Option<Platform>,
) -> [(&'static str, &'static str, Vec<String>); 3] {
    [
        ("owner_can", "Its owner", [choices(demands, platform), owners(terms)].concat()),
        ("deploy_service_can", "The Deploy Service", services(terms)),
        ("host_can", "The host", hosts_powers(terms)),
    ]
}

/// What the client has left to the owner's file.
fn choices(demands: &Demands, platform: Option<Platform>) -> Vec<String> {
    let left = [
        (demands.release.is_none(), "have chosen a guest that lies about all of this; give --release"),
        (
            demands.floors.is_empty() && platform == Some(Platform::Snp),
            "have accepted firmware with known faults; give --floor",
        ),
    ];
    left.into_iter().filter(|(is_left, _)| *is_left).map(|(_, power)| power.into()).collect()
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
    all.push("make the calls to the VM that its host can".into());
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

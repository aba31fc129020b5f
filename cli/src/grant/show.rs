//! `tcx grant show`. Every struct is taken apart whole, so that a new field cannot be left out.

mod container;
mod member;
mod network;

use std::io::{self, Write};

use anyhow::Result;
use tcx_client::{Deploy, GrantRecord};
use tcx_pki::Time;
use tcx_policy::{Logs, Terms, pod::Pod};

use super::list;

const ALWAYS: [&str; 4] = [
    "stop, pause or starve the VM, and choose its size, its limits and its host name",
    "read and change network traffic that is not wrapped, and that the workload does not protect itself",
    "choose the clock, DNS answers, /etc/resolv.conf, and /etc/hosts other than localhost",
    "see the sizes and timing of disk access and output, the use of resources, and exit statuses",
];

/// What is said of a grant, or of one of its containers.
#[derive(Default)]
struct Section {
    facts: Vec<String>,
    /// Each goes on from "The host can".
    host: Vec<String>,
}

pub async fn run(id: &str, as_json: bool, deploy: &Deploy) -> Result<()> {
    let (record, now) = (deploy.grant(id).await?, deploy.now().await?);
    if as_json {
        return Ok(writeln!(io::stdout(), "{:#}", list::as_json(&record, now))?);
    }
    let is_simulated = deploy.references(now).await?.acceptance.simulator_root.is_some();
    let mut text = explain(&record, now, is_simulated);
    if deploy.domain.is_on_one_machine() {
        text += &format!("\n{}\n", tcx_pki::Domain::NOT_HIDDEN);
    }
    Ok(io::stdout().write_all(text.as_bytes())?)
}

fn explain(record: &GrantRecord, now: Time, is_simulated: bool) -> String {
    let GrantRecord { policy, revoked: _, binds, references } = record;
    let Terms { domain, owner, containers, logs: _, hosts, max_binds, pod, network: _ } = policy.terms();
    let mut all = Section::default();
    let what = if pod.is_some() { "a Kubernetes pod" } else { "a container" };
    all.fact(format!("Owner {owner} lets hosts of domain {} run {what}.", domain.short()));
    all.fact(match hosts {
        Some(hosts) => format!("It is good only on {}.", listed(hosts)),
        None => "It is good on any of them.".into(),
    });
    all.fact(
        policy.expires().map_or_else(|| "It never expires.".into(), |time| format!("It expires at {time}.")),
    );
    all.fact(match max_binds {
        Some(most) => format!("VMs started under it: {binds}, of at most {most}."),
        None => format!("VMs started under it: {binds}, with no limit."),
    });
    if is_simulated {
        all.host("read and change everything: this domain accepts simulated evidence (simulated: not confidential)");
    }
    explain_sandbox(policy.terms(), &mut all);
    let mut text = all.under(&format!("Grant {} is {}", policy.id(), list::state(record, now)));
    let images = policy.images();
    for granted in containers {
        let reference = images.iter().zip(references).find(|(id, _)| **id == granted.image);
        text.push('\n');
        let section = container::section(granted, reference.map(|(_, reference)| reference.as_str()));
        text += &section.under(&format!("Container {}", granted.name));
    }
    text
}

/// All that a host can do under `terms`. Each goes on from "The host can".
pub fn hosts_powers(terms: &Terms) -> Vec<String> {
    let mut all = Section::default();
    explain_sandbox(terms, &mut all);
    for granted in &terms.containers {
        let own = container::section(granted, None).host.into_iter();
        all.host.extend(own.map(|power| format!("for container {}: {power}", granted.name)));
    }
    all.host
}

fn explain_sandbox(Terms { owner, logs, max_binds, pod, network, .. }: &Terms, all: &mut Section) {
    match logs {
        Logs::Host => all.host("read the output in the clear"),
        Logs::Owner(_) => all.fact("The output is encrypted to its owner."),
        Logs::Nobody => all.fact("The output is thrown away."),
    }
    if max_binds.is_none() {
        all.host("start as many copies as it likes");
    }
    ALWAYS.into_iter().for_each(|power| all.host(power));
    network::explain(network, owner, all);
    if let Some(Pod { forwards, is_open }) = pod {
        all.host("choose the pod's name, namespace, labels and address, and read its YAML, with every ConfigMap and Secret that it has");
        all.host("read any image that is not sealed, and any public layer");
        if !forwards.is_empty() {
            all.host(format!("connect to these ports of the pod's loopback: {}", listed(forwards)));
        }
        if *is_open {
            all.fact("It names no container: its owner brings each.");
        }
    } else {
        all.host("read the image's public layers, if it has any");
    }
}

impl Section {
    fn fact(&mut self, text: impl Into<String>) {
        self.facts.push(text.into());
    }

    fn host(&mut self, text: impl Into<String>) {
        self.host.push(text.into());
    }

    fn under(&self, title: &str) -> String {
        let facts = self.facts.iter().map(|fact| format!("  {fact}"));
        let host = self.host.iter().map(|power| format!("    - {power}"));
        let lines = [title.to_owned()].into_iter().chain(facts).chain(["  The host can:".into()]).chain(host);
        lines.map(|line| line.replace(char::is_control, "?") + "\n").collect()
    }
}

fn listed(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests;

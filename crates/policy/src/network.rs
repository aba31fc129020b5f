//! What a grant says of the sandbox's connections: channels, wrapped ports, the host's proxy, the
//! agent's socket for applications, its clients' TLS and its owner's console.

mod api;
mod door;
mod pattern;
mod tls;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tcx_pki::{Digest, Name, Result, encoding::to_json, refusal, require};

pub use self::{
    api::{API_SOCKET_NAME, Api},
    door::Door,
    pattern::{Pattern, Peers},
    tls::Tls,
};
use crate::grant::is_default;

/// Each is an option of `tcx grant`, and after `io.tcx.` an annotation.
pub const KEYS: [&str; 10] = [
    "name",
    "channels",
    "wrap",
    "wrap-out",
    "probe",
    "proxy-in",
    "proxy-out",
    "attestation",
    "key-service",
    "key",
];
/// The same, for what its clients may rely on.
pub const CLIENT_KEYS: [&str; 5] = ["tls", "tls-name", "acme", "deny-owner", "verifiable"];
/// In a container.
pub const SOCKET_DIRECTORY: &str = "/run/tcx";
pub const SOCKET_NAME: &str = "channels.sock";
/// A probe of this path asks only whether the port takes connections.
pub const TCP_PROBE: &str = "/.tcx/listening";
/// The agent listens on these for wrapped connections: inbound, then outbound.
pub const AGENT_PORTS: [u16; 2] = [65443, 65444];

const MAX_NAMES: usize = 16;
const MAX_PORTS: usize = 64;
const MAX_PROBE: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    /// What its peers know it as, and all that it may register.
    #[serde(skip_serializing_if = "is_default")]
    pub names: BTreeSet<Name>,
    /// Whether its containers get the socket.
    #[serde(skip_serializing_if = "is_default")]
    pub channels: bool,
    /// Its own wrapped ports, and who may connect to each.
    #[serde(skip_serializing_if = "is_default")]
    pub inbound: BTreeMap<u16, Peers>,
    /// By the port that a container connects to, at any address but the loopback's.
    #[serde(skip_serializing_if = "is_default")]
    pub outbound: BTreeMap<u16, Outbound>,
    /// By wrapped port and path: the GET requests whose status anyone may learn.
    #[serde(skip_serializing_if = "is_default")]
    pub probes: BTreeMap<u16, BTreeMap<String, Headers>>,
    /// The ports of its loopback that the host may connect to.
    #[serde(skip_serializing_if = "is_default")]
    pub proxy_in: BTreeSet<u16>,
    /// Those at which the host answers.
    #[serde(skip_serializing_if = "is_default")]
    pub proxy_out: BTreeSet<u16>,
    #[serde(skip_serializing_if = "is_default")]
    pub api: Api,
    #[serde(skip_serializing_if = "is_default")]
    pub tls: Tls,
    /// What its own owner may not do.
    #[serde(skip_serializing_if = "is_default")]
    pub deny_owner: BTreeSet<Door>,
    /// Whether only a VM whose launch data commit to this grant can be bound to it.
    #[serde(skip_serializing_if = "is_default")]
    pub verifiable: bool,
}

pub type Headers = Vec<(String, String)>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Outbound {
    pub to: Peers,
    /// The peer's own wrapped port, which a Service or a published port may hide.
    pub port: u16,
}

impl Network {
    /// Adds what an option says, or an annotation, whose rules are between spaces or semicolons.
    pub fn add(&mut self, key: &str, value: &str) -> Result<()> {
        let is_list =
            matches!(key, "name" | "proxy-in" | "proxy-out" | "key" | "tls" | "tls-name" | "deny-owner");
        let is_between = |c: char| c.is_whitespace() || c == ';' || (is_list && c == ',');
        // Spaces after a comma are within one rule.
        let value = value.split(',').map(str::trim).collect::<Vec<_>>().join(",");
        let rules: Vec<_> = value.split(is_between).filter(|rule| !rule.is_empty()).collect();
        require!(!rules.is_empty(), Malformed, "it has no value; give one, or leave it out");
        rules.into_iter().try_for_each(|rule| self.add_rule(key, rule))
    }

    /// The key of an annotation, if it is one of these.
    pub fn key_of(annotation: &str) -> Option<&str> {
        annotation.strip_prefix("io.tcx.").filter(|key| KEYS.contains(key) || CLIENT_KEYS.contains(key))
    }

    pub fn add_probe(&mut self, port: u16, path: String, headers: Headers) -> Result<()> {
        check_probe(&path, &headers)?;
        let known = self.probes.entry(port).or_default().entry(path).or_insert_with(|| headers.clone());
        require!(
            *known == headers,
            Malformed,
            "two probes of wrapped port {port} have one path and other headers; give each its own path"
        );
        Ok(())
    }

    pub fn is_wrapped(&self) -> bool {
        self.guarded().next().is_some() || !self.outbound.is_empty()
    }

    /// Its own ports that the network reaches only through the agent.
    pub fn guarded(&self) -> impl Iterator<Item = u16> {
        self.inbound.keys().chain(&self.tls.ports).copied()
    }

    pub fn guards(&self, port: u16) -> bool {
        self.guarded().any(|own| own == port)
    }

    /// Whether its containers get [`SOCKET_DIRECTORY`].
    pub fn has_sockets(&self) -> bool {
        self.channels || self.api.is_offered()
    }

    /// Stands for all but the probes, which a pod's annotations leave out.
    pub fn id(&self) -> Result<Digest> {
        Ok(Digest::of(&to_json(&Self { probes: BTreeMap::new(), ..self.clone() })?))
    }

    pub fn validate(&self) -> Result<()> {
        require!(self.names.len() <= MAX_NAMES, Malformed, "a workload has at most {MAX_NAMES} names");
        self.api.validate()?;
        self.tls.validate()?;
        if let Some(port) = self.tls.ports.iter().find(|port| self.inbound.contains_key(port)) {
            return Err(refusal!(
                Malformed,
                "port {port} is both wrapped and open to anyone's TLS; choose one"
            ));
        }
        let ports = || {
            let targets = self.outbound.iter().flat_map(|(port, rule)| [port, &rule.port]);
            self.inbound
                .keys()
                .chain(targets)
                .chain(&self.proxy_in)
                .chain(&self.proxy_out)
                .chain(&self.tls.ports)
        };
        let count = self.guarded().count() + self.outbound.len() + self.proxy_in.len() + self.proxy_out.len();
        require!(count <= MAX_PORTS, Malformed, "at most {MAX_PORTS} ports can be wrapped or proxied");
        if let Some(port) = ports().find(|port| **port == 0 || AGENT_PORTS.contains(port)) {
            return Err(refusal!(Malformed, "port {port} cannot be wrapped or proxied; choose another"));
        }
        let mut proxied = self.proxy_in.iter().chain(&self.proxy_out);
        let dialled = || self.proxy_out.iter().find(|port| self.outbound.contains_key(port));
        if let Some(port) = proxied.find(|port| self.guards(**port)).or_else(dialled) {
            return Err(refusal!(
                Malformed,
                "port {port} is wrapped, and proxying it would let the host past that; choose one"
            ));
        }
        if let Some(port) = self.proxy_in.intersection(&self.proxy_out).next() {
            return Err(refusal!(Malformed, "port {port} is proxied both in and out; choose one"));
        }
        for (port, probes) in &self.probes {
            require!(
                self.guards(*port),
                Malformed,
                "port {port} has a probe and is not wrapped; wrap it, or leave the probe out"
            );
            probes.iter().try_for_each(|(path, headers)| check_probe(path, headers))?;
        }
        Ok(())
    }

    fn add_rule(&mut self, key: &str, rule: &str) -> Result<()> {
        let sides = |form: &str| {
            rule.split_once('=').ok_or_else(|| refusal!(Malformed, "{rule:?} is not a rule; write {form}"))
        };
        let flag = || rule.parse().map_err(|_| refusal!(Malformed, "write true or false, not {rule:?}"));
        match key {
            "name" => drop(self.names.insert(rule.parse()?)),
            "channels" => self.channels = flag()?,
            "attestation" => self.api.attestation = flag()?,
            "key-service" => self.api.key_service = flag()?,
            "tls" => drop(self.tls.ports.insert(port(rule)?)),
            "tls-name" => {
                let name = rule.trim_end_matches('.').to_ascii_lowercase();
                tls::check_name(&name)?;
                self.tls.names.insert(name);
            }
            "acme" => self.tls.acme = flag()?,
            "deny-owner" if rule == "all" => self.deny_owner.extend(Door::ALL),
            "deny-owner" => drop(self.deny_owner.insert(rule.parse()?)),
            "verifiable" => self.verifiable = flag()?,
            "key" => self.api.add_key(rule)?,
            "wrap" => {
                let (own, peers) = sides("PORT=PEER,..., such as 6379=web,bob/*")?;
                let (own, peers) = (port(own)?, peers.parse::<Peers>()?);
                self.inbound.entry(own).and_modify(|known| known.extend(&peers)).or_insert(peers);
            }
            "wrap-out" => {
                let (ports, peers) = sides("PORT[:THEIR-PORT]=PEER,..., such as 6379=redis")?;
                let (dialled, theirs) = ports.split_once(':').unwrap_or((ports, ports));
                let new = Outbound { to: peers.parse()?, port: port(theirs)? };
                let known = self.outbound.entry(port(dialled)?).or_insert_with(|| new.clone());
                require!(known.port == new.port, Malformed, "port {dialled} leads to two ports; keep one");
                known.to.extend(&new.to);
            }
            "probe" => {
                let (own, path) = sides("PORT=/PATH, such as 8080=/healthz")?;
                self.add_probe(port(own)?, path.into(), Headers::new())?;
            }
            "proxy-in" => drop(self.proxy_in.insert(port(rule)?)),
            "proxy-out" => drop(self.proxy_out.insert(port(rule)?)),
            _ => return Err(refusal!(Malformed, "there is no setting {key:?}")),
        }
        Ok(())
    }
}

fn port(text: &str) -> Result<u16> {
    let port = text.parse().ok().filter(|port| *port != 0);
    port.ok_or_else(|| refusal!(Malformed, "{text:?} is not a port; give a number from 1 to 65535"))
}

/// They go into an HTTP request as they are, and a prober must send the same path.
fn check_probe(path: &str, headers: &Headers) -> Result<()> {
    let has_only =
        |text: &str, more: &[u8]| text.bytes().all(|b| b.is_ascii_alphanumeric() || more.contains(&b));
    require!(
        path.starts_with('/') && path.len() <= MAX_PROBE && has_only(path, b"/-._~?=&%:,@+"),
        Malformed,
        "{path:?} cannot be a probe's path; begin it with '/', and percent-encode it"
    );
    for (name, value) in headers {
        require!(
            !name.is_empty() && has_only(name, b"-_") && !value.contains(char::is_control),
            Malformed,
            "a probe's header {name:?} is not valid HTTP"
        );
    }
    Ok(())
}

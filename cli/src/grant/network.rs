//! From the command line to what a grant says of the network. A pod's annotations say the same.

use anyhow::{Context, Result};
use tcx_policy::network::{Api, Network};

const HEADING: &str =
    "Channels and ports (a PEER is NAME, *, grant:ID or image:ID, after OWNER/ if it is another's)";

const API: &str = "What it gets on the socket /run/tcx/api.sock";
const CLIENTS: &str = "What its clients can rely on";

#[derive(clap::Args)]
#[group(id = "network")]
pub struct Options {
    /// What its peers know it as
    #[arg(long, help_heading = HEADING)]
    name: Vec<String>,
    /// Give it the socket for channels, in /run/tcx
    #[arg(long, help_heading = HEADING)]
    channels: bool,
    /// Take only mutual TLS at this port, from these peers, and unwrap it
    #[arg(long, value_name = "PORT=PEER,...", help_heading = HEADING)]
    wrap: Vec<String>,
    /// Wrap all its connections to this port in mutual TLS, and require one of these peers
    #[arg(long, value_name = "PORT[:THEIR-PORT]=PEER,...", help_heading = HEADING)]
    wrap_out: Vec<String>,
    /// Let anyone learn the status of this GET request to a wrapped port
    #[arg(long, value_name = "PORT=/PATH", help_heading = HEADING)]
    probe: Vec<String>,
    /// Let `tcx-host proxy` connect to this port of its loopback
    #[arg(long, value_name = "PORT", help_heading = HEADING)]
    proxy_in: Vec<String>,
    /// Let `tcx-host proxy` answer at this port of its loopback
    #[arg(long, value_name = "PORT", help_heading = HEADING)]
    proxy_out: Vec<String>,

    /// Evidence over its own data
    #[arg(long, help_heading = API)]
    attestation: bool,
    /// Keys that it can use and not read, and sealing to its first --name, or else to this grant
    #[arg(long, help_heading = API)]
    key_service: bool,
    /// The key service, with this key: the one in that secret, or else a P-256 key that is the same in every run
    #[arg(long, value_name = "NAME[=SECRET]", help_heading = API)]
    key: Vec<String>,

    /// End anyone's TLS at this port, with a key that never leaves the VM, and give evidence there
    #[arg(long, value_name = "PORT", help_heading = CLIENTS)]
    tls: Vec<String>,
    /// A name in its certificate
    #[arg(long, value_name = "NAME", help_heading = CLIENTS)]
    tls_name: Vec<String>,
    /// Get that certificate from the domain's ACME server, and not from the domain
    #[arg(long, help_heading = CLIENTS)]
    acme: bool,
    /// Deny yourself any of exec, cp, port-forward and logs, or all
    #[arg(long, value_name = "WHAT,...", help_heading = CLIENTS)]
    deny_owner: Vec<String>,
    /// Commit each VM's launch data to this grant, for `tcx verify URL`. It starts cold, and keeps no disk
    #[arg(long, help_heading = CLIENTS)]
    verifiable: bool,
}

impl Options {
    pub fn terms(&self) -> Result<Network> {
        let api = Api { attestation: self.attestation, key_service: self.key_service, ..Api::default() };
        let mut network =
            Network { channels: self.channels, api, verifiable: self.verifiable, ..Network::default() };
        network.tls.acme = self.acme;
        for (key, values) in [
            ("name", &self.name),
            ("wrap", &self.wrap),
            ("wrap-out", &self.wrap_out),
            ("probe", &self.probe),
            ("proxy-in", &self.proxy_in),
            ("proxy-out", &self.proxy_out),
            ("key", &self.key),
            ("tls", &self.tls),
            ("tls-name", &self.tls_name),
            ("deny-owner", &self.deny_owner),
        ] {
            values
                .iter()
                .try_for_each(|value| network.add(key, value))
                .with_context(|| format!("--{key}"))?;
        }
        network.validate()?;
        Ok(network)
    }
}

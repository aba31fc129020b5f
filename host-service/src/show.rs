//! `tcx-host starts` and `tcx-host pool`.

use std::io::{self, Write};

use serde_json::{Value, json};
use tcx_client::host::Host;
use tcx_pki::{Result, Time};
use tcx_proto::{common::Empty, host::speed_client::SpeedClient};
use tcx_transport::ask;
use tonic::transport::Channel;

use crate::{
    config::Config,
    error::During,
    starts::{summary, total},
};

pub const WHO: &str = "the Host Service";

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn starts(config: &Config, arguments: Arguments) -> Result<()> {
    let starts = ask(WHO, connect(config).await?.list_starts(Empty {})).await?.starts;
    let ms = |microseconds: u64| microseconds as f64 / 1000.0;
    let data = starts.iter().map(|start| {
        let phases: Vec<_> = start.phases.iter().map(|phase| json!({"name": phase.name, "ms": ms(phase.microseconds)})).collect();
        json!({"id": start.id, "at": Time(start.at).to_string(), "warm": start.is_warm, "memory_mib": start.memory_mib, "vcpus": start.vcpus, "ms": ms(total(&start.phases)), "phases": phases})
    });
    let short = |id: &str| if id.len() == 64 { id.chars().take(12).collect() } else { id.to_owned() };
    let mut lines: Vec<_> = starts
        .iter()
        .map(|start| format!("{}  {}  {}", Time(start.at), short(&start.id), summary(start)))
        .collect();
    lines.extend(starts.is_empty().then(|| "No container has started since the Host Service did.".into()));
    arguments.print(data.collect(), lines)
}

pub async fn pool(config: &Config, arguments: Arguments) -> Result<()> {
    let pool = ask(WHO, connect(config).await?.get_pool(Empty {})).await?;
    let obstacle = Some(&pool.obstacle).filter(|obstacle| !obstacle.is_empty());
    let (mut classes, mut lines) = (Vec::new(), Vec::new());
    for class in &pool.classes {
        classes.push(json!({"memory_mib": class.memory_mib, "vcpus": class.vcpus, "vms": class.wanted, "ready": class.ready}));
        lines.push(format!(
            "{} MiB, {} vCPUs: {} of {} ready",
            class.memory_mib, class.vcpus, class.ready, class.wanted
        ));
    }
    lines.extend(classes.is_empty().then(|| {
        "There is no pool. To have one, add [[pool]] to the configuration, and restart the service.".into()
    }));
    lines.push(format!("Starts: {} warm, {} cold", pool.hits, pool.misses));
    lines.extend(obstacle.map(|obstacle| format!("It cannot be filled: {obstacle}")));
    arguments.print(
        json!({"classes": classes, "warm": pool.hits, "cold": pool.misses, "obstacle": obstacle}),
        lines,
    )
}

impl Arguments {
    pub fn print(&self, data: Value, lines: Vec<String>) -> Result<()> {
        match writeln!(io::stdout(), "{}", if self.json { format!("{data:#}") } else { lines.join("\n") }) {
            Err(e) if e.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.during("print"),
        }
    }
}

pub async fn connect(config: &Config) -> Result<SpeedClient<Channel>> {
    Host::Local(config.socket()).channel().await.map(SpeedClient::new)
}

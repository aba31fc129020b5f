//! `tcx top`.

use std::io::{self, Write};

use anyhow::Result;
use serde_json::{Value, json};
use tcx_client::Identity;
use tokio::io::{AsyncReadExt, Empty};

use crate::{
    console::{Choice, Console},
    table,
    target::Target,
};

const MAX_LISTING: u64 = 16 << 20;

#[derive(clap::Args)]
pub struct Command {
    #[arg(help = Target::HELP)]
    target: Target,
    #[command(flatten)]
    choice: Choice,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
}

pub async fn run(command: Command, identity: tcx_pki::Result<Identity>) -> Result<()> {
    let console = Console::open(&command.target, identity, &command.choice).await?;
    let (mut listing, (reader, writer)) = (Vec::new(), tokio::io::duplex(1 << 16));
    let read = async { Ok(reader.take(MAX_LISTING).read_to_end(&mut listing).await?) };
    tokio::try_join!(console.run(&["top"], None::<Empty>, writer), read)?;
    let listing = String::from_utf8_lossy(&listing);
    let rows = listing
        .lines()
        .filter_map(|line| line.split('\t').map(String::from).collect::<Vec<_>>().try_into().ok());
    if command.json {
        return Ok(writeln!(io::stdout(), "{:#}", rows.map(as_json).collect::<Value>())?);
    }
    Ok(table::write(
        io::stdout(),
        ["UID", "PID", "PPID", "STATE", "CPU-SECONDS", "RSS-KIB", "COMMAND"],
        rows,
    )?)
}

fn as_json([uid, pid, ppid, state, cpu, rss, command]: [String; 7]) -> Value {
    let [uid, pid, ppid, cpu, rss] =
        [uid, pid, ppid, cpu, rss].map(|cell| cell.parse::<serde_json::Number>().ok());
    json!({"uid": uid, "pid": pid, "ppid": ppid, "state": state, "cpu_seconds": cpu, "rss_kib": rss, "command": command})
}

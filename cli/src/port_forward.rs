//! `tcx port-forward`.

use std::{
    io::{self, Write},
    net::Ipv4Addr,
    num::NonZeroU16,
    str::FromStr,
    time::Duration,
};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tcx_client::{Agent, Identity, Lane};
use tcx_proto::agent::Open;
use tcx_transport::stream::Endpoint;
use tokio::{
    io::{copy_bidirectional_with_sizes, duplex, split},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use crate::{
    console::{Choice, Console},
    expected::Expected,
    target::Target,
};

const BUFFER: usize = 64 * 1024;
/// After a failure to accept, as for want of file descriptors.
const PAUSE: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(
    after_help = "It listens on 127.0.0.1, where every user of this machine can connect, until it is interrupted."
)]
pub struct Command {
    #[arg(help = Target::HELP)]
    target: Target,
    /// A TCP port here, and one of the container's loopback. With :REMOTE, any free port here
    #[arg(required = true, value_name = "[LOCAL:]REMOTE")]
    ports: Vec<Ports>,
    #[command(flatten)]
    expected: Expected,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Ports {
    local: u16,
    remote: u16,
}

impl FromStr for Ports {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (local, remote) = text.split_once(':').unwrap_or((text, text));
        let local = if local.is_empty() { Ok(0) } else { local.parse() };
        match (local, remote.parse::<NonZeroU16>()) {
            (Ok(local), Ok(remote)) => Ok(Self { local, remote: remote.get() }),
            _ => Err("write 8080:80, 80 or :80, with ports from 1 to 65535"),
        }
    }
}

pub async fn run(
    Command { target, ports, expected }: Command,
    identity: tcx_pki::Result<Identity>,
) -> Result<()> {
    let console = Console::open(&target, identity, &Choice { container: None, expected }).await?;
    let mut listeners = Vec::new();
    for Ports { local, remote } in ports {
        let taken = || format!("cannot listen on port {local}; choose another, or write :{remote} for any");
        listeners.push((TcpListener::bind((Ipv4Addr::LOCALHOST, local)).await.with_context(taken)?, remote));
    }
    for (listener, remote) in &listeners {
        writeln!(io::stdout(), "Forwarding from {} -> {remote}", listener.local_addr()?)?;
    }
    try_join_all(listeners.iter().map(|(listener, remote)| serve(&console.agent, listener, *remote))).await?;
    Ok(())
}

/// Ends only when the VM cannot be reached any more.
async fn serve(agent: &Agent, listener: &TcpListener, remote: u16) -> Result<()> {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((client, _)) => drop(connections.spawn(connect(agent.clone(), client, remote))),
                Err(error) => {
                    eprintln!("tcx: cannot accept a connection for port {remote}: {error}");
                    tokio::time::sleep(PAUSE).await;
                }
            },
            Some(ended) = connections.join_next() => ended?.context("the VM is gone, or cannot be reached")?,
        }
    }
}

async fn connect(agent: Agent, client: TcpStream, remote: u16) -> tcx_pki::Result<()> {
    let mut client = Client { socket: client, is_whole: false };
    match relay(agent.lane().await?, &mut client.socket, remote).await {
        Ok(()) => client.is_whole = true,
        // The client has hung up.
        Err(error) if error.is::<io::Error>() => {}
        Err(error) => eprintln!("tcx: port {remote}: {error}"),
    }
    Ok(())
}

/// Reset unless it ends whole, so that the host cannot make a cut-off answer look complete.
struct Client {
    socket: TcpStream,
    is_whole: bool,
}

impl Drop for Client {
    fn drop(&mut self) {
        if !self.is_whole {
            let _ = self.socket.set_zero_linger();
        }
    }
}

async fn relay(lane: Lane, client: &mut TcpStream, remote: u16) -> Result<()> {
    client.set_nodelay(true)?;
    let (mut near, far) = duplex(BUFFER);
    let (reader, writer) = split(far);
    let endpoint = Endpoint::new(reader, writer);
    tokio::try_join!(
        async { anyhow::Ok(lane.join(Open { forward: remote.into(), ..Open::default() }, &endpoint).await?) },
        async { Ok(copy_bidirectional_with_sizes(client, &mut near, BUFFER, BUFFER).await?) },
    )?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_written_as_for_kubectl() {
        for (text, local, remote) in [("80", 80, 80), ("8080:80", 8080, 80), (":80", 0, 80), ("0:80", 0, 80)]
        {
            assert_eq!(text.parse(), Ok(Ports { local, remote }));
        }
        for text in ["", "0", "80:", "80:0", "65536", "http", "0.0.0.0:80:80"] {
            assert!(text.parse::<Ports>().is_err(), "{text}");
        }
    }
}

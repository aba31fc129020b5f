//! `kubectl port-forward`. containerd dials the loopback of the pod's namespace on the host, and never
//! asks the shim, so every port of that loopback is redirected to one listener.

use std::{net::Ipv4Addr, process::Command, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use tcx_proto::{agent::Open, ports::POD_CONSOLE};
use tcx_transport::stream::Endpoint;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

use super::netlink::Namespace;
use crate::vm::Vm;

/// After a failure to accept, which is most likely for want of descriptors.
const PAUSE: Duration = Duration::from_millis(100);
const LINGER: Duration = Duration::from_secs(5);

pub async fn relay(vm: &Arc<Vm>, namespace: &Arc<Namespace>) -> Result<()> {
    let listener = namespace.inside(|| std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, POD_CONSOLE)))?;
    listener.set_nonblocking(true)?;
    let (listener, namespace) = (TcpListener::from_std(listener)?, namespace.clone());
    if let Err(error) = tokio::task::spawn_blocking(move || redirect(&namespace)).await? {
        tracing::warn!("`kubectl port-forward` will reach only the owner's console: {error:#}");
    }
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((connection, _)) => drop(connections.spawn(carry(vm.clone(), connection))),
                Err(_) => tokio::time::sleep(PAUSE).await,
            },
            Some(Ok(Err(error))) = connections.join_next() => tracing::warn!("port-forward: {error:#}"),
        }
    }
}

fn redirect(namespace: &Namespace) -> Result<()> {
    let rule = format!("--wait -t nat -A OUTPUT -d 127.0.0.1 -p tcp -j REDIRECT --to-ports {POD_CONSOLE}");
    let run = || Command::new("iptables").args(rule.split(' ')).output();
    let output = namespace.inside(run).context("cannot run iptables; install it")?;
    ensure!(output.status.success(), "iptables failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

async fn carry(vm: Arc<Vm>, mut connection: TcpStream) -> Result<()> {
    connection.set_nodelay(true)?;
    let port =
        rustix::net::sockopt::ip_original_dst(&connection).map_or(POD_CONSOLE, |address| address.port());
    if port == POD_CONSOLE {
        // Either end may just hang up.
        let _ = tokio::io::copy_bidirectional(&mut connection, &mut vm.dial_owners_port().await?).await;
        // Unread data would reset the connection, and kubectl then drops all its others.
        connection.shutdown().await?;
        let _ = tokio::time::timeout(LINGER, tokio::io::copy(&mut connection, &mut tokio::io::sink())).await;
        return Ok(());
    }
    vm.join_once(Open { forward: port.into(), ..Open::default() }, &Endpoint::socket(connection)).await
}

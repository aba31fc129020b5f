//! Probes of a wrapped port. The agent makes the granted request itself, and gives away only its status:
//! no byte of the prober's reaches the container.

use std::net::SocketAddr;

use tcx_pki::{Result, refusal};
use tcx_policy::network::{Headers, TCP_PROBE};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use super::{Channels, broken};

const MAX_HEAD: u64 = 8 * 1024;
const OK: u16 = 200;
const UNAVAILABLE: u16 = 503;

impl Channels {
    /// Anything else in the clear is dropped.
    pub(super) async fn answer_probe(&self, mut stream: TcpStream, to: SocketAddr) -> Result<()> {
        let need = if self.network.inbound.contains_key(&to.port()) { "`--wrap-out`" } else { "TLS" };
        let plain = || {
            refusal!(
                NotGranted,
                "plain traffic was dropped; its sender needs {need}, or this port a `--probe`"
            )
        };
        let probes = self.network.probes.get(&to.port()).ok_or_else(plain)?;
        let path = asked_path(&mut stream).await.ok_or_else(plain)?;
        let (path, headers) = probes.get_key_value(&path).ok_or_else(plain)?;
        let clients = self.clients.as_ref().filter(|_| self.network.tls.ports.contains(&to.port()));
        let status = match self.deliver(to).await {
            _ if clients.is_some_and(|own| !own.certificate.is_ready()) => UNAVAILABLE,
            Ok(_) if path == TCP_PROBE => OK,
            Ok(own) => ask(own, &request(to.port(), path, headers)).await.unwrap_or(UNAVAILABLE),
            Err(_) => UNAVAILABLE,
        };
        // A prober would follow a redirect, and counts any status below 400 as a success.
        let status = if status < 400 { OK } else { status };
        if let Some(own) = clients.filter(|_| status == OK) {
            own.certificate.passed_probe.notify_one();
        }
        let answer = format!("HTTP/1.1 {status} Probed\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
        stream.write_all(answer.as_bytes()).await.map_err(broken)
    }
}

/// Reads all of a GET request.
async fn asked_path(stream: &mut TcpStream) -> Option<String> {
    (stream.read_u8().await.ok()? == b'G').then_some(())?;
    let mut lines = BufReader::new(stream.take(MAX_HEAD)).lines();
    let first = lines.next_line().await.ok()??;
    let (path, _) = first.strip_prefix("ET ")?.split_once(" HTTP/1.")?;
    while !lines.next_line().await.ok()??.is_empty() {}
    Some(path.into())
}

fn request(port: u16, path: &str, headers: &Headers) -> String {
    let host = format!("localhost:{port}");
    let usual = [("Host", &*host), ("User-Agent", "tcx-probe"), ("Accept", "*/*"), ("Connection", "close")];
    let usual =
        usual.into_iter().filter(|(name, _)| !headers.iter().any(|(own, _)| own.eq_ignore_ascii_case(name)));
    let all = usual.chain(headers.iter().map(|(name, value)| (&**name, &**value)));
    format!(
        "GET {path} HTTP/1.1\r\n{}\r\n",
        all.map(|(name, value)| format!("{name}: {value}\r\n")).collect::<String>()
    )
}

async fn ask(mut own: TcpStream, request: &str) -> Option<u16> {
    own.write_all(request.as_bytes()).await.ok()?;
    let line = BufReader::new(own.take(MAX_HEAD)).lines().next_line().await.ok()??;
    line.strip_prefix("HTTP/1.")?.split(' ').nth(1)?.parse().ok().filter(|status| (200..600).contains(status))
}

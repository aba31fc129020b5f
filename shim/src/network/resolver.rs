//! Putting the guest's DNS queries to Docker's server, which listens only in the host-side namespace.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use tcx_proto::{
    agent::{DnsMessage, Open},
    dns::{DOCKER_RESOLVER, LONGEST, read_tcp, write_tcp},
};
use tcx_transport::stream::Endpoint;
use tokio::{
    io::{DuplexStream, ReadHalf},
    net::{TcpSocket, UdpSocket},
    sync::{Semaphore, mpsc},
};

use super::netlink::Namespace;
use crate::vm::Vm;

/// A query beyond these is dropped, as a busy server would drop it.
const MOST_AT_ONCE: usize = 128;
const PATIENCE: Duration = Duration::from_secs(15);

pub fn is_named_in(resolv_conf: &[u8]) -> bool {
    String::from_utf8_lossy(resolv_conf)
        .lines()
        .any(|line| line.split_whitespace().take(2).eq(["nameserver", &DOCKER_RESOLVER.0.to_string()]))
}

pub async fn relay(vm: &Vm, namespace: &Arc<Namespace>) -> Result<()> {
    let (ours, guests) = tokio::io::duplex(16 * 1024);
    let (reader, writer) = tokio::io::split(guests);
    let (endpoint, (queries, mut to_guest)) = (Endpoint::new(reader, writer), tokio::io::split(ours));
    let (answers, mut queue) = mpsc::channel::<DnsMessage>(1);
    let answer = async {
        while let Some(answer) = queue.recv().await {
            answer.write(&mut to_guest).await?;
        }
        Ok(())
    };
    tokio::select! {
        ended = vm.join(Open { resolver: true, ..Open::default() }, &endpoint) => ended,
        ended = take_queries(queries, namespace, answers) => Ok(ended?),
        ended = answer => ended,
    }
}

async fn take_queries(
    mut queries: ReadHalf<DuplexStream>,
    namespace: &Arc<Namespace>,
    answers: mpsc::Sender<DnsMessage>,
) -> io::Result<()> {
    let places = Arc::new(Semaphore::new(MOST_AT_ONCE));
    loop {
        let query = DnsMessage::read(&mut queries).await?;
        let Ok(place) = places.clone().try_acquire_owned() else { continue };
        let (namespace, answers) = (namespace.clone(), answers.clone());
        tokio::spawn(async move {
            // Without an answer, whoever asked times out.
            if let Ok(Ok(message)) = tokio::time::timeout(PATIENCE, ask(&namespace, &query)).await {
                let _ = answers.send(DnsMessage { message, ..query }).await;
            }
            drop(place);
        });
    }
}

async fn ask(namespace: &Namespace, query: &DnsMessage) -> Result<Vec<u8>> {
    let server = SocketAddr::from(DOCKER_RESOLVER);
    if query.over_tcp {
        let mut stream = namespace.inside(TcpSocket::new_v4)?.connect(server).await?;
        write_tcp(&mut stream, &query.message).await?;
        return Ok(read_tcp(&mut stream).await?);
    }
    let socket = namespace.inside(|| std::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)))?;
    socket.set_nonblocking(true)?;
    let socket = UdpSocket::from_std(socket)?;
    socket.connect(server).await?;
    socket.send(&query.message).await?;
    let mut answer = Vec::with_capacity(LONGEST);
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_nameserver_line_names_dockers_resolver() {
        assert!(is_named_in(b"search a\nnameserver  127.0.0.11\n"));
        assert!(!is_named_in(b"# nameserver 127.0.0.11\nnameserver 127.0.0.111\n"));
    }
}

//! Docker's DNS server, at its usual address: each query is passed to the host.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tcx_proto::{
    agent::DnsMessage,
    dns::{DOCKER_RESOLVER, LONGEST, read_tcp, write_tcp},
};
use tokio::{
    io::{DuplexStream, ReadHalf, WriteHalf},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::{Semaphore, mpsc, oneshot},
    time::timeout,
};

/// Of queries that await an answer, and of TCP clients. Beyond it, the oldest query is forgotten.
const MOST: usize = 128;
const TCP_PATIENCE: Duration = Duration::from_secs(30);

enum Asker {
    Udp(SocketAddr),
    Tcp(oneshot::Sender<Vec<u8>>),
}

struct Relay {
    udp: UdpSocket,
    queries: mpsc::Sender<(Asker, Vec<u8>)>,
    waiting: Mutex<BTreeMap<u64, Asker>>,
}

/// Listens, and gives the host's end of the relay.
pub async fn start() -> io::Result<DuplexStream> {
    let (udp, tcp) = (UdpSocket::bind(DOCKER_RESOLVER).await?, TcpListener::bind(DOCKER_RESOLVER).await?);
    // A container's own DNS server may then take every other address.
    rustix::net::sockopt::set_socket_reuseaddr(&udp, true)?;
    let (ours, hosts) = tokio::io::duplex(16 * 1024);
    let (answers, to_host) = tokio::io::split(ours);
    let (queries, queue) = mpsc::channel(8);
    let relay = Arc::new(Relay { udp, queries, waiting: Mutex::default() });
    tokio::spawn(async move {
        tokio::select! {
            _ = relay.listen_to_udp() => {}
            () = relay.clone().listen_to_tcp(tcp) => {}
            _ = relay.ask(queue, to_host) => {}
            _ = relay.answer(answers) => {}
        }
    });
    Ok(hosts)
}

impl Relay {
    async fn listen_to_udp(&self) -> Option<()> {
        let mut buffer = vec![0; LONGEST];
        loop {
            if let Ok((length, from)) = self.udp.recv_from(&mut buffer).await {
                self.queries.send((Asker::Udp(from), buffer[..length].into())).await.ok()?;
            }
        }
    }

    async fn listen_to_tcp(self: Arc<Self>, listener: TcpListener) {
        let places = Arc::new(Semaphore::new(MOST));
        while let Ok(place) = places.clone().acquire_owned().await {
            if let Ok((client, _)) = listener.accept().await {
                let relay = self.clone();
                tokio::spawn(async move { (relay.converse(client).await, place) });
            }
        }
    }

    async fn converse(&self, mut client: TcpStream) -> Option<()> {
        loop {
            let exchange = async {
                let (asker, answer) = oneshot::channel();
                self.queries.send((Asker::Tcp(asker), read_tcp(&mut client).await.ok()?)).await.ok()?;
                write_tcp(&mut client, &answer.await.ok()?).await.ok()
            };
            timeout(TCP_PATIENCE, exchange).await.ok()??;
        }
    }

    async fn ask(
        &self,
        mut queue: mpsc::Receiver<(Asker, Vec<u8>)>,
        mut host: WriteHalf<DuplexStream>,
    ) -> io::Result<()> {
        let mut number = 0;
        while let Some((asker, message)) = queue.recv().await {
            number += 1;
            let query = DnsMessage { number, over_tcp: matches!(asker, Asker::Tcp(_)), message };
            {
                let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
                waiting.insert(number, asker);
                if waiting.len() > MOST {
                    waiting.pop_first();
                }
            }
            query.write(&mut host).await?;
        }
        Ok(())
    }

    /// The host can send to no address but that of a query.
    async fn answer(&self, mut host: ReadHalf<DuplexStream>) -> io::Result<()> {
        loop {
            let DnsMessage { number, message, .. } = DnsMessage::read(&mut host).await?;
            let asker = self.waiting.lock().unwrap_or_else(PoisonError::into_inner).remove(&number);
            // Whoever asked may have given up.
            match asker {
                Some(Asker::Udp(address)) => drop(self.udp.send_to(&message, address).await),
                Some(Asker::Tcp(asker)) => drop(asker.send(message)),
                None => {}
            }
        }
    }
}

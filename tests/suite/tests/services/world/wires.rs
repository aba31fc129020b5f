//! In place of a sandbox's network: addresses of its own on this machine's loopback.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Mutex,
};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tcx_agent::Diverted;
use tcx_policy::network::Network;
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream, UnixListener};

pub struct Wires {
    id: [u8; 2],
    dir: TempDir,
    /// Where the network leads the agent's connections, whatever they are meant for.
    pub route: Mutex<Option<SocketAddr>>,
}

impl Default for Wires {
    fn default() -> Self {
        Self { id: tcx_pki::random(), dir: tempfile::tempdir().unwrap(), route: Mutex::default() }
    }
}

impl Wires {
    /// What others connect to.
    pub fn front(&self, port: u16) -> SocketAddr {
        self.at(1, port)
    }

    /// What the container connects to.
    pub fn exit(&self, port: u16) -> SocketAddr {
        self.at(2, port)
    }

    /// Where the container listens.
    pub fn app(&self, port: u16) -> SocketAddr {
        self.at(3, port)
    }

    /// What the sandbox is told that its address is.
    pub fn address(&self) -> [u8; 4] {
        [10, self.id[0], self.id[1], 1]
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("socket")
    }

    /// For one port each way.
    pub async fn divert(&self, network: &Network) -> Diverted {
        let port = |first: Option<&u16>| first.copied().unwrap_or(0);
        Diverted {
            inbound: self.listen(network.guarded().next().unwrap_or(0)),
            outbound: TcpListener::bind(self.exit(port(network.outbound.keys().next()))).await.unwrap(),
        }
    }

    pub fn listen(&self, port: u16) -> TcpListener {
        let listener = std::net::TcpListener::bind(self.front(port)).unwrap();
        listener.set_nonblocking(true).unwrap();
        TcpListener::from_std(listener).unwrap()
    }

    pub fn channel_socket(&self) -> UnixListener {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap();
        net::bind(&socket, &SocketAddrUnix::new(self.socket()).unwrap()).unwrap();
        net::listen(&socket, 8).unwrap();
        UnixListener::from_std(socket.into()).unwrap()
    }

    pub async fn dial(&self, to: SocketAddr) -> io::Result<TcpStream> {
        let SocketAddr::V4(to) = to else { panic!("{to}") };
        let [_, a, b, c] = to.ip().octets();
        let route = *self.route.lock().unwrap();
        TcpStream::connect(route.unwrap_or((Ipv4Addr::new(127, a, b, c), to.port()).into())).await
    }

    fn at(&self, last: u8, port: u16) -> SocketAddr {
        (Ipv4Addr::new(127, self.id[0], self.id[1], last), port).into()
    }
}

//! The agent's own sockets in the sandbox.

use std::{
    fs::{self, Permissions},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UnixListener};

use super::routing::{AGENTS_MARK, INNER_MARK};

const BACKLOG: u16 = 1024;
/// Where a wrapped connection comes from, as its server sees it.
const AGENT: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 6);

pub fn listen(at: SocketAddr) -> io::Result<TcpListener> {
    listen_on(socket_for(at)?, at)
}

/// For connections of either family that are meant for any address.
pub fn listen_for_others(port: u16, mark: u32) -> io::Result<TcpListener> {
    let at = (AGENT.to_ipv6_mapped(), port).into();
    let socket = marked(at, mark)?;
    set(&socket, libc::SOL_IP, libc::IP_TRANSPARENT, 1)?;
    listen_on(socket, at)
}

/// Past the rules for wrapped ports.
pub async fn dial(to: SocketAddr) -> io::Result<TcpStream> {
    marked(to, AGENTS_MARK)?.connect(to).await
}

/// To the container's own listener for `to`, which may be on the loopback alone.
pub async fn deliver(to: SocketAddr) -> io::Result<TcpStream> {
    let connect = async |ip: IpAddr| {
        let (socket, from) = (
            marked((ip, 0).into(), INNER_MARK)?,
            if ip.is_ipv4() { AGENT.into() } else { IpAddr::from(Ipv6Addr::LOCALHOST) },
        );
        socket.bind((from, 0).into())?;
        socket.connect((ip, to.port()).into()).await
    };
    let mut outcome = connect(Ipv4Addr::LOCALHOST.into()).await;
    for ip in [to.ip(), Ipv6Addr::LOCALHOST.into()] {
        if outcome.is_err() {
            outcome = connect(ip).await.or(outcome);
        }
    }
    outcome
}

/// For any user.
pub fn listen_at(path: &str, kind: SocketType) -> io::Result<UnixListener> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket: OwnedFd = socket_with(AddressFamily::UNIX, kind, flags, None)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    rustix::net::listen(&socket, BACKLOG.into())?;
    UnixListener::from_std(socket.into())
}

fn listen_on(socket: TcpSocket, at: SocketAddr) -> io::Result<TcpListener> {
    if at.is_ipv6() {
        rustix::net::sockopt::set_ipv6_v6only(&socket, false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(at)?;
    socket.listen(BACKLOG.into())
}

fn marked(to: SocketAddr, mark: u32) -> io::Result<TcpSocket> {
    let socket = socket_for(to)?;
    set(&socket, libc::SOL_SOCKET, libc::SO_MARK, mark).map(|()| socket)
}

fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }
}

fn set(socket: &TcpSocket, level: i32, option: i32, value: u32) -> io::Result<()> {
    // SAFETY: the kernel reads the four bytes of `value`, during the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const value).cast(), 4) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

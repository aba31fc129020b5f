//! Attested channels, for a program in a tcx container.
//!
//! The VM's agent holds the key and does the mutual TLS. It hands over a plain [`TcpStream`], which is
//! reset if the channel is cut off, and says who is at the other end.
//!
//! ```no_run
//! # fn main() -> std::io::Result<()> {
//! let listener = tcx_channel::listen("db", &["web", "bob/*"])?;
//! let (stream, peer) = listener.accept()?;
//! // In another container:
//! let (stream, peer) = tcx_channel::dial("alice/db")?;
//! # Ok(()) }
//! ```
#![forbid(unsafe_code)]

use std::{
    env,
    io::{self, ErrorKind, IoSliceMut},
    mem::MaybeUninit,
    net::{SocketAddr, TcpStream},
    os::fd::OwnedFd,
};

use rustix::{
    io::retry_on_intr,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendFlags, SocketAddrUnix,
        SocketFlags, SocketType,
    },
};
use serde::Deserialize;
use serde_json::{Value, json};

/// Unless `TCX_CHANNELS` names another.
pub const SOCKET: &str = "/run/tcx/channels.sock";
const MAX_MESSAGE: usize = 256 * 1024;

/// A VM that has been verified.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct Peer {
    /// The SPIFFE-style identity in its certificate.
    pub id: String,
    pub owner: String,
    pub names: Vec<String>,
    pub grant: String,
    pub images: Vec<String>,
    pub host: String,
    pub mode: String,
    /// In PEM.
    pub certificate: String,
}

/// The name is registered for as long as this lasts.
#[derive(Debug)]
pub struct Listener(OwnedFd);

#[derive(Clone, Debug, Default)]
pub struct Options<'a> {
    /// Who may connect: `NAME`, `*`, `grant:ID` or `image:ID`, after `OWNER/` if it is another's.
    /// If it is empty, any of this owner's VMs.
    pub allow: &'a [&'a str],
    /// The VM's TCP port, or zero for any.
    pub port: u16,
    /// Where other VMs reach that port, if not at the container's own addresses.
    pub address: Option<SocketAddr>,
}

#[derive(Deserialize)]
struct Answer {
    error: Option<Refusal>,
    peer: Option<Peer>,
    #[serde(default)]
    holders: Vec<Answer>,
}

#[derive(Deserialize)]
struct Refusal {
    code: String,
    message: String,
}

/// Takes channels under one of the grant's names, from those in `allow`: see [`Options::allow`].
pub fn listen(name: &str, allow: &[&str]) -> io::Result<Listener> {
    listen_with(name, &Options { allow, ..Options::default() })
}

pub fn listen_with(name: &str, Options { allow, port, address }: &Options<'_>) -> io::Result<Listener> {
    let agent =
        request(json!({"op": "listen", "name": name, "allow": allow, "port": port, "address": address}))?;
    receive(&agent).map(|_| Listener(agent))
}

/// Connects to `NAME` of this owner, or to `OWNER/NAME`.
pub fn dial(name: &str) -> io::Result<(TcpStream, Peer)> {
    dial_expecting(name, &[])
}

/// As [`dial`], to a VM that is also among `expected`, such as `grant:ID`.
pub fn dial_expecting(name: &str, expected: &[&str]) -> io::Result<(TcpStream, Peer)> {
    channel(&request(json!({"op": "dial", "name": name, "expect": expected}))?)
}

/// The VMs that listen under a name.
pub fn look_up(name: &str) -> io::Result<Vec<Peer>> {
    let (answer, _) = receive(&request(json!({"op": "lookup", "name": name}))?)?;
    Ok(answer.holders.into_iter().filter_map(|holder| holder.peer).collect())
}

impl Listener {
    pub fn accept(&self) -> io::Result<(TcpStream, Peer)> {
        channel(&self.0)
    }
}

fn request(mut request: Value) -> io::Result<OwnedFd> {
    let path = env::var("TCX_CHANNELS").unwrap_or_else(|_| SOCKET.into());
    let agent = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    net::connect(&agent, &SocketAddrUnix::new(&*path)?).map_err(|e| {
        let cure = "the container needs `tcx grant --channels`, or the annotation io.tcx.channels=true";
        io::Error::new(e.kind(), format!("cannot reach {path}: {e}; {cure}"))
    })?;
    request["version"] = 1.into();
    retry_on_intr(|| net::send(&agent, request.to_string().as_bytes(), SendFlags::NOSIGNAL))?;
    Ok(agent)
}

fn channel(agent: &OwnedFd) -> io::Result<(TcpStream, Peer)> {
    match receive(agent)? {
        (Answer { peer: Some(peer), .. }, Some(stream)) => Ok((stream.into(), peer)),
        _ => Err(io::Error::other("a channel was lost; this process may have too many open files")),
    }
}

fn receive(agent: &OwnedFd) -> io::Result<(Answer, Option<OwnedFd>)> {
    let (mut bytes, mut space) =
        (vec![0; MAX_MESSAGE], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        net::recvmsg(agent, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let answer: Answer = serde_json::from_slice(&bytes[..received.bytes])?;
    let Some(Refusal { code, message }) = &answer.error else { return Ok((answer, file)) };
    let kind = match code.as_str() {
        "not-found" => ErrorKind::NotFound,
        "name-taken" => ErrorKind::AddrInUse,
        "malformed" => ErrorKind::InvalidInput,
        "unavailable" => ErrorKind::ConnectionRefused,
        _ => ErrorKind::PermissionDenied,
    };
    Err(io::Error::new(kind, format!("{message} [{code}]")))
}

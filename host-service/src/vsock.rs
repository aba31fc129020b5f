//! Connections to and from one guest: through the kernel's vhost-vsock where the machine has
//! it, and otherwise through a vhost-user back end on Unix sockets.

mod drained;

use std::{
    fs::File,
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::lchown,
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tcx_pki::{Result, random, refusal};
use tcx_proto::ports::HostPort;
use tcx_transport::{CALL_TIMEOUT, Io, deadline};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
};
use tokio_vsock::{VMADDR_CID_ANY, VsockAddr, VsockListener, VsockStream};

use self::drained::Drained;
use crate::{error::During, host::private_directory, process::Launcher, socket, user::User};

const DEVICE: &str = "/dev/vhost-vsock";
/// `_IOW(0xAF, 0x60, u64)`, from `linux/vhost.h`.
const VHOST_VSOCK_SET_GUEST_CID: libc::Ioctl = 0x4008_af60;
/// The lowest CID of a guest. Each back end serves one guest, so all of theirs have it.
const FIRST_CID: u32 = 3;
/// The CIDs below this have host ports of their own.
const CID_LIMIT: u32 = 1 << 24;

const QEMU_SOCKET: &str = "vhost";
const GUEST_SOCKET: &str = "guest";

/// How many connections a guest may leave unanswered. More wait for those.
const MAX_UNANSWERED: usize = 32;

pub type Connection = Box<dyn Io>;

#[derive(Clone, Debug)]
pub enum Vsock {
    Kernel {
        cid: u32,
    },
    /// `dir` belongs to `user`, and lies where only the back end, which starts in it, can reach it.
    Backend {
        dir: PathBuf,
        user: User,
        unanswered: Unanswered,
    },
}

/// The places for one guest's connections that it has yet to answer.
#[derive(Clone, Debug)]
pub struct Unanswered(Arc<Semaphore>);

impl Default for Unanswered {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_UNANSWERED)))
    }
}

pub enum Listener {
    Kernel { listener: VsockListener, cid: u32 },
    Backend(UnixListener),
}

/// Claims a free CID from the kernel, for as long as the descriptor is open. `None` on a machine
/// without vhost-vsock.
pub fn claim_cid() -> Result<Option<(OwnedFd, u32)>> {
    if !Path::new(DEVICE).exists() {
        return Ok(None);
    }
    let device = File::options().read(true).write(true).open(DEVICE).during(format_args!("open {DEVICE}"))?;
    loop {
        let cid = FIRST_CID + u32::from_ne_bytes(random()) % (CID_LIMIT - FIRST_CID);
        let argument = u64::from(cid);
        // SAFETY: this request reads one u64, which outlives the call.
        if unsafe { libc::ioctl(device.as_raw_fd(), VHOST_VSOCK_SET_GUEST_CID, &raw const argument) } == 0 {
            return Ok(Some((device.into(), cid)));
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::AddrInUse {
            return Err(error).during("claim a vsock address");
        }
    }
}

/// Makes the back end's directory, and gives its command.
pub fn backend(program: &Path, dir: &Path, user: User) -> Result<Launcher> {
    private_directory(dir)?;
    let mut launcher = Launcher::new(program);
    lchown(dir, Some(user.uid), Some(user.gid))
        .and_then(|()| launcher.enter(dir))
        .during("give the vsock back end its directory")?;
    launcher.command.args([
        "--guest-cid",
        &FIRST_CID.to_string(),
        "--socket",
        QEMU_SOCKET,
        "--uds-path",
        GUEST_SOCKET,
    ]);
    Ok(launcher)
}

/// QEMU's connection to a back end that is starting. It gives no sign when it listens, so this tries until it does.
pub async fn connect_for_qemu(dir: &Path) -> Result<OwnedFd> {
    loop {
        match socket::connect(&dir.join(QEMU_SOCKET)).await {
            Err(e) if matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            result => {
                return result
                    .and_then(UnixStream::into_std)
                    .map(Into::into)
                    .during("reach the vsock back end");
            }
        }
    }
}

impl Vsock {
    pub async fn connect(&self, port: u32) -> Result<Connection> {
        let connect = async {
            io::Result::Ok(match self {
                Self::Kernel { cid } => loop {
                    match VsockStream::connect(VsockAddr::new(*cid, port)).await {
                        // The kernel waits two seconds, which a guest on a busy host can miss.
                        Err(e) if e.kind() == io::ErrorKind::TimedOut => {}
                        result => break Box::new(result?) as Connection,
                    }
                },
                Self::Backend { dir, user, unanswered } => {
                    let place = unanswered.0.clone().acquire_owned().await.map_err(io::Error::other)?;
                    let (dir, user) = (dir.clone(), *user);
                    // This goes on if the caller gives up: upstream's `vhost-device-vsock` 0.3 panics when a guest
                    // accepts a connection that the host has closed.
                    let handshake = tokio::spawn(async move {
                        let _place = place;
                        connect_through(&dir, user, port).await
                    });
                    Box::new(handshake.await??)
                }
            })
        };
        deadline(CALL_TIMEOUT, "the guest", async {
            connect.await.map_err(|e| refusal!(Unavailable, "the guest does not answer on vsock: {e}"))
        })
        .await
    }

    /// A listening socket, for [`Listener::new`] in this process or in another.
    pub fn bind(&self, port: HostPort) -> Result<OwnedFd> {
        let bind = || match self {
            Self::Kernel { cid } => {
                VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, port.number(*cid))).map(OwnedFd::from)
            }
            Self::Backend { dir, user, .. } => {
                let path = dir.join(format!("{GUEST_SOCKET}_{}", port.number(FIRST_CID)));
                let listener = socket::bind(&path)?;
                lchown(path, Some(user.uid), Some(user.gid)).map(|()| listener.into())
            }
        };
        bind().during("listen for the guest")
    }

    pub fn kernel_cid(&self) -> Option<u32> {
        match self {
            Self::Kernel { cid } => Some(*cid),
            Self::Backend { .. } => None,
        }
    }
}

impl Listener {
    pub fn new(socket: OwnedFd, kernel_cid: Option<u32>) -> Result<Self> {
        match kernel_cid {
            Some(cid) => Ok(Self::Kernel { listener: socket.into(), cid }),
            None => UnixListener::from_std(socket.into()).map(Self::Backend).during("listen for the guest"),
        }
    }

    /// The next connection from this listener's own guest.
    pub async fn accept(&self) -> Connection {
        loop {
            let accepted = match self {
                Self::Kernel { listener, cid } => match listener.accept().await {
                    Ok((_, peer)) if peer.cid() != *cid => continue,
                    result => result.map(|(stream, _)| Box::new(stream) as Connection),
                },
                Self::Backend(listener) => {
                    listener.accept().await.map(|(stream, _)| Box::new(Drained(stream)) as Connection)
                }
            };
            match accepted {
                Ok(connection) => return connection,
                Err(error) => crate::serve::pause_accepting(&error).await,
            }
        }
    }
}

async fn connect_through(dir: &Path, user: User, port: u32) -> io::Result<Drained> {
    const LONGEST_ANSWER: usize = "OK 4294967295\n".len();
    let mut stream = socket::connect(&dir.join(GUEST_SOCKET)).await?;
    // The back end could have put a link to a more privileged socket there.
    if stream.peer_cred()?.uid() != user.uid {
        return Err(io::Error::other("the socket is not the back end's"));
    }
    stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
    // Byte by byte, because the guest's data follows at once.
    let mut answer = Vec::new();
    while answer.last() != Some(&b'\n') && answer.len() < LONGEST_ANSWER {
        answer.push(stream.read_u8().await?);
    }
    if answer.starts_with(b"OK ") && answer.ends_with(b"\n") {
        Ok(Drained(stream))
    } else {
        Err(io::ErrorKind::ConnectionRefused.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn dial(answer: &'static [u8], uid: u32) -> Result<Connection> {
        let dir = tempfile::tempdir().unwrap();
        let listener = UnixListener::from_std(socket::bind(&dir.path().join(GUEST_SOCKET)).unwrap()).unwrap();
        tokio::spawn(async move {
            let mut stream = listener.accept().await.unwrap().0;
            let mut request = [0; 10];
            if stream.read_exact(&mut request).await.is_ok() && request == *b"CONNECT 7\n" {
                stream.write_all(answer).await.unwrap();
            }
        });
        Vsock::Backend {
            dir: dir.path().into(),
            user: User { uid, gid: 0 },
            unanswered: Unanswered::default(),
        }
        .connect(7)
        .await
    }

    #[tokio::test]
    async fn the_handshake_keeps_the_guests_first_bytes_and_accepts_nothing_else() {
        let uid = rustix::process::getuid().as_raw();
        let mut first = String::new();
        dial(b"OK 1073741824\nhello", uid).await.unwrap().read_to_string(&mut first).await.unwrap();
        assert_eq!(first, "hello");
        for answer in [&b""[..], b"NO\n", b"OK 11111111111111111111111111\n"] {
            assert!(dial(answer, uid).await.is_err());
        }
        assert!(dial(b"OK 1\n", uid + 1).await.is_err());
    }
}

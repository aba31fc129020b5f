//! The socket in the container. `docs/channels.md` gives its protocol.

use std::{
    io::{self, IoSlice},
    mem::MaybeUninit,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, PoisonError},
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde::Deserialize;
use serde_json::{Value, json};
use tcx_pki::{Name, Result, Workload, encoding::from_versioned, refusal, require};
use tcx_policy::network::{Pattern, Peers};
use tokio::{
    io::{AsyncReadExt, Interest},
    net::{TcpListener, TcpStream, UnixListener, UnixStream},
    sync::{OwnedSemaphorePermit, Semaphore},
    time::sleep,
};

use super::{ACCEPT_PAUSE, Channels, broken, in_time, names, next_connection, tuned};

const VERSION: u32 = 1;
const MAX_REQUEST: usize = 16 * 1024;
/// Listeners, and requests that are under way. More wait their turn.
const MAX_CLIENTS: usize = 256;
/// A third of a name's lease.
const RENEWAL: Duration = Duration::from_secs(10);

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "lowercase", deny_unknown_fields)]
#[allow(dead_code, reason = "the version is checked before the rest is read")]
enum Request {
    Listen { version: u32, name: Name, allow: Option<Peers>, port: Option<u16>, address: Option<SocketAddr> },
    Dial { version: u32, name: Pattern, expect: Option<Peers> },
    Lookup { version: u32, name: Pattern },
}

struct Listening {
    client: Arc<UnixStream>,
    name: Name,
    allowed: Peers,
}

impl Channels {
    pub(super) async fn serve_socket(self: Arc<Self>, listener: UnixListener) {
        let places = Arc::new(Semaphore::new(MAX_CLIENTS));
        while let Ok(place) = places.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((client, _)) => drop(tokio::spawn(self.clone().serve_client(client, place))),
                Err(_) => sleep(ACCEPT_PAUSE).await,
            }
        }
    }

    async fn serve_client(self: Arc<Self>, mut client: UnixStream, place: OwnedSemaphorePermit) {
        let mut bytes = Vec::with_capacity(MAX_REQUEST);
        let read = in_time("the request", async { client.read_buf(&mut bytes).await.map_err(broken) }).await;
        let client = Arc::new(client);
        let served = async {
            self.obey(read.and_then(|_| from_versioned(&bytes, "the request", VERSION))?, &client, place)
                .await
        };
        if let Err(refusal) = served.await {
            // The client may have gone.
            let _ =
                send(&client, &json!({"error": {"code": refusal.code, "message": refusal.message}}), None)
                    .await;
        }
    }

    async fn obey(
        self: &Arc<Self>,
        request: Request,
        client: &Arc<UnixStream>,
        place: OwnedSemaphorePermit,
    ) -> Result<()> {
        match request {
            Request::Listen { name, allow, port, address, .. } => {
                let allowed = allow.filter(|allow| !allow.is_empty()).map_or_else(|| "*".parse(), Ok)?;
                self.listen(
                    Arc::new(Listening { client: client.clone(), name, allowed }),
                    port.unwrap_or(0),
                    address,
                )
                .await
            }
            Request::Dial { name, expect, .. } => {
                let (owner, name) = self.name_in(&name)?;
                let at = format!("dial {owner}/{name}");
                let expect = expect.filter(|expect| !expect.is_empty());
                let link = in_time("the peer", self.dial(owner, name, expect.as_ref())).await;
                let link = link.inspect_err(|refusal| self.note(&at, "", refusal))?;
                let own = self.hand_over(client, &link.peer).await?;
                drop(place);
                self.carry(&at, link, own).await;
                Ok(())
            }
            Request::Lookup { name, .. } => {
                let (owner, name) = self.name_in(&name)?;
                let holders = in_time("the Deploy Service", self.look_up(owner, name)).await?;
                let describe =
                    |(peer, addresses): &(_, _)| json!({"peer": self.describe(peer), "addresses": addresses});
                send(client, &json!({"holders": holders.iter().map(describe).collect::<Value>()}), None).await
            }
        }
    }

    /// Until the client hangs up.
    async fn listen(
        self: &Arc<Self>,
        own: Arc<Listening>,
        port: u16,
        address: Option<SocketAddr>,
    ) -> Result<()> {
        let (name, held) = (&own.name, self.hold(&own.name)?);
        require!(
            !self.network.inbound.contains_key(&port),
            Malformed,
            "port {port} is wrapped; choose another"
        );
        require!(
            address.as_ref().is_none_or(|address| names::is_elsewhere(address) && port != 0),
            Malformed,
            "an address is where other VMs reach a fixed port of this one; give that port too, and no loopback address"
        );
        let listener = self.machine.listen((Ipv6Addr::UNSPECIFIED, port).into())?;
        let port = listener.local_addr().map_err(broken)?.port();
        let addresses = || {
            let known = self.addresses.lock().unwrap_or_else(PoisonError::into_inner);
            address.into_iter().chain(known.iter().map(|ip| SocketAddr::new(*ip, port))).collect::<Vec<_>>()
        };
        require!(!addresses().is_empty(), Unavailable, "the container has no address; put it on a network");
        in_time("the Deploy Service", self.register(name, addresses())).await?;

        let accept = async {
            send(&own.client, &json!({"listening": {"port": port}}), None).await?;
            while let Ok(stranger) = self.strangers.clone().acquire_owned().await {
                tokio::spawn(self.clone().take_call(own.clone(), next_connection(&listener).await, stranger));
            }
            Ok::<_, tcx_pki::Refusal>(())
        };
        let renew = async {
            loop {
                sleep(RENEWAL).await;
                if let Err(refusal) = self.register(name, addresses()).await {
                    self.note(&format!("listen {name}"), "", &refusal.context("cannot renew the name"));
                }
            }
        };
        tokio::select! { _ = accept => {}, () = renew => {}, () = hang_up(&own.client) => {} }
        drop((listener, held));
        // If this fails, its lease ends it.
        let _ = self.register(name, Vec::new()).await;
        Ok(())
    }

    async fn take_call(
        self: Arc<Self>,
        own: Arc<Listening>,
        stream: TcpStream,
        stranger: OwnedSemaphorePermit,
    ) {
        let Ok(from) = stream.peer_addr() else { return };
        let take = async {
            // A caller tries several addresses at once, and hangs up on all but one.
            if stream.peek(&mut [0]).await.unwrap_or(0) == 0 {
                return Ok(None);
            }
            let caller = self.admit(stream, &names::wanted(&own.name), &own.allowed).await?;
            let end = self.hand_over(&own.client, caller.peer()).await;
            self.answer(caller, end).await.map(Some)
        };
        let (taken, place) = (in_time("the caller", take).await, format!("listen {}", own.name));
        drop((stranger, own));
        match taken {
            Ok(Some((link, end))) => self.carry(&place, link, end).await,
            Ok(None) => {}
            Err(refusal) => self.note(&place, from.ip().to_canonical(), &refusal),
        }
    }

    /// Gives the client one end of a new connection, and returns the other.
    async fn hand_over(&self, client: &UnixStream, peer: &Workload) -> Result<TcpStream> {
        let (own, theirs) = loopback_pair().await.map_err(broken)?;
        send(client, &json!({"peer": self.describe(peer)}), Some(theirs)).await.map(|()| own)
    }

    fn name_in<'a>(&'a self, pattern: &'a Pattern) -> Result<(&'a Name, &'a Name)> {
        pattern
            .as_name(&self.owner)
            .ok_or_else(|| refusal!(Malformed, "{pattern} is not a name; write NAME or OWNER/NAME"))
    }

    fn describe(&self, Workload { vm, certificate, receipt, .. }: &Workload) -> Value {
        let lines: String = certificate.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
        json!({
            "id": vm.subject.uri(self.guest.domain.id()),
            "owner": receipt.owner, "names": receipt.names, "grant": receipt.grant, "images": receipt.images,
            "host": receipt.host, "mode": receipt.mode,
            "certificate": format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n"),
        })
    }
}

/// TCP, because a Unix socket cannot tell its reader that it was cut off.
async fn loopback_pair() -> io::Result<(TcpStream, OwnedFd)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let theirs = TcpStream::connect(listener.local_addr()?).await?.into_std()?;
    theirs.set_nonblocking(false)?;
    theirs.set_nodelay(true)?;
    loop {
        let (own, from) = listener.accept().await?;
        if from == theirs.local_addr()? {
            return Ok((tuned(own), theirs.into()));
        }
    }
}

async fn send(client: &UnixStream, message: &Value, file: Option<OwnedFd>) -> Result<()> {
    let (bytes, files): (_, Vec<_>) = (message.to_string(), file.iter().map(AsFd::as_fd).collect());
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&files));
        }
        Ok(sendmsg(client, &[IoSlice::new(bytes.as_bytes())], &mut control, SendFlags::NOSIGNAL)?)
    };
    let sent = client.async_io(Interest::WRITABLE, send).await;
    sent.map(drop).map_err(|e| refusal!(Unavailable, "the program in the container has gone: {e}"))
}

/// Returns when the client closes its end, or says anything more.
async fn hang_up(client: &UnixStream) {
    let _ = client.async_io(Interest::READABLE, || Ok(rustix::io::read(client, &mut [0])?)).await;
}

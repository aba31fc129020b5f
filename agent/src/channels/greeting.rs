//! The handshake between two agents, and each one's check of the other.

use tcx_pki::{Refusal, Result, Role, Workload, refusal, require};
use tcx_policy::network::Peers;
use tcx_proto::{Message, agent::Greeting, common::Version, required};
use tcx_transport::{Io, Session, tls};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Channels, Link, broken};

/// A receipt with 64 images.
const MAX_GREETING: u32 = 32 * 1024;

/// A caller that is verified and allowed, and awaits the answer.
pub struct Caller(Link);

impl Channels {
    /// `wanted` is what the listener must be, and `check` judges who it is.
    pub(super) async fn call(
        &self,
        stream: TcpStream,
        wanted: &str,
        check: impl Fn(&Workload) -> Result<()>,
    ) -> Result<Link> {
        let server =
            tls::Server { domain: self.guest.domain.id(), role: Role::Vm, now: Some(self.guest.clock.now()) };
        let connected = tls::connect(stream, server, Some(&self.guest.certified()?.0)).await;
        let tls::Connected { mut io, session, .. } =
            connected.map_err(|e| e.context("no VM of this domain answers there"))?;
        let certificate = first(io.get_ref().1.peer_certificates());
        self.send(&mut io, wanted, None).await?;
        let answer = receive(&mut io).await?;
        let peer = self.identify(&session, certificate, &answer).await?;
        check(&peer)?;
        match answer.refusal {
            Some(refusal) => Err(Refusal::from(refusal).context(format!("{peer} refused"))),
            None => Ok(Link { io: Box::new(io), peer }),
        }
    }

    /// `own` is what this listener is. A caller that is not `allowed` is told so.
    pub(super) async fn admit(&self, stream: TcpStream, own: &str, allowed: &Peers) -> Result<Caller> {
        let (mut io, session) =
            tls::accept(stream, &self.guest.certified()?.0, self.guest.clock.now()).await?;
        session.require(Role::Vm)?;
        let certificate = first(io.get_ref().1.peer_certificates());
        let greeting = receive(&mut io).await?;
        let judge = async {
            let peer = self.identify(&session, certificate, &greeting).await?;
            require!(
                allowed.has(&self.owner, &peer.receipt),
                NotGranted,
                "{peer} is not among those who may connect to {own}"
            );
            // The network could lead a connection that is meant for one port to another.
            require!(
                greeting.wanted == own,
                WrongHost,
                "{peer} reached {own}, and asked for {:.140}; if a Service or a published port changes the number, its rule needs PORT:THEIR-PORT",
                greeting.wanted.replace(char::is_control, "?")
            );
            Ok(peer)
        };
        match judge.await {
            Ok(peer) => Ok(Caller(Link { io: Box::new(io), peer })),
            Err(refusal) => Err(self.turn_away(io, refusal).await),
        }
    }

    /// Tells the caller whether its connection has found its `end` in the container.
    pub(super) async fn answer(
        &self,
        Caller(mut link): Caller,
        end: Result<TcpStream>,
    ) -> Result<(Link, TcpStream)> {
        match end {
            Ok(end) => match self.send(&mut link.io, "", None).await {
                Ok(()) => Ok((link, end)),
                Err(refusal) => {
                    super::reset(end);
                    Err(refusal)
                }
            },
            Err(refusal) => Err(self.turn_away(link.io, refusal).await),
        }
    }

    async fn turn_away(&self, mut io: impl Io, refusal: Refusal) -> Refusal {
        // The caller may have gone.
        let _ = self.send(&mut io, "", Some(refusal.clone())).await;
        refusal
    }

    async fn identify(
        &self,
        session: &Session,
        certificate: Vec<u8>,
        greeting: &Greeting,
    ) -> Result<Workload> {
        required(greeting.version.as_ref(), "version")?.agree()?;
        let vm = session.require(Role::Vm)?.clone();
        let peer = self.guest.domain.workload(vm, certificate, &greeting.receipt)?;
        self.standing.require(&self.guest, &peer).await.map(|()| peer)
    }

    async fn send(&self, io: &mut impl Io, wanted: &str, refusal: Option<Refusal>) -> Result<()> {
        let greeting = Greeting {
            version: Some(Version::ours()),
            receipt: self.receipt.clone(),
            wanted: wanted.into(),
            refusal: refusal.map(Into::into),
        };
        let bytes = greeting.encode_to_vec();
        io.write_all(&[&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()).await.map_err(broken)?;
        io.flush().await.map_err(broken)
    }
}

impl Caller {
    pub fn peer(&self) -> &Workload {
        &self.0.peer
    }
}

async fn receive(io: &mut impl Io) -> Result<Greeting> {
    let length = io.read_u32().await.map_err(broken)?;
    require!(length <= MAX_GREETING, Malformed, "the peer's greeting is too long");
    let mut bytes = vec![0; length as usize];
    io.read_exact(&mut bytes).await.map_err(broken)?;
    Greeting::decode(&bytes[..]).map_err(|_| refusal!(Malformed, "the peer's greeting is malformed"))
}

fn first(chain: Option<&[impl AsRef<[u8]>]>) -> Vec<u8> {
    chain.and_then(<[_]>::first).map(|certificate| certificate.as_ref().into()).unwrap_or_default()
}

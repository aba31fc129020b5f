//! Ending anyone's TLS for a program that speaks none, and giving evidence to whoever asks for it first.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use tcx_evidence::{Challenge, Served};
use tcx_pki::{Result, encoding::to_json, refusal};
use tcx_transport::{
    Io,
    tls::public::{ACME, EVIDENCE, Hello},
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, split},
    net::TcpStream,
    sync::{Semaphore, oneshot},
    time::timeout,
};

use super::{Channels, MAX_OPEN, broken, certificate::Certificate, in_time, reset, wrapped::TLS_HANDSHAKE};

const MAX_HANDSHAKES: usize = 256;
/// For a client whose program has hung up. So a program can shed those that only hold a place.
const LINGER: Duration = Duration::from_secs(5);

/// They have places of their own, and so can take none from the VM's peers.
pub struct Clients {
    pub certificate: Certificate,
    /// The oldest first. One ends when its sender goes.
    handshakes: Mutex<VecDeque<oneshot::Sender<()>>>,
    open: Semaphore,
}

impl Clients {
    pub fn new() -> Result<Self> {
        Ok(Self {
            certificate: Certificate::new()?,
            handshakes: Mutex::default(),
            open: Semaphore::new(MAX_OPEN),
        })
    }

    /// The oldest makes way, so that silent connections keep out no client and no probe.
    fn begin_handshake(&self) -> oneshot::Receiver<()> {
        let (mut handshakes, (place, displaced)) =
            (self.handshakes.lock().unwrap_or_else(PoisonError::into_inner), oneshot::channel());
        handshakes.retain(|place| !place.is_closed());
        if handshakes.len() == MAX_HANDSHAKES {
            handshakes.pop_front();
        }
        handshakes.push_back(place);
        displaced
    }
}

impl Channels {
    pub(super) async fn serve_anyone(
        &self,
        clients: &Clients,
        stream: TcpStream,
        to: SocketAddr,
    ) -> Result<()> {
        let ended = tokio::select! {
            ended = in_time("the client", self.end_tls(&clients.certificate, stream, to)) => ended?,
            _ = clients.begin_handshake() => return Err(refusal!(OverQuota, "{MAX_HANDSHAKES} later handshakes took its place")),
        };
        let Some(io) = ended else { return Ok(()) };
        let _place =
            clients.open.try_acquire().map_err(|_| refusal!(OverQuota, "the VM has {MAX_OPEN} clients"))?;
        let (mut own, _busy) = (in_time("the program", self.deliver(to)).await?, self.busy.subscribe());
        if relay(io, &mut own).await.is_err() {
            reset(own);
        }
        Ok(())
    }

    /// `None` if there is nothing more to do.
    async fn end_tls(
        &self,
        own: &Certificate,
        stream: TcpStream,
        to: SocketAddr,
    ) -> Result<Option<impl Io + use<>>> {
        let mut first = [0];
        if stream.peek(&mut first).await.unwrap_or(0) == 0 {
            return Ok(None);
        }
        if first != [TLS_HANDSHAKE] {
            return self.answer_probe(stream, to).await.map(|()| None);
        }
        let hello = Hello::read(stream).await?;
        if hello.offers(ACME) {
            let shown = self.challenge(own, hello.name()).await?;
            // The validator may have hung up already.
            let _ = hello.answer(shown, Some(ACME)).await?.0.shutdown().await;
            return Ok(None);
        }
        let protocol = hello.offers(EVIDENCE).then_some(EVIDENCE);
        let (mut io, session) = hello.answer(own.shown().await?, protocol).await?;
        if protocol.is_some() {
            let mut challenge = Challenge { nonce: [0; 32], session, served: own.key.id() };
            io.read_exact(&mut challenge.nonce).await.map_err(broken)?;
            let attestation = {
                let _turn = own.turn.lock().await;
                self.guest.attest(challenge.purpose()).await?
            };
            let answer = to_json(&Served::new(challenge, attestation))?;
            let length =
                u32::try_from(answer.len()).map_err(|_| refusal!(Internal, "the evidence is too long"))?;
            io.write_all(&[&length.to_be_bytes()[..], &answer].concat()).await.map_err(broken)?;
            io.flush().await.map_err(broken)?;
        }
        Ok(Some(io))
    }
}

async fn relay(client: impl Io, program: &mut TcpStream) -> io::Result<()> {
    let ((from_client, to_client), (from_program, to_program)) = (split(client), program.split());
    let (mut request, mut answer) =
        (pin!(pass(from_client, to_program)), pin!(pass(from_program, to_client)));
    tokio::select! {
        passed = &mut request => { passed?; answer.await }
        passed = &mut answer => { passed?; timeout(LINGER, request).await? }
    }
}

async fn pass(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    tokio::io::copy(&mut from, &mut to).await?;
    to.shutdown().await
}

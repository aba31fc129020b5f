//! Ending anyone's TLS for a program that speaks none, and giving evidence to whoever asks for it first.

use std::net::SocketAddr;

use tcx_evidence::{Challenge, Served};
use tcx_pki::{Result, encoding::to_json, refusal};
use tcx_transport::{
    Io,
    tls::public::{ACME, EVIDENCE, Hello},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Channels, broken, certificate::Certificate};

impl Channels {
    /// The client's side and the container's, or `None` if there is nothing more to do.
    pub(super) async fn end_tls(
        &self,
        own: &Certificate,
        stream: TcpStream,
        to: SocketAddr,
    ) -> Result<Option<(Box<dyn Io>, TcpStream)>> {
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
        Ok(Some((Box::new(io), self.deliver(to).await?)))
    }
}

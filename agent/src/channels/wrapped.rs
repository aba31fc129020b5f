//! Mutual TLS for programs that know nothing of it.

use std::{net::SocketAddr, sync::Arc};

use tcx_pki::{Result, Workload, refusal, require};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::OwnedSemaphorePermit,
};

use super::{Channels, Link, broken, in_time, next_connection, reset, tuned};

/// The first byte of every TLS connection.
pub(super) const TLS_HANDSHAKE: u8 = 0x16;

impl Channels {
    pub(super) async fn unwrap_inbound(self: Arc<Self>, listener: TcpListener) {
        while let Ok(stranger) = self.strangers.clone().acquire_owned().await {
            tokio::spawn(self.clone().inbound(next_connection(&listener).await, stranger));
        }
    }

    pub(super) async fn wrap_outbound(self: Arc<Self>, listener: TcpListener) {
        loop {
            tokio::spawn(self.clone().outbound(next_connection(&listener).await));
        }
    }

    async fn inbound(self: Arc<Self>, stream: TcpStream, stranger: OwnedSemaphorePermit) {
        let (Ok(to), Ok(from)) = (destination(&stream), stream.peer_addr()) else { return };
        let place = format!("in {}", to.port());
        if let Some(clients) = self.clients.as_ref().filter(|_| self.network.tls.ports.contains(&to.port())) {
            drop(stranger);
            let served = self.serve_anyone(clients, stream, to).await;
            return served.unwrap_or_else(|refusal| self.note(&place, from.ip().to_canonical(), &refusal));
        }
        let admitted = in_time("the caller", self.let_in(stream, to)).await;
        drop(stranger);
        match admitted {
            Ok(Some((link, own))) => self.carry(&place, link, own).await,
            Ok(None) => {}
            Err(refusal) => self.note(&place, from.ip().to_canonical(), &refusal),
        }
    }

    /// `None` if there is nothing more to do.
    async fn let_in(&self, stream: TcpStream, to: SocketAddr) -> Result<Option<(Link, TcpStream)>> {
        let allowed = self.network.inbound.get(&to.port()).ok_or_else(|| not_wrapped(to))?;
        let mut first = [0];
        if stream.peek(&mut first).await.unwrap_or(0) == 0 {
            return Ok(None);
        }
        if first != [TLS_HANDSHAKE] {
            return self.answer_probe(stream, to).await.map(|()| None);
        }
        let caller = self.admit(stream, &wanted(to.port()), allowed).await?;
        self.answer(caller, self.deliver(to).await).await.map(Some)
    }

    pub(super) async fn deliver(&self, to: SocketAddr) -> Result<TcpStream> {
        let own = self.machine.deliver(to).await.map(tuned);
        own.map_err(|e| refusal!(Unavailable, "nothing in the container listens on port {}: {e}", to.port()))
    }

    /// Nothing is read from the container until the peer is known.
    async fn outbound(self: Arc<Self>, own: TcpStream) {
        let Ok(to) = destination(&own) else { return };
        let (place, _busy) = (format!("out {}", to.port()), self.busy.subscribe());
        match in_time("the peer", self.reach(to)).await {
            Ok(link) => self.carry(&place, link, own).await,
            Err(refusal) => {
                self.note(&place, to.ip(), &refusal);
                reset(own);
            }
        }
    }

    async fn reach(&self, to: SocketAddr) -> Result<Link> {
        let rule = self.network.outbound.get(&to.port()).ok_or_else(|| not_wrapped(to))?;
        let is_expected = |peer: &Workload| {
            require!(
                rule.to.has(&self.owner, &peer.receipt),
                NotGranted,
                "{peer} answers there, and the rule expects {}",
                rule.to.describe(&self.owner)
            );
            Ok(())
        };
        self.call(tuned(self.machine.dial(to).await.map_err(broken)?), &wanted(rule.port), is_expected).await
    }
}

fn destination(diverted: &TcpStream) -> std::io::Result<SocketAddr> {
    let mut to = diverted.local_addr()?;
    to.set_ip(to.ip().to_canonical());
    Ok(to)
}

fn wanted(port: u16) -> String {
    format!("port/{port}")
}

fn not_wrapped(to: SocketAddr) -> tcx_pki::Refusal {
    refusal!(NotGranted, "port {} is the agent's own", to.port())
}

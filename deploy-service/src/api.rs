//! The service on the network.

mod calls;

use std::{sync::Arc, time::Duration};

use tcx_daemon::metrics::outcome;
use tcx_pki::{Code, Peer, Power, Refusal, Result, Role, refusal};
use tcx_proto::{
    Reply,
    deploy::{
        deploy_server::DeployServer, directory_server::DirectoryServer, members_server::MembersServer,
        oversight_server::OversightServer, vault_server::VaultServer, warrants_server::WarrantsServer,
    },
    reply,
};
use tcx_transport::{Server, Session, either, serve, serve_narrowly, tls};
use tokio::{net::TcpListener, sync::Semaphore};
use tonic::Request;

use crate::{
    Service,
    pace::{Caller, Pace},
};

const MAX_REQUEST: usize = 8 << 20;
/// As much as a Host Service takes from a guest.
const MAX_RELAYED: usize = 128 << 10;
/// Evidence with its certificates, or less.
const MAX_STRANGERS_REQUEST: usize = 512 << 10;

/// Connections that have shown no certificate. Members' have places of their own.
const MAX_STRANGERS: usize = 256;
const MAX_MEMBERS: usize = 4096;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
const STRANGER_TIMEOUT: Duration = Duration::from_secs(120);
/// How soon it notices that another process has changed the intermediates.
const FOLLOWING: Duration = Duration::from_secs(1);

impl Service {
    /// Serves for ever.
    pub async fn listen(self, listener: TcpListener) {
        let follow = async {
            loop {
                tokio::time::sleep(FOLLOWING).await;
                let service = self.clone();
                // Calls report a database that is away.
                let _ = tokio::task::spawn_blocking(move || service.follow_authority()).await;
            }
        };
        tokio::select! { () = self.accept_connections(listener) => {}, () = follow => {} }
    }

    async fn accept_connections(&self, listener: TcpListener) {
        let (strangers, members) =
            (Arc::new(Semaphore::new(MAX_STRANGERS)), Arc::new(Semaphore::new(MAX_MEMBERS)));
        let pace = Arc::new(Pace::new(self.calls_per_second));
        while let Ok(stranger) = strangers.clone().acquire_owned().await {
            let (stream, from) = match listener.accept().await {
                Ok((stream, from)) => (stream, from.ip()),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_secs(1)).await;
                    continue;
                }
            };
            let admitted = pace.admit(&Caller::new(None, from));
            self.calls.count(vec![("call", "connect".into()), outcome(&admitted)]);
            if admitted.is_err() {
                continue;
            }
            // Without it, calls are only slower.
            let _ = stream.set_nodelay(true);
            let (service, members, pace) = (self.clone(), members.clone(), pace.clone());
            tokio::spawn(async move {
                let authority = service.authority();
                let handshake = tls::accept(stream, &authority.service, service.now());
                let Ok(Ok((io, session))) = tokio::time::timeout(HANDSHAKE_TIMEOUT, handshake).await else {
                    return;
                };
                let api = Api { service, pace, caller: Caller::new(session.peer.as_ref(), from) };
                if session.peer.is_none() {
                    let serving = serve_narrowly(io, api.server(MAX_STRANGERS_REQUEST), Some(session));
                    let _ = tokio::time::timeout(STRANGER_TIMEOUT, serving).await;
                } else if let Ok(_member) = members.try_acquire() {
                    drop(stranger);
                    serve(io, api.server(MAX_REQUEST), Some(session)).await;
                }
            });
        }
    }

    /// The peer, which must have `role`, and is no owner's limited credential.
    pub(crate) fn caller<'a>(&self, session: &'a Session, role: Role) -> Result<&'a Peer> {
        self.member(session, role).and_then(|peer| peer.require_unlimited().map(|()| peer))
    }

    /// An owner, or a credential of its that has `power`.
    pub(crate) fn owner_with<'a>(&self, session: &'a Session, power: Power) -> Result<&'a Peer> {
        self.member(session, Role::Owner).and_then(|peer| peer.require(power).map(|()| peer))
    }

    /// With any credential. A connection can outlive its certificate.
    pub(crate) fn member<'a>(&self, session: &'a Session, role: Role) -> Result<&'a Peer> {
        let peer = session.require(role)?;
        peer.valid_at(self.now()).map(|()| peer)
    }
}

/// The service for one connection.
struct Api {
    service: Service,
    pace: Arc<Pace>,
    caller: Caller,
}

impl Api {
    fn server(self, max_request: usize) -> impl Server {
        let api = Arc::new(self);
        let warrants = WarrantsServer::from_arc(api.clone()).max_decoding_message_size(MAX_RELAYED);
        let rest = either(
            DirectoryServer::from_arc(api.clone()).max_decoding_message_size(MAX_RELAYED),
            either(
                OversightServer::from_arc(api.clone()).max_decoding_message_size(MAX_RELAYED),
                either(
                    VaultServer::from_arc(api.clone()).max_decoding_message_size(max_request),
                    either(
                        MembersServer::from_arc(api.clone()).max_decoding_message_size(MAX_RELAYED),
                        DeployServer::from_arc(api).max_decoding_message_size(max_request),
                    ),
                ),
            ),
        );
        either(warrants, rest)
    }

    /// For a caller whose certificate, if it has one, has not been retired.
    async fn run<Q: Send + 'static, A: Send + 'static>(
        &self,
        name: &str,
        request: Request<Q>,
        call: fn(&Service, &Session, Q) -> Result<A>,
    ) -> Reply<A> {
        self.run_for_any(name, request, move |service, session, request| {
            session.peer.as_ref().map(|peer| service.admit(peer)).transpose()?;
            call(service, session, request)
        })
        .await
    }

    /// Counts a call, and if its caller is not too quick, runs it where it may wait for the disk.
    async fn run_for_any<Q: Send + 'static, A: Send + 'static>(
        &self,
        name: &str,
        request: Request<Q>,
        call: impl FnOnce(&Service, &Session, Q) -> Result<A> + Send + 'static,
    ) -> Reply<A> {
        let (service, admitted) = (self.service.clone(), self.pace.admit(&self.caller));
        let answer = async {
            admitted.clone()?;
            let answer = tokio::task::spawn_blocking(move || {
                call(&service, &Session::of(&request)?, request.into_inner())
            });
            answer.await.unwrap_or_else(|_| Err(refusal!(Internal, "the Deploy Service lost the call")))
        };
        let answer = answer.await;
        self.service.calls.count(vec![("call", name.into()), outcome(&answer)]);
        // Guests try again only after this code, and one that gave up could not close its volume.
        reply(answer.map_err(|refusal| {
            if admitted.is_ok() { refusal } else { Refusal::new(Code::Unavailable, refusal.message) }
        }))
    }
}

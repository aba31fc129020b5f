//! The service on the network.

use std::{sync::Arc, time::Duration};

use tcx_daemon::metrics::outcome;
use tcx_pki::{Code, Digest, Peer, Refusal, Result, Role, refusal};
use tcx_proto::{
    Reply,
    common::{BindRequest, Binding, Chain, Empty, Nonce, Signed, Version, selector::Stored},
    deploy::{
        Announcement, AuditPage, AuditRequest, Delivery, DeliveryRequest, EnrolRequest, Enrolment, GrantId,
        GrantList, Holders, HostList, HostStates, HostStatesRequest, Item, ListGrantsRequest, NameQuery,
        Needs, PutGrantRequest, ReissueRequest, RootVmRequest, SecretId, SecretList, Volume, VolumeList,
        VolumeName, VolumeSize,
        deploy_server::{Deploy, DeployServer},
        directory_server::{Directory, DirectoryServer},
        members_server::{Members, MembersServer},
        oversight_server::{Oversight, OversightServer},
        vault_server::{Vault, VaultServer},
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

    /// The peer, which must have `role`. A connection can outlive its certificate.
    pub(crate) fn caller<'a>(&self, session: &'a Session, role: Role) -> Result<&'a Peer> {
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
        either(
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
        )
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

fn grant_id(id: Digest) -> GrantId {
    GrantId { id: id.to_string() }
}

#[tonic::async_trait]
impl Deploy for Api {
    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn time(&self, request: Request<Nonce>) -> Reply<Signed> {
        self.run("time", request, |service, _, Nonce { nonce }| service.signed_time(&nonce)).await
    }

    async fn references(&self, request: Request<Empty>) -> Reply<Signed> {
        self.run("references", request, |service, _, _| service.signed_references()).await
    }

    async fn root_vms(&self, request: Request<Empty>) -> Reply<Signed> {
        self.run("root_vms", request, |service, _, _| service.signed_root_vms()).await
    }

    async fn enrol(&self, request: Request<EnrolRequest>) -> Reply<Enrolment> {
        self.run("enrol", request, Service::enrol).await
    }

    async fn attest_root_vm(&self, request: Request<RootVmRequest>) -> Reply<Chain> {
        self.run("attest_root_vm", request, |service, session, request| {
            Ok(Chain { certificates: service.attest_root_vm(session, request)? })
        })
        .await
    }

    async fn bind(&self, request: Request<BindRequest>) -> Reply<Binding> {
        self.run("bind", request, Service::bind).await
    }

    async fn bind_again(&self, request: Request<BindRequest>) -> Reply<Binding> {
        self.run("bind_again", request, Service::bind_again).await
    }

    async fn foresee(&self, request: Request<Stored>) -> Reply<Needs> {
        self.run("foresee", request, Service::foresee).await
    }

    async fn announce(&self, request: Request<Announcement>) -> Reply<Empty> {
        self.run("announce", request, |service, session, announcement| {
            service.announce(session, announcement).map(|()| Empty {})
        })
        .await
    }

    async fn put_grant(&self, request: Request<PutGrantRequest>) -> Reply<GrantId> {
        self.run("put_grant", request, |service, session, grant| {
            service.put_grant(session, grant).map(grant_id)
        })
        .await
    }

    async fn renew_grant(&self, request: Request<Signed>) -> Reply<GrantId> {
        self.run("renew_grant", request, |service, session, grant| {
            service.renew_grant(session, &grant.envelope).map(grant_id)
        })
        .await
    }

    async fn revoke_grant(&self, request: Request<GrantId>) -> Reply<GrantId> {
        self.run("revoke_grant", request, |service, session, grant| {
            service.revoke_grant(session, &grant.id).map(grant_id)
        })
        .await
    }

    async fn list_grants(&self, request: Request<ListGrantsRequest>) -> Reply<GrantList> {
        self.run("list_grants", request, |service, session, request| service.list_grants(session, &request))
            .await
    }

    async fn list_hosts(&self, request: Request<Empty>) -> Reply<HostList> {
        self.run("list_hosts", request, |service, session, _| service.reachable_hosts(session)).await
    }
}

#[tonic::async_trait]
impl Directory for Api {
    async fn root_vms(&self, request: Request<Empty>) -> Reply<Signed> {
        Deploy::root_vms(self, request).await
    }

    async fn register(&self, request: Request<Signed>) -> Reply<Empty> {
        self.run("register", request, |service, session, signed| {
            service.register(session, signed.envelope).map(|()| Empty {})
        })
        .await
    }

    async fn look_up(&self, request: Request<NameQuery>) -> Reply<Holders> {
        self.run("look_up", request, Service::look_up).await
    }

    async fn references(&self, request: Request<Empty>) -> Reply<Signed> {
        Deploy::references(self, request).await
    }

    async fn deliver(&self, request: Request<DeliveryRequest>) -> Reply<Delivery> {
        self.run("deliver", request, Service::deliver).await
    }

    async fn use_volume(&self, request: Request<DeliveryRequest>) -> Reply<Delivery> {
        self.run("use_volume", request, Service::use_volume).await
    }
}

#[tonic::async_trait]
impl Vault for Api {
    async fn put_secret(&self, request: Request<Item>) -> Reply<Empty> {
        self.run("put_secret", request, |service, session, item| {
            service.put_secret(session, item).map(|()| Empty {})
        })
        .await
    }

    async fn list_secrets(&self, request: Request<Empty>) -> Reply<SecretList> {
        self.run("list_secrets", request, |service, session, _| service.list_secrets(session)).await
    }

    async fn remove_secret(&self, request: Request<SecretId>) -> Reply<Empty> {
        self.run("remove_secret", request, |service, session, id| {
            service.remove_secret(session, id).map(|()| Empty {})
        })
        .await
    }

    async fn create_volume(&self, request: Request<VolumeSize>) -> Reply<Volume> {
        self.run("create_volume", request, Service::create_volume).await
    }

    async fn list_volumes(&self, request: Request<Empty>) -> Reply<VolumeList> {
        self.run("list_volumes", request, |service, session, _| service.list_volumes(session)).await
    }

    async fn resize_volume(&self, request: Request<VolumeSize>) -> Reply<Volume> {
        self.run("resize_volume", request, Service::resize_volume).await
    }

    async fn accept_rollback(&self, request: Request<VolumeName>) -> Reply<Volume> {
        self.run("accept_rollback", request, |service, session, volume| {
            service.accept_rollback(session, &volume.name)
        })
        .await
    }

    async fn remove_volume(&self, request: Request<VolumeName>) -> Reply<Volume> {
        self.run("remove_volume", request, |service, session, volume| {
            service.remove_volume(session, &volume.name)
        })
        .await
    }
}

#[tonic::async_trait]
impl Oversight for Api {
    async fn audit(&self, request: Request<AuditRequest>) -> Reply<AuditPage> {
        self.run("audit", request, Service::audit_for_owner).await
    }

    async fn hosts(&self, request: Request<HostStatesRequest>) -> Reply<HostStates> {
        self.run("hosts", request, Service::hosts_for_owner).await
    }
}

#[tonic::async_trait]
impl Members for Api {
    async fn reissue(&self, request: Request<ReissueRequest>) -> Reply<Enrolment> {
        self.run_for_any("reissue", request, Service::reissue).await
    }
}

//! What a guest can ask of its host: the `GuestHost`, `Directory` and `Warrants` services, and the relay upstream.
//!
//! A guest may be hostile. Its connections and calls are counted, its messages are small, and its calls and
//! connections are paced, so that it can keep only itself waiting.

use std::{sync::Arc, time::Duration};

use tcx_client::Deploy;
use tcx_evidence::Platform;
use tcx_pki::{Digest, Document, Result, refusal, require, statements::Voucher};
use tcx_proto::{
    Reply,
    common::{Chain, Empty, Evidence, Nonce, Signed, Version},
    deploy::{
        AcmeChallenge, Delivery, DeliveryRequest, Holders, NameQuery, ServedName,
        directory_server::{Directory, DirectoryServer},
        warrants_server::{Warrants, WarrantsServer},
    },
    guest_host::{
        KeyId, LaunchData, Progress,
        guest_host_server::{GuestHost, GuestHostServer},
        progress::State,
    },
    ports::{self, HostPort},
    reply,
};
use tcx_transport::{deadline, either, serve_narrowly};
use tokio::{
    io::{copy, split},
    sync::Mutex,
    task::JoinSet,
    time::Instant,
};
use tonic::Request;

use crate::{
    domains::Membership,
    host::Host,
    vm::{Guest, Vm},
    vsock::{Connection, Listener},
};

const MAX_MESSAGE: usize = 128 * 1024;
/// More than a start needs, so that pacing never holds one up.
const BURST: u32 = 8;

#[derive(Clone, Copy)]
struct Limits {
    connections: usize,
    /// In the long run, the least time between two connections, and between two calls that cost something.
    interval: Duration,
}

const CONTAINER_VM: Limits = Limits { connections: 8, interval: Duration::from_millis(20) };
/// Each of these costs the Root VM memory, of which it has little for all the host's VMs.
const CONTAINER_VM_UPSTREAM: Limits = Limits { connections: 3, ..CONTAINER_VM };
/// It works for every container VM at once.
const ROOT_VM: Limits = Limits { connections: 256, interval: Duration::from_millis(1) };

/// Listens for the VM's guest, until `tasks` is shut down.
pub fn serve(host: &Arc<Host>, vm: &Arc<Vm>, tasks: &mut JoinSet<()>) -> Result<()> {
    let (vsock, guest) = (vm.vsock(), vm.record().guest);
    let (limits, upstream) =
        if guest == Guest::RootVm { (ROOT_VM, ROOT_VM) } else { (CONTAINER_VM, CONTAINER_VM_UPSTREAM) };
    let listen = |port| Listener::new(vsock.bind(port)?, vsock.kernel_cid());

    let domain = host.domains.of(&vm.record())?.clone();
    let service = Arc::new(Service {
        host: host.clone(),
        domain: domain.clone(),
        vm: vm.clone(),
        pace: Pace::new(limits.interval),
    });
    let server = either(
        DirectoryServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE),
        either(
            WarrantsServer::from_arc(service.clone()).max_decoding_message_size(MAX_MESSAGE),
            GuestHostServer::from_arc(service).max_decoding_message_size(MAX_MESSAGE),
        ),
    );
    tasks.spawn(accept(listen(HostPort::Service)?, limits, move |io| {
        serve_narrowly(io, server.clone(), None)
    }));

    let patience = host.config.boot_timeout;
    tasks.spawn(accept(listen(HostPort::Upstream)?, upstream, move |io| {
        relay(domain.clone(), guest, patience, io)
    }));
    Ok(())
}

async fn accept<F: Future<Output = ()> + Send + 'static>(
    listener: Listener,
    limits: Limits,
    mut handle: impl FnMut(Connection) -> F,
) {
    let (mut connections, pace) = (JoinSet::new(), Pace::new(limits.interval));
    loop {
        pace.wait().await;
        let connection = listener.accept().await;
        while connections.try_join_next().is_some() {}
        if connections.len() < limits.connections {
            connections.spawn(handle(connection));
        }
    }
}

async fn relay(domain: Arc<Membership>, guest: Guest, patience: Duration, io: Connection) {
    let upstream = async {
        match guest {
            Guest::Agent => domain.root_vm.vsock().await?.connect(ports::ROOT_VM).await,
            Guest::RootVm => Ok(Box::new(domain.deploy.dial().await?) as Connection),
        }
    };
    // The guest sees any failure as a closed connection, and reports it.
    if let Ok(upstream) = deadline(patience, "the next link of the chain", upstream).await {
        join(io, upstream).await;
    }
}

/// Copies both ways until either side ends. Nothing relayed uses a half-close, and a side that hangs
/// would never answer one.
async fn join(one: Connection, other: Connection) {
    let ((mut from_one, mut to_one), (mut from_other, mut to_other)) = (split(one), split(other));
    tokio::select! { _ = copy(&mut from_one, &mut to_other) => {}, _ = copy(&mut from_other, &mut to_one) => {} }
}

struct Service {
    host: Arc<Host>,
    domain: Arc<Membership>,
    vm: Arc<Vm>,
    pace: Pace,
}

#[tonic::async_trait]
impl GuestHost for Service {
    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn launch(&self, _: Request<Empty>) -> Reply<LaunchData> {
        let (root, is_for_pool) = (self.domain.credential.domain.der().into(), self.vm.record().is_in_pool());
        self.vm.laps.note("boot");
        let attached = if is_for_pool { self.vm.attach_for_rehearsal().await } else { Ok(()) };
        let grant = self.vm.record().pinned_grant.map(|id| id.0.into()).unwrap_or_default();
        reply(attached.map(|()| LaunchData { root, grant, is_for_pool }))
    }

    async fn time(&self, request: Request<Nonce>) -> Reply<Signed> {
        self.pace.wait().await;
        reply(self.domain.deploy.time(request.into_inner()).await)
    }

    async fn endorse(&self, request: Request<Evidence>) -> Reply<Evidence> {
        let (evidence, record) = (request.into_inner(), self.vm.record());
        if record.platform == Platform::Sim {
            return reply(Ok(evidence));
        }
        self.pace.wait().await;
        let may_have_owner = record.guest == Guest::Agent && record.ready;
        reply(
            async {
                Ok(self
                    .host
                    .collateral
                    .complete(evidence.try_into()?, self.domain.deploy.now(), may_have_owner)
                    .await?
                    .into())
            }
            .await,
        )
    }

    async fn vouch(&self, request: Request<KeyId>) -> Reply<Signed> {
        reply(
            voucher(self.vm.record().guest, &request.get_ref().id)
                .inspect(|voucher| self.domain.root_vm.note_key(voucher.root_vm))
                .and_then(|voucher| self.domain.credential.sign(&voucher))
                .map(|envelope| Signed { envelope }),
        )
    }

    async fn report(&self, request: Request<Progress>) -> Reply<Empty> {
        self.pace.wait().await;
        let outcome = match request.into_inner().state {
            Some(State::Ready(_)) => Ok(()),
            Some(State::Refused(refusal)) => Err(refusal.into()),
            None => return reply(Err(refusal!(Malformed, "the report has no state"))),
        };
        self.host.metrics.attested(self.vm.record().guest, &outcome);
        let recorded = self.vm.report(outcome);
        reply(recorded.map(|()| Empty {}))
    }
}

#[tonic::async_trait]
impl Directory for Service {
    async fn root_vms(&self, request: Request<Empty>) -> Reply<Signed> {
        self.relay(request, |mut deploy, empty| async move { deploy.directory.root_vms(empty).await }).await
    }

    async fn register(&self, request: Request<Signed>) -> Reply<Empty> {
        self.relay(request, |mut deploy, signed| async move { deploy.directory.register(signed).await }).await
    }

    async fn look_up(&self, request: Request<NameQuery>) -> Reply<Holders> {
        self.relay(request, |mut deploy, query| async move { deploy.directory.look_up(query).await }).await
    }

    async fn references(&self, request: Request<Empty>) -> Reply<Signed> {
        self.relay(request, |mut deploy, empty| async move { deploy.directory.references(empty).await }).await
    }

    async fn deliver(&self, request: Request<DeliveryRequest>) -> Reply<Delivery> {
        self.relay(request, |mut deploy, order| async move { deploy.directory.deliver(order).await }).await
    }

    async fn use_volume(&self, request: Request<DeliveryRequest>) -> Reply<Delivery> {
        self.relay(request, |mut deploy, order| async move { deploy.directory.use_volume(order).await }).await
    }
}

#[tonic::async_trait]
impl Warrants for Service {
    async fn clear(&self, request: Request<Signed>) -> Reply<Signed> {
        self.relay(request, |mut deploy, inquiry| async move { deploy.warrants.clear(inquiry).await }).await
    }

    async fn certify(&self, request: Request<Signed>) -> Reply<Chain> {
        self.relay(request, |mut deploy, order| async move { deploy.warrants.certify(order).await }).await
    }

    async fn challenge(&self, request: Request<ServedName>) -> Reply<AcmeChallenge> {
        self.relay(request, |mut deploy, name| async move { deploy.warrants.challenge(name).await }).await
    }
}

impl Service {
    async fn relay<Q: Clone, A, F: Future<Output = Reply<A>>>(
        &self,
        request: Request<Q>,
        call: impl Fn(Deploy, Q) -> F,
    ) -> Reply<A> {
        self.pace.wait().await;
        reply(self.domain.deploy.relay(request.into_inner(), call).await)
    }
}

fn voucher(guest: Guest, key: &[u8]) -> Result<Voucher> {
    require!(guest == Guest::RootVm, WrongRole, "the host vouches only for its Root VM");
    Ok(Voucher { version: Voucher::VERSION, root_vm: Digest::from_slice(key)? })
}

/// Lets callers through an interval apart, but for a [`BURST`] after a rest.
struct Pace {
    interval: Duration,
    next: Mutex<Instant>,
}

impl Pace {
    fn new(interval: Duration) -> Self {
        Self { interval, next: Mutex::new(Instant::now()) }
    }

    async fn wait(&self) {
        let mut next = self.next.lock().await;
        // Even a sleep of no length lasts until the timer's next tick.
        let wait = next.saturating_duration_since(Instant::now() + self.interval * BURST);
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        *next = Instant::now().max(*next) + self.interval;
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::socket;

    #[test]
    fn a_container_vm_gets_no_voucher() {
        assert!(voucher(Guest::RootVm, &[1; 32]).is_ok() && voucher(Guest::Agent, &[1; 32]).is_err());
    }

    #[tokio::test]
    async fn a_guest_gets_no_more_connections_than_its_limit_and_no_faster() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("port");
        let listener = Listener::new(socket::bind(&path).unwrap().into(), None).unwrap();
        let limits = Limits { connections: 2, interval: Duration::from_millis(20) };
        let started = Instant::now();
        tokio::spawn(accept(listener, limits, |mut io| async move {
            io.write_u8(1).await.unwrap();
            let _ = io.read_u8().await;
        }));

        let (mut held, mut served) = (Vec::new(), Vec::new());
        for _ in 0..BURST + 3 {
            let mut stream = socket::connect(&path).await.unwrap();
            served.push(stream.read_u8().await.is_ok());
            held.push(stream);
        }
        assert!(served[..2] == [true, true] && !served[2..].contains(&true));
        assert!(started.elapsed() >= limits.interval * 2);
    }

    #[tokio::test]
    async fn a_relay_ends_with_its_guest_although_the_other_side_hangs() {
        let ((mut guest, near), (far, mut hung)) = (tokio::io::duplex(64), tokio::io::duplex(64));
        guest.write_u8(7).await.unwrap();
        drop(guest);
        tokio::time::timeout(tcx_transport::CALL_TIMEOUT, join(Box::new(near), Box::new(far))).await.unwrap();
        assert_eq!(hung.read_u8().await.unwrap(), 7);
    }
}

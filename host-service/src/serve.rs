//! The service's start, its two listeners, and its end.

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use rustix::fs::FlockOperation;
use tcx_pki::{Name, Result, Role, refusal};
use tcx_transport::tls;
use tokio::{
    net::{TcpListener, TcpStream, UnixListener},
    signal::unix::{SignalKind, signal},
    sync::{OwnedSemaphorePermit, Semaphore},
};

use crate::{
    api::{Caller, Parts},
    config::Config,
    domains,
    error::During,
    host::{Host, private_directory},
    pool,
    process::Identity,
    root_vm, socket,
    vm::Vm,
};

/// Connections of each enrolled owner.
const MAX_PER_OWNER: usize = 512;
/// Connections that have proved nothing yet.
const MAX_STRANGERS: usize = 128;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves until SIGTERM or SIGINT. Container VMs run on after that, but for those of the pool.
pub async fn serve(config: Config) -> Result<()> {
    let host = Arc::new(Host::load(config)?);
    let config = &host.config;
    let _lock = lock_state(config)?;
    tcx_daemon::allow_many_files()?;
    let mut terminate = signal(SignalKind::terminate()).during("handle signals")?;
    let mut interrupt = signal(SignalKind::interrupt()).during("handle signals")?;

    pool::reserve(config)?;
    let parts = Parts::open(host.clone()).await?;
    let fleet = parts.fleet.clone();
    if let Some(address) = &config.listen {
        let listener = TcpListener::bind(address).await.during(format_args!("listen on {address}"))?;
        tokio::spawn(accept_owners(listener, parts.clone()));
    }
    if let Some(address) = &config.monitor {
        tcx_daemon::monitor::start(address, Arc::new(parts.clone())).await?;
    }
    let listener = listen_locally(config)?;
    tokio::spawn(accept_root(listener, parts));
    for domain in host.domains.all().iter().cloned() {
        let address = config.address.clone().unwrap_or_default();
        tokio::spawn(async move { domain.deploy.announce(&address).await });
    }
    for left in domains::directories(config).iter().filter(|dir| !domains::is_joined(dir)) {
        Vm::remove(&left.join("root-vm")).await;
    }
    tracing::info!(
        event = "serving",
        "serving {} on platform {}",
        config.socket().display(),
        host.processor.platform().describe()
    );
    let stopped = async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    };
    let stopped = stopped.shared();
    let root_vms =
        host.domains.all().iter().map(|domain| root_vm::keep_alive(&host, domain, stopped.clone()));
    tokio::select! {
        _ = join_all(root_vms) => fleet.pool.drop_all().await,
        never = pool::keep_full(&fleet) => match never {},
    }
    fs::remove_file(config.socket()).during("remove its socket")
}

/// After a failed `accept`, which means that descriptors or memory have run out.
pub async fn pause_accepting(error: &io::Error) {
    tracing::warn!("cannot accept a connection: {error}");
    tokio::time::sleep(Duration::from_secs(1)).await;
}

fn lock_state(config: &Config) -> Result<File> {
    let directory = File::open(&config.state_dir).during("open state_dir")?;
    rustix::fs::flock(&directory, FlockOperation::NonBlockingLockExclusive).map_err(|_| {
        refusal!(Unavailable, "another Host Service is using {}; stop it first", config.state_dir.display())
    })?;
    Ok(directory)
}

fn listen_locally(config: &Config) -> Result<UnixListener> {
    private_directory(&config.run_dir)?;
    let path = config.socket();
    let listen = || {
        let listener = socket::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        UnixListener::from_std(listener)
    };
    listen().during(format_args!("listen on {}", path.display()))
}

async fn accept_root(listener: UnixListener, parts: Parts) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let Some(peer) = stream.peer_cred().ok().filter(|peer| peer.uid() == 0) else { continue };
                let caller = Caller::Root(peer.pid().and_then(Identity::of));
                tokio::spawn(tcx_transport::serve(stream, parts.server(caller), None));
            }
            Err(error) => pause_accepting(&error).await,
        }
    }
}

/// By domain and owner.
type Places = Arc<Mutex<BTreeMap<(usize, Name), Arc<Semaphore>>>>;

async fn accept_owners(listener: TcpListener, parts: Parts) {
    let (strangers, owners) = (Arc::new(Semaphore::new(MAX_STRANGERS)), Places::default());
    while let Ok(slot) = strangers.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(serve_remote(stream, slot, owners.clone(), parts.clone()))),
            Err(error) => pause_accepting(&error).await,
        }
    }
}

async fn serve_remote(stream: TcpStream, stranger: OwnedSemaphorePermit, owners: Places, parts: Parts) {
    // Without it, calls are only slower.
    let _ = stream.set_nodelay(true);
    tcx_client::host::notice_silence(&stream);
    let domains = parts.host.domains.all();
    let credentials: Vec<_> =
        domains.iter().map(|domain| (&domain.credential, domain.deploy.now())).collect();
    let handshake = tls::accept_among(stream, &credentials);
    let Ok(Ok((io, session, index))) = tokio::time::timeout(STRANGER_TIMEOUT, handshake).await else {
        return;
    };
    let places = session.require(Role::Owner).map(|owner| {
        let mut owners = owners.lock().unwrap_or_else(PoisonError::into_inner);
        owners
            .entry((index, owner.subject.name.clone()))
            .or_insert_with(|| Arc::new(Semaphore::new(MAX_PER_OWNER)))
            .clone()
    });
    let serving =
        tcx_transport::serve(io, parts.server(Caller::Remote(session, domains[index].clone())), None);
    match places.map(Semaphore::try_acquire_owned) {
        Ok(Ok(_place)) => {
            drop(stranger);
            serving.await;
        }
        Ok(Err(_)) => {}
        // Long enough to be told why not.
        Err(_) => drop(tokio::time::timeout(STRANGER_TIMEOUT, serving).await),
    }
}

//! The service's start, its two listeners, and its end.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::PermissionsExt,
    sync::Arc,
    time::Duration,
};

use rustix::{
    fs::FlockOperation,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use tcx_pki::{Result, Role, refusal};
use tcx_transport::tls;
use tokio::{
    net::{TcpListener, TcpStream, UnixListener},
    signal::unix::{SignalKind, signal},
    sync::{OwnedSemaphorePermit, Semaphore},
};

use crate::{
    api::{self, Caller},
    config::Config,
    error::During,
    fleet::Fleet,
    host::{Host, private_directory},
    process::Identity,
    root_vm, socket,
};

/// Connections of enrolled owners.
const MAX_OWNERS: usize = 512;
/// Connections that have proved nothing yet.
const MAX_STRANGERS: usize = 128;
const STRANGER_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves until SIGTERM or SIGINT. Container VMs run on after that.
pub async fn serve(config: Config) -> Result<()> {
    let host = Arc::new(Host::load(config)?);
    let config = &host.config;
    let _lock = lock_state(config)?;
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
        .during("raise its limit on open files")?;
    let mut terminate = signal(SignalKind::terminate()).during("handle signals")?;
    let mut interrupt = signal(SignalKind::interrupt()).during("handle signals")?;

    let fleet = Fleet::open(host.clone()).await?;
    if let Some(address) = &config.listen {
        let listener = TcpListener::bind(address).await.during(format_args!("listen on {address}"))?;
        tokio::spawn(accept_owners(listener, host.clone(), fleet.clone()));
    }
    let listener = listen_locally(config)?;
    tokio::spawn(accept_root(listener, host.clone(), fleet));
    let announcer = host.clone();
    tokio::spawn(async move {
        announcer.deploy.announce(announcer.config.address.as_deref().unwrap_or_default()).await
    });

    tracing::info!(
        "serving {} on platform {}",
        config.socket().display(),
        host.processor.platform().describe()
    );
    root_vm::keep_alive(&host, async {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    })
    .await;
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

async fn accept_root(listener: UnixListener, host: Arc<Host>, fleet: Arc<Fleet>) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                let Some(peer) = stream.peer_cred().ok().filter(|peer| peer.uid() == 0) else { continue };
                let caller = Caller::Root(peer.pid().and_then(Identity::of));
                tokio::spawn(tcx_transport::serve(
                    stream,
                    api::server(host.clone(), fleet.clone(), caller),
                    None,
                ));
            }
            Err(error) => pause_accepting(&error).await,
        }
    }
}

async fn accept_owners(listener: TcpListener, host: Arc<Host>, fleet: Arc<Fleet>) {
    let (strangers, owners) = (Arc::new(Semaphore::new(MAX_STRANGERS)), Arc::new(Semaphore::new(MAX_OWNERS)));
    while let Ok(slot) = strangers.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(tokio::spawn(serve_remote(stream, slot, owners.clone(), host.clone(), fleet.clone())))
            }
            Err(error) => pause_accepting(&error).await,
        }
    }
}

async fn serve_remote(
    stream: TcpStream,
    stranger: OwnedSemaphorePermit,
    owners: Arc<Semaphore>,
    host: Arc<Host>,
    fleet: Arc<Fleet>,
) {
    // Without it, calls are only slower.
    let _ = stream.set_nodelay(true);
    let handshake = tls::accept(stream, &host.credential, host.deploy.now());
    let Ok(Ok((io, session))) = tokio::time::timeout(STRANGER_TIMEOUT, handshake).await else { return };
    let is_owner = session.require(Role::Owner).is_ok();
    let serving = tcx_transport::serve(io, api::server(host, fleet, Caller::Remote(session)), None);
    if !is_owner {
        // Long enough to be told why not.
        let _ = tokio::time::timeout(STRANGER_TIMEOUT, serving).await;
    } else if let Ok(_slot) = owners.try_acquire() {
        drop(stranger);
        serving.await;
    }
}

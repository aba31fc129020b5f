//! The commands with which containerd starts a shim, and cleans up after one.
//!
//! `containerd_shim::run` speaks only version 3 of the task API, which containerd 1.7 rejects.
//! Version 2 has the same messages, and every containerd accepts it.

mod orphan;

use std::{
    fs::{self, File},
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            fs::OpenOptionsExt,
            net::{UnixListener, UnixStream},
            process::CommandExt,
        },
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use containerd_shim::Flags;
use containerd_shim_protos::{
    api::DeleteResponse,
    protobuf::{Message, MessageField},
    shim_async::create_task,
    ttrpc::asynchronous::{Server, transport::Listener},
    types::introspection::RuntimeInfo,
};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    RUNTIME, config::Config, events::Events, image, process::KILLED, sandbox::Sandbox, service::Service,
    spec, vm,
};

pub const SERVE: &str = "serve";

const TASK_SERVICE: &str = "containerd.task.v2.Task";
/// containerd kills `delete` after five seconds.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// Starts the daemon, or finds the pod's, and prints its address. containerd reads until both outputs close.
pub fn start(flags: &Flags) -> Result<()> {
    if let Some(sandbox) = spec::sandbox_in(&fs::read("config.json").unwrap_or_default()) {
        let socket = socket_of(flags, &sandbox);
        UnixStream::connect(&socket).context("the pod's shim has ended; its sandbox must be made again")?;
        return announce(&socket);
    }
    let socket = socket_path(flags);
    ensure!(UnixStream::connect(&socket).is_err(), "container {} has a shim already", flags.id);
    remove_socket(&socket)?;
    fs::create_dir_all(socket.parent().unwrap_or(&socket))?;
    let listener =
        UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;

    // Neither a missing nor a stalled reader of the log may stop the shim.
    let log = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("log");
    Command::new(std::env::current_exe()?)
        .args(["-namespace", &flags.namespace, "-id", &flags.id, "-address", &flags.address, SERVE])
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::null())
        .stderr(log.map_or_else(|_| Stdio::null(), Stdio::from))
        .process_group(0)
        .spawn()
        .context("cannot start the shim's daemon")?;
    announce(&socket)
}

fn announce(socket: &Path) -> Result<()> {
    let address = format!("unix://{}", socket.display());
    fs::write("address", &address).context("cannot write the bundle's address file")?;
    print(serde_json::json!({ "version": 2, "address": address, "protocol": "ttrpc" }).to_string().as_bytes())
}

/// The daemon. Its standard input is the listening socket.
pub async fn serve(flags: &Flags) -> Result<()> {
    tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false).with_target(false).init();
    // Containers outlive containerd, even if what stops it signals its children too.
    let _ignored = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);

    let events = Events::start(
        std::env::var("TTRPC_ADDRESS").context("containerd did not set TTRPC_ADDRESS")?,
        flags.namespace.clone(),
    );
    let sandbox = Sandbox::new(vm::id(&flags.namespace, &flags.id), events.clone());
    let methods = create_task(Arc::new(Service(sandbox.clone()))).into_values();
    let mut server = Server::new()
        .add_listener(Listener::try_from(listener)?)
        .register_service(methods.map(|task| (TASK_SERVICE.into(), task)).collect());
    server.start().await?;

    let bundle = std::env::current_dir().context("cannot find the bundle")?;
    tokio::select! {
        () = sandbox.closed() => {}
        // The VM ends with this process, and containerd clears up as after any shim that died.
        () = orphan::removed(&bundle) => {
            remove_socket(&socket_path(flags))?;
            bail!("container {} has been removed, so its VM is ended", flags.id)
        }
    }
    events.flush().await;
    server.shutdown().await?;
    remove_socket(&socket_path(flags))
}

/// Removes what a shim may have left, however it ended. A pod's container has no socket or VM of its own.
pub async fn delete(flags: &Flags) -> Result<()> {
    let bundle = if flags.bundle.is_empty() { std::env::current_dir()? } else { flags.bundle.clone().into() };
    remove_socket(&socket_path(flags))?;
    image::unmount(&bundle)?;
    // A Host Service that is away or slow finds the shim gone, or the lease over, and ends the VM then.
    let release = async {
        let (host, id) = (vm::host_of(&Config::load()?, &bundle)?, vm::id(&flags.namespace, &flags.id));
        tokio::time::timeout(RELEASE_TIMEOUT, vm::release(&host, &id))
            .await
            .context("the VM is still ending")?
    };
    if let Err(error) = release.await {
        eprintln!("{RUNTIME}: {error:#}");
    }
    let exited_at = MessageField::some(SystemTime::now().into());
    print(&DeleteResponse { exit_status: KILLED, exited_at, ..Default::default() }.write_to_bytes()?)
}

pub fn info() -> Result<()> {
    print(&RuntimeInfo { name: RUNTIME.into(), ..Default::default() }.write_to_bytes()?)
}

fn socket_path(flags: &Flags) -> PathBuf {
    socket_of(flags, &flags.id)
}

fn socket_of(flags: &Flags, sandbox: &str) -> PathBuf {
    containerd_shim::socket_address(&flags.address, &flags.namespace, sandbox)
        .trim_start_matches("unix://")
        .into()
}

fn remove_socket(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(e) if e.kind() != io::ErrorKind::NotFound => {
            Err(e).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

fn print(answer: &[u8]) -> Result<()> {
    let mut stdout = io::stdout();
    stdout.write_all(answer).and_then(|()| stdout.flush()).context("cannot answer containerd")
}

//! The real machine: the guest's kernel, and crun.

mod cgroup;
mod copy;
mod crun;
mod disks;
mod dm;
mod filter;
mod layers;
mod lookup;
mod network;
mod pod;
mod process;
mod reaper;
mod rehearsal;
mod resolver;
mod rootfs;
mod routing;
mod scratch;
mod share;
mod sockets;
mod stdio;
mod volume;
mod writable;

use std::{
    fmt::Display,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{fd::OwnedFd, unix::fs::FileExt},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use rustix::{
    mount::{MountFlags, mount},
    net::SocketType,
    time::{ClockId, Timespec, clock_settime},
};
use tcx_pki::{Digest, Result, Secret, refusal};
use tcx_policy::{
    Plan, SANDBOX_FILES, SANDBOX_SOCKETS,
    network::{AGENT_PORTS, API_SOCKET_NAME, Network, SOCKET_NAME},
};
use tcx_proto::{agent::Configure, required};
use tcx_transport::{CALL_TIMEOUT, Io, deadline};
use tokio::{
    io::DuplexStream,
    net::{TcpListener, TcpStream, UnixListener},
    sync::Mutex,
};

use crate::{Diverted, Image, Machine, Pipes, Process, Volume, VolumeDisks};

const SANDBOX_DIR: &str = "/run/sandbox";

/// As Docker sets them in a container's network namespace.
const SYSCTLS: [(&str, &str); 2] =
    [("net/ipv4/ip_unprivileged_port_start", "0"), ("net/ipv4/ping_group_range", "0 2147483647")];

pub(crate) struct Linux {
    crun: crun::Crun,
    layers: Mutex<layers::Layers>,
    writable: OnceLock<Arc<writable::Writable>>,
    network: Mutex<Option<network::Network>>,
    /// Keeps the program that diverts connections attached.
    diversion: OnceLock<OwnedFd>,
    pod: pod::Pod,
    /// What the host last gave for each of the sandbox's files.
    files: Mutex<[Vec<u8>; 3]>,
    /// Containers are known to the kernel and to crun by number: the host chooses no path.
    created: AtomicU64,
    time_is_set: OnceLock<Result<()>>,
}

impl Linux {
    pub fn start() -> Result<Self> {
        let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("cgroup2", "/sys/fs/cgroup", "cgroup2", inert, c"nsdelegate").doing("mount cgroup2")?;
        mount("tmpfs", "/tmp", "tmpfs", inert, None).doing("mount /tmp")?;
        fs::create_dir_all(format!("{SANDBOX_DIR}/{SANDBOX_SOCKETS}"))
            .doing("make the sandbox's directory")?;
        for name in SANDBOX_FILES {
            fs::write(format!("{SANDBOX_DIR}/{name}"), "").doing("make the sandbox's files")?;
        }
        for (name, value) in SYSCTLS {
            fs::write(format!("/proc/sys/{name}"), value).doing(name)?;
        }
        crun::Crun::new().map(Self::with)
    }

    fn with(crun: crun::Crun) -> Self {
        Self {
            crun,
            layers: Default::default(),
            writable: OnceLock::new(),
            network: Mutex::default(),
            diversion: OnceLock::new(),
            pod: pod::Pod::default(),
            files: Mutex::default(),
            created: AtomicU64::new(0),
            time_is_set: Default::default(),
        }
    }

    fn writable(&self) -> Result<Arc<writable::Writable>> {
        required(self.writable.get(), "writable disk").cloned()
    }
}

#[async_trait]
impl Machine for Linux {
    /// Only the first time: a running container does not expect its clock to jump.
    fn set_time(&self, since_epoch: Duration) -> Result<()> {
        let set = || {
            clock_settime(ClockId::Realtime, Timespec::try_from(since_epoch).doing("read the time")?)
                .doing("set the clock")
        };
        self.time_is_set.get_or_init(set).clone()
    }

    async fn attach_writable(&self, lun: u32, size_mib: u32, earlier: Option<Secret>) -> Result<()> {
        let disk = disks::find(lun).await?;
        let writable = blocking(move || writable::Writable::open(&disk, size_mib, earlier.as_ref())).await?;
        self.writable.get_or_init(|| Arc::new(writable));
        Ok(())
    }

    async fn bound_writable(&self, room: u64) -> Result<()> {
        let writable = self.writable()?;
        blocking(move || writable.bound(room).doing("bound its writable disk")).await
    }

    async fn close_writable(&self, vm: Digest, secret: Secret) -> Result<()> {
        let writable = self.writable()?;
        blocking(move || writable.close(vm, &secret).doing("close its writable disk")).await
    }

    async fn check_volume(&self, given: VolumeDisks) -> Result<Box<dyn Volume>> {
        let (tags, data) = (disks::find(given.luns[0]).await?, disks::find(given.luns[1]).await?);
        Ok(Box::new(blocking(move || volume::Checked::new(given, [&tags, &data])).await?))
    }

    async fn configure(&self, configure: &Configure) -> Result<()> {
        let mut network = self.network.lock().await;
        let network = match &mut *network {
            Some(network) => network,
            none => {
                rustix::system::sethostname(configure.hostname.as_bytes()).doing("set the host name")?;
                none.insert(network::Network::new(configure.tunnelled).await?)
            }
        };
        let given = [&configure.resolv_conf, &configure.hosts, &configure.etc_hostname];
        for ((name, contents), last) in SANDBOX_FILES.iter().zip(given).zip(&mut *self.files.lock().await) {
            // The container's own edits last until the host's file changes.
            if last != contents {
                overwrite(&format!("{SANDBOX_DIR}/{name}"), contents).doing("write the sandbox's files")?;
                last.clone_from(contents);
            }
        }
        if let Some(IpAddr::V4(address)) = crate::configure::ip(&configure.host_address) {
            network.expose(address).await?;
        }
        network.apply(&configure.interfaces).await
    }

    async fn resolver(&self) -> Result<DuplexStream> {
        resolver::start().await.doing("listen for DNS queries")
    }

    async fn frames(&self) -> Result<DuplexStream> {
        let tap = self.network.lock().await.as_mut().and_then(|network| network.tap.take());
        tcx_tap::carry(required(tap, "tap")?).doing("carry its frames")
    }

    async fn divert(&self, rules: &Network) -> Result<Diverted> {
        let listen =
            |port, mark| sockets::listen_for_others(port, mark).doing("listen for wrapped connections");
        let diverted = Diverted {
            inbound: listen(AGENT_PORTS[0], 0)?,
            outbound: listen(AGENT_PORTS[1], routing::INNER_MARK)?,
        };
        let ports = [rules.guarded().collect(), rules.outbound.keys().copied().collect()];
        let link = lookup::attach([&diverted.inbound, &diverted.outbound], ports).doing("wrap its ports")?;
        self.diversion.get_or_init(|| link);
        required(self.network.lock().await.as_mut(), "network")?
            .divert(rules.outbound.keys().copied())
            .await?;
        Ok(diverted)
    }

    fn channel_socket(&self) -> Result<UnixListener> {
        sockets::listen_at(&format!("{SANDBOX_DIR}/{SANDBOX_SOCKETS}/{SOCKET_NAME}"), SocketType::SEQPACKET)
            .doing("make the socket for channels")
    }

    fn api_socket(&self) -> Result<UnixListener> {
        sockets::listen_at(&format!("{SANDBOX_DIR}/{SANDBOX_SOCKETS}/{API_SOCKET_NAME}"), SocketType::STREAM)
            .doing("make the socket for applications")
    }

    fn listen(&self, at: SocketAddr) -> Result<TcpListener> {
        sockets::listen(at).doing(&format!("listen on port {}", at.port()))
    }

    async fn dial(&self, to: SocketAddr) -> io::Result<TcpStream> {
        sockets::dial(to).await
    }

    async fn deliver(&self, to: SocketAddr) -> io::Result<TcpStream> {
        sockets::deliver(to).await
    }

    async fn connect(&self, port: u16) -> Result<Box<dyn Io>> {
        let addresses = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()]
            .map(|address| (address, port).into());
        let connect = async {
            let stream = TcpStream::connect::<&[_]>(&addresses).await;
            stream.map_err(|e| {
                refusal!(NotFound, "nothing in the VM listens on port {port} of its loopback: {e}")
            })
        };
        let stream = deadline(CALL_TIMEOUT, "the container to take a connection", connect).await?;
        stream.set_nodelay(true).doing("set up a connection")?;
        Ok(Box::new(stream))
    }

    async fn create(
        &self,
        image: Image<'_>,
        plan: &Plan,
        confide: bool,
    ) -> Result<(Box<dyn Process>, Pipes)> {
        let layers = self.layers.lock().await.open(&image).await?;
        let number = self.created.fetch_add(1, Ordering::Relaxed);
        let name = format!("container{number}");
        let cgroup = match plan.is_in_pod() {
            true => self.pod.cgroup(self.writable()?.bytes)?.child(&name),
            false => cgroup::Cgroup::new(&name),
        };
        let pids = if plan.shares_pids() { Some(self.pod.pids(&self.crun).await?) } else { None };
        let (own, Image { shares, fills, secrets, .. }) = (plan.clone(), image);
        let rootfs =
            blocking(move || rootfs::Rootfs::mount(number, &own, &layers, shares, [&secrets, &fills]))
                .await?;
        let (process, pipes) =
            process::Running::create(self.crun.clone(), (name, cgroup), rootfs, plan, pids, confide).await?;
        Ok((Box::new(process), pipes))
    }
}

/// A reader never finds the file empty, and so never asks the host's DNS server for `localhost`.
fn overwrite(path: &str, contents: &[u8]) -> io::Result<()> {
    let file = fs::File::options().write(true).open(path)?;
    file.write_all_at(contents, 0)?;
    file.set_len(contents.len() as u64)
}

/// The outcome of a call to the C library.
fn checked(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Turns the kernel's error into a refusal that names the step.
trait Doing<T> {
    fn doing(self, step: &str) -> Result<T>;
}

impl<T, E: Display> Doing<T> for Result<T, E> {
    fn doing(self, step: &str) -> Result<T> {
        self.map_err(|e| refusal!(GuestFailed, "the guest could not {step}: {e}"))
    }
}

/// Runs work that waits for a disk, which the host can stall, away from the agent's one thread.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.doing("finish its work")?
}

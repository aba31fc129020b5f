//! The real machine: the guest's kernel, and crun.

mod crun;
mod disks;
mod dm;
mod filter;
mod layers;
mod network;
mod process;
mod reaper;
mod rootfs;
mod stdio;
mod writable;

use std::{
    fmt::Display,
    fs,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use async_trait::async_trait;
use rustix::{
    mount::{MountFlags, mount},
    time::{ClockId, Timespec, clock_settime},
};
use tcx_pki::{Result, refusal};
use tcx_policy::{Plan, SANDBOX_FILES};
use tcx_proto::agent::Configure;

use crate::{Image, Machine, Pipes, Process};

const SANDBOX_DIR: &str = "/run/sandbox";

/// As Docker sets them in a container's network namespace.
const SYSCTLS: [(&str, &str); 2] =
    [("net/ipv4/ip_unprivileged_port_start", "0"), ("net/ipv4/ping_group_range", "0 2147483647")];

pub(crate) struct Linux {
    crun: crun::Crun,
    layers: tokio::sync::Mutex<layers::Layers>,
    /// Containers are known to the kernel and to crun by number: the host chooses no path.
    created: AtomicU64,
    time_is_set: std::sync::OnceLock<Result<()>>,
}

impl Linux {
    pub fn start() -> Result<Self> {
        let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        mount("cgroup2", "/sys/fs/cgroup", "cgroup2", inert, c"nsdelegate").doing("mount cgroup2")?;
        mount("tmpfs", "/tmp", "tmpfs", inert, None).doing("mount /tmp")?;
        fs::create_dir(SANDBOX_DIR).doing("make the sandbox's directory")?;
        for name in SANDBOX_FILES {
            fs::write(format!("{SANDBOX_DIR}/{name}"), "").doing("make the sandbox's files")?;
        }
        for (name, value) in SYSCTLS {
            fs::write(format!("/proc/sys/{name}"), value).doing(name)?;
        }
        Ok(Self {
            crun: crun::Crun::new()?,
            layers: Default::default(),
            created: AtomicU64::new(0),
            time_is_set: Default::default(),
        })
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

    async fn attach_writable(&self, lun: u32, size_mib: u32) -> Result<()> {
        let disk = disks::find(lun).await?;
        blocking(move || writable::mount(&disk, size_mib)).await
    }

    async fn configure(&self, configure: &Configure) -> Result<()> {
        rustix::system::sethostname(configure.hostname.as_bytes()).doing("set the host name")?;
        for (name, contents) in
            SANDBOX_FILES.iter().zip([&configure.resolv_conf, &configure.hosts, &configure.etc_hostname])
        {
            fs::write(format!("{SANDBOX_DIR}/{name}"), contents).doing("write the sandbox's files")?;
        }
        network::configure(configure.interface.as_ref()).await
    }

    async fn create(
        &self,
        image: Image<'_>,
        plan: &Plan,
        confide: bool,
    ) -> Result<(Box<dyn Process>, Pipes)> {
        let lower = self.layers.lock().await.open(&image).await?;
        let number = self.created.fetch_add(1, Ordering::Relaxed);
        let rootfs = blocking(move || rootfs::Rootfs::mount(number, &lower)).await?;
        let (process, pipes) =
            process::Running::create(self.crun.clone(), number, rootfs, plan, confide).await?;
        Ok((Box::new(process), pipes))
    }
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

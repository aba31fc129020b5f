//! A container under crun, and its processes.

use std::{
    collections::BTreeMap,
    fs,
    os::{fd::OwnedFd, unix::net::UnixListener},
    sync::Arc,
};

use async_trait::async_trait;
use rustix::{
    process::Pid,
    termios::{Winsize, tcsetwinsize},
};
use tcx_pki::{Result, refusal, require};
use tcx_policy::{Layout, Plan};
use tcx_proto::agent::{Fill, Limits, Usage};
use zeroize::Zeroizing;

use super::{
    Doing, SANDBOX_DIR, blocking,
    cgroup::Cgroup,
    crun::{Crun, OWN_PROGRAM, PASS_OWN_PROGRAM, silent},
    reaper::{Status, ended},
    rootfs::Rootfs,
    stdio,
};
use crate::{Pipes, Process};

pub struct Running {
    bundle: Bundle,
    /// Whether it is the one that the container ends with.
    is_first: bool,
    pid: Pid,
    status: Status,
    terminal: Option<OwnedFd>,
}

/// What exists of a container before its process does.
#[derive(Clone)]
struct Bundle {
    crun: Crun,
    name: String,
    cgroup: Cgroup,
    rootfs: Arc<Rootfs>,
    sysctls: BTreeMap<String, String>,
    confide: bool,
}

impl Running {
    pub async fn create(
        crun: Crun,
        (name, cgroup): (String, Cgroup),
        rootfs: Rootfs,
        plan: &Plan,
        pids: Option<&str>,
        confide: bool,
    ) -> Result<(Self, Pipes)> {
        let bundle =
            Bundle { crun, cgroup, name, sysctls: plan.sysctls().clone(), rootfs: Arc::new(rootfs), confide };
        let created = Self::create_in(bundle.clone(), plan, pids).await;
        if created.is_err() {
            let _ = bundle.remove().await;
        }
        created
    }

    async fn create_in(bundle: Bundle, plan: &Plan, pids: Option<&str>) -> Result<(Self, Pipes)> {
        bundle.write_spec(plan, pids).await?;
        let created = Self::spawn(bundle.clone(), &["create", "--no-new-keyring"], plan, true).await?;
        if pids.is_some() {
            // With no namespace of their own, its other processes would outlive the first.
            let (status, cgroup) = (created.0.status.clone(), bundle.cgroup.clone());
            tokio::spawn(async move {
                ended(status).await;
                cgroup.kill()
            });
        }
        bundle.cgroup.limit(&Limits::default()).map(|()| created)
    }

    /// Runs a command of crun's that leaves a process behind. One runs at a time, so they share their files.
    async fn spawn(bundle: Bundle, command: &[&str], plan: &Plan, is_first: bool) -> Result<(Self, Pipes)> {
        for file in ["pid", "console"] {
            let _ = fs::remove_file(format!("{}/{file}", bundle.rootfs.bundle));
        }
        let mut arguments = [command, &["--pid-file=pid"]].concat();
        let (terminal, pipes) = if plan.terminal {
            let console = UnixListener::bind(format!("{}/console", bundle.rootfs.bundle))
                .doing("make a console socket")?;
            arguments.push("--console-socket=console");
            bundle.crun(&arguments, silent()).await?;
            stdio::terminal(&console, plan.stdin)
                .map(|(terminal, pipes)| (Some(terminal), pipes))
                .doing("take the container's terminal")?
        } else {
            let (its_ends, pipes) = stdio::pipes(plan.stdin).doing("make the container's pipes")?;
            bundle.crun(&arguments, its_ends).await?;
            (None, pipes)
        };
        let pipes = if plan.shares.is_empty() {
            pipes
        } else {
            stdio::apart(pipes).doing("carry the container's pipes")?
        };
        let pid =
            fs::read_to_string(format!("{}/pid", bundle.rootfs.bundle)).doing("read the container's pid")?;
        let pid = pid
            .trim()
            .parse()
            .ok()
            .and_then(Pid::from_raw)
            .ok_or_else(|| refusal!(GuestFailed, "crun gave no pid"))?;
        Ok((Self { status: bundle.crun.reaper.watch(pid), bundle, is_first, pid, terminal }, pipes))
    }
}

#[async_trait]
impl Process for Running {
    async fn start(&self) -> Result<()> {
        // They are of the sandbox's namespaces, which are the agent's, and may be of an interface.
        for (name, value) in &self.bundle.sysctls {
            let set = fs::write(format!("/proc/sys/{}", name.replace('.', "/")), value);
            // Docker takes "no such file or directory" for a missing command.
            set.map_err(|e| e.kind()).doing(&if self.bundle.confide {
                format!("set {name}")
            } else {
                "set a sysctl".into()
            })?;
        }
        self.bundle.crun(&["start"], silent()).await
    }

    async fn wait(&self) -> u32 {
        ended(self.status.clone()).await
    }

    fn status(&self) -> Option<u32> {
        *self.status.borrow()
    }

    fn kill(&self, signal: u32, all: bool) -> Result<()> {
        require!(signal <= 64, Malformed, "there is no signal {signal}");
        if self.status().is_some() {
            return Ok(());
        }
        let mut pids = vec![self.pid.as_raw_pid()];
        if all && self.is_first {
            let members = self.bundle.cgroup.members()?.into_iter();
            pids.extend(members.filter(|pid| *pid > 1 && *pid != self.pid.as_raw_pid()));
        }
        for pid in pids {
            // SAFETY: kill(2) touches no memory. It fails only for a process that has just ended.
            unsafe { libc::kill(pid, signal.cast_signed()) };
        }
        Ok(())
    }

    fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        let terminal =
            self.terminal.as_ref().ok_or_else(|| refusal!(NotFound, "the container has no terminal"))?;
        tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
            .doing("resize the terminal")
    }

    async fn exec(&self, plan: &Plan, is_tool: bool) -> Result<(Box<dyn Process>, Pipes)> {
        require!(!plan.args.is_empty(), Malformed, "the process has no command");
        let (mut plan, mut command) = (plan.clone(), vec!["exec", "--detach", "--process=process.json"]);
        if is_tool {
            plan.args.insert(0, OWN_PROGRAM.into());
            command.push(PASS_OWN_PROGRAM);
        }
        let (rootfs, user) = (self.bundle.rootfs.clone(), plan.user.clone());
        let process = Zeroizing::new(plan.process(&blocking(move || rootfs.user(&user)).await?).to_string());
        fs::write(format!("{}/process.json", self.bundle.rootfs.bundle), &*process)
            .doing("write the process's spec")?;
        let (running, pipes) = Self::spawn(self.bundle.clone(), &command, &plan, false).await?;
        Ok((Box::new(running), pipes))
    }

    async fn freeze(&self, frozen: bool) -> Result<()> {
        self.bundle.cgroup.freeze(frozen).await
    }

    fn fill(&self, fill: &Fill) -> Result<()> {
        self.bundle.rootfs.fill(fill)
    }

    fn put_secrets(&self, secrets: &Fill) -> Result<()> {
        self.bundle.rootfs.put_secrets(secrets)
    }

    async fn message(&self) -> Vec<u8> {
        let rootfs = self.bundle.rootfs.clone();
        blocking(move || rootfs.message().doing("read the termination message")).await.unwrap_or_default()
    }

    fn limit(&self, limits: &Limits) -> Result<()> {
        self.bundle.cgroup.limit(limits)
    }

    fn usage(&self) -> Result<Usage> {
        self.bundle.cgroup.usage()
    }

    fn oom_kills(&self) -> u64 {
        self.bundle.cgroup.oom_kills()
    }

    fn was_starved(&self) -> bool {
        self.bundle.cgroup.was_starved()
    }

    async fn oom_kills_above(&self, seen: u64) -> Result<u64> {
        self.bundle.cgroup.oom_kills_above(seen).await
    }

    async fn delete(&self) -> Result<()> {
        self.kill(tcx_policy::signals::KILL, false)?;
        self.wait().await;
        if self.is_first { self.bundle.remove().await } else { Ok(()) }
    }
}

impl Bundle {
    async fn write_spec(&self, plan: &Plan, pids: Option<&str>) -> Result<()> {
        let (rootfs, user, working_dir, volumes) =
            (self.rootfs.clone(), plan.user.clone(), plan.working_dir.clone(), plan.volumes.clone());
        let (user, volumes) = blocking(move || {
            rootfs.directory(&working_dir)?;
            // A volume is the root's own directory, mounted again so that it stays writable.
            Ok((
                rootfs.user(&user)?,
                volumes.iter().map(|path| rootfs.directory(path)).collect::<Result<Vec<_>>>()?,
            ))
        })
        .await?;
        let layout = Layout {
            root: &self.rootfs.path,
            cgroup: &self.cgroup.path,
            sandbox_files: SANDBOX_DIR,
            volumes: &volumes,
            shares: &self.rootfs.shares,
            init: "/usr/bin/tini",
            pods: &self.rootfs.pods,
            pids,
        };
        let spec = Zeroizing::new(plan.spec(&user, &layout).to_string());
        fs::write(format!("{}/config.json", self.rootfs.bundle), &*spec).doing("write the container's spec")
    }

    async fn crun(&self, arguments: &[&str], stdio: [std::process::Stdio; 3]) -> Result<()> {
        let step = arguments.first().copied().unwrap_or_default();
        let arguments = [arguments, &[&self.name]].concat();
        self.crun
            .run(&self.rootfs.bundle, &arguments, stdio)
            .await
            .map_err(|failure| failure.refusal(step, self.confide))
    }

    async fn remove(&self) -> Result<()> {
        self.crun(&["delete", "--force"], silent()).await?;
        let rootfs = self.rootfs.clone();
        blocking(move || {
            rootfs.remove();
            Ok(())
        })
        .await
    }
}

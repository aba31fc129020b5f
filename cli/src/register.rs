//! `tcx register`: the runtime's place in the configuration of Docker and of containerd.

mod containerd;
mod docker;
#[cfg(test)]
mod tests;

use std::{
    fs,
    path::{Path, PathBuf},
    process,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, kill_process};

use crate::system;

const DOCKERS_FILE: &str = "/etc/docker/daemon.json";
const CONTAINERDS_FILE: &str = "/etc/containerd/config.toml";
/// It exists from a change of containerd's file until its restart, so that a run that was cut short is made good.
const RESTART_IS_DUE: &str = "/run/tcx-restart-containerd";

/// Those that write containerd's file from a template: its directory, and their units.
const DISTRIBUTIONS: [(&str, [&str; 2]); 2] = [
    ("/var/lib/rancher/k3s/agent/etc/containerd", ["k3s", "k3s-agent"]),
    ("/var/lib/rancher/rke2/agent/etc/containerd", ["rke2-server", "rke2-agent"]),
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Engine {
    Docker,
    Containerd,
}

#[derive(clap::Args, Default)]
pub struct Command {
    /// Take the runtime out again
    #[arg(long)]
    undo: bool,
    /// Leave the other as it is
    #[arg(long, value_name = "ENGINE")]
    only: Option<Engine>,
    /// containerd's file [default: that of k3s or RKE2, or /etc/containerd/config.toml]
    #[arg(long, value_name = "FILE")]
    containerd_config: Option<PathBuf>,
    /// A shell command that restarts containerd [default: systemctl, and only on a Kubernetes node]
    #[arg(long, value_name = "COMMAND")]
    restart: Option<String>,
}

impl Command {
    pub fn undoing() -> Self {
        Self { undo: true, ..Self::default() }
    }
}

/// A file, and what it is to hold. `None` is no file.
struct Change {
    path: PathBuf,
    before: Option<String>,
    after: Option<String>,
}

/// Every change, worked out before any is made.
pub struct Plan<'a> {
    command: &'a Command,
    docker: Option<Change>,
    /// With the units that may be running it.
    containerd: Option<(Change, &'static [&'static str])>,
}

pub fn run(command: &Command) -> Result<()> {
    system::require_root("register")?;
    let plan = Plan::new(command)?;
    ensure!(
        command.undo || !plan.is_empty(),
        "there is no Docker here, and no containerd that serves Kubernetes; install one, or name its file with --containerd-config"
    );
    plan.carry_out()
}

impl<'a> Plan<'a> {
    pub fn new(command: &'a Command) -> Result<Self> {
        let shim = (!command.undo).then(|| system::program("containerd-shim-tcx-v2", "tcx")).transpose()?;
        // The engines find it on their own PATH, if it is in one of these.
        let is_usual = |shim: &&Path| {
            ["/usr/bin", "/usr/local/bin"].iter().any(|dir| shim.parent() == Some(dir.as_ref()))
        };
        let shim = shim.as_deref().filter(|shim| !is_usual(shim)).map(|shim| shim.to_string_lossy());
        let wants = |engine| command.only.is_none_or(|only| only == engine);

        let has_docker = Path::new("/etc/docker").exists() || tcx_installed::program("dockerd").is_some();
        let docker = (wants(Engine::Docker) && has_docker).then(|| {
            Change::of(DOCKERS_FILE.into(), |text| match command.undo {
                true => text.map_or(Ok(None), docker::without),
                false => docker::with(text, shim.as_deref()).map(Some),
            })
        });
        let containerd = wants(Engine::Containerd).then(|| plan_containerd(command, shim.as_deref()));
        Ok(Self { command, docker: docker.transpose()?, containerd: containerd.transpose()?.flatten() })
    }

    pub fn is_empty(&self) -> bool {
        self.docker.is_none() && self.containerd.is_none()
    }

    pub fn carry_out(self) -> Result<()> {
        if let Some(change) = self.docker {
            change.make()?;
            reload_docker(!self.command.undo)?;
        }
        if let Some((change, units)) = self.containerd {
            if change.before != change.after {
                system::write(RESTART_IS_DUE.as_ref(), Some(""))?;
            }
            change.make()?;
            if Path::new(RESTART_IS_DUE).exists() {
                restart_containerd(self.command.restart.as_deref(), units)?;
                fs::remove_file(RESTART_IS_DUE)?;
            }
        }
        Ok(())
    }
}

impl Change {
    fn of(path: PathBuf, edit: impl FnOnce(Option<&str>) -> Result<Option<String>>) -> Result<Self> {
        let before = system::read(&path)?;
        let after = edit(before.as_deref());
        let after = after
            .with_context(|| format!("cannot edit {}; correct it, and run this again", path.display()))?;
        Ok(Self { path, before, after })
    }

    fn make(&self) -> Result<()> {
        if self.before != self.after {
            system::write(&self.path, self.after.as_deref())?;
            eprintln!("{} {}.", if self.after.is_some() { "Wrote" } else { "Removed" }, self.path.display());
        }
        Ok(())
    }
}

fn plan_containerd(
    command: &Command,
    shim: Option<&str>,
) -> Result<Option<(Change, &'static [&'static str])>> {
    let (mut path, mut rendered, mut units) = (PathBuf::from(CONTAINERDS_FILE), None, &["containerd"][..]);
    let found = DISTRIBUTIONS.iter().find(|(dir, _)| Path::new(dir).join("config.toml").exists());
    if let Some(chosen) = &command.containerd_config {
        path = std::path::absolute(chosen)?;
        ensure!(
            command.undo || path.exists(),
            "there is no {}; name the file that has containerd's CRI settings",
            path.display()
        );
    } else if let Some((dir, own_units)) = found {
        let text = system::read(&Path::new(dir).join("config.toml"))?.unwrap_or_default();
        let name =
            containerd::template_name(&text).with_context(|| format!("cannot read {dir}/config.toml"))?;
        (path, rendered, units) = (Path::new(dir).join(name), Some(text), own_units);
    } else if !path.exists() && !system::is_running("kubelet") {
        return Ok(None);
    }
    let change = Change::of(path, |text| match command.undo {
        true => text.map_or(Ok(None), containerd::without),
        false => containerd::with(text, rendered.as_deref(), shim),
    })?;
    Ok(Some((change, units)))
}

/// Its containers run on. One that is not running reads the file when it starts.
fn reload_docker(is_registered: bool) -> Result<()> {
    let Some(dockerd) = system::process_in("/run/docker.pid".as_ref(), "dockerd") else { return Ok(()) };
    let has_runtime = || {
        let ask = [
            "--host",
            "unix:///run/docker.sock",
            "info",
            "--format",
            "{{range $name, $_ := .Runtimes}}{{$name}} {{end}}",
        ];
        let names =
            system::run(process::Command::new("docker").args(ask).env_remove("DOCKER_CONTEXT")).ok()?;
        Some(names.split_whitespace().any(|name| name == "tcx"))
    };
    if has_runtime() != Some(is_registered) {
        kill_process(dockerd, Signal::HUP)
            .context("cannot make Docker read its configuration; restart it")?;
    }
    // Docker keeps a runtime whose entry has gone, if no other is left, until it restarts.
    for _ in 0..100 {
        if !is_registered || has_runtime() != Some(false) {
            return Ok(());
        }
        sleep(Duration::from_millis(100));
    }
    bail!(
        "Docker has not taken the runtime from {DOCKERS_FILE}; see its log, and whether it runs with another --config-file"
    )
}

fn restart_containerd(chosen: Option<&str>, units: &[&str]) -> Result<()> {
    if let Some(script) = chosen {
        return system::run(process::Command::new("/bin/sh").args(["-c", script])).map(drop);
    }
    // Only Kubernetes uses what was changed, and some packages of Docker end with containerd.
    if units == ["containerd"] && !system::is_running("kubelet") {
        return Ok(());
    }
    let systemctl =
        |verb: &str, unit: &str| system::run(process::Command::new("systemctl").args([verb, unit]));
    let unit = units.iter().find(|unit| systemctl("is-active", unit).is_ok()).with_context(|| {
        format!(
            "containerd must restart, and systemd is not running {}; say how with `tcx register --restart`",
            units.join(" or ")
        )
    })?;
    eprintln!("Restarting {unit}. Its containers run on.");
    systemctl("restart", unit).map(drop)
}

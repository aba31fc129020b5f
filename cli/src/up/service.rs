//! A daemon of this machine: under systemd where that runs, and otherwise in the background.

use std::{
    fs::{self, File},
    os::unix::{fs::OpenOptionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Signal, kill_process};

use crate::system;

const STARTING: Duration = Duration::from_secs(150);
const STOPPING: Duration = Duration::from_secs(60);

pub struct Service {
    name: &'static str,
    pub program: PathBuf,
}

impl Service {
    /// Its program, package and unit have this name.
    pub fn find(name: &'static str) -> Result<Self> {
        Ok(Self { name, program: system::program(name, name)? })
    }

    /// Unless it is running.
    pub fn start(&self) -> Result<()> {
        let name = self.name;
        if system::has_systemd() {
            return self.systemctl("enable");
        }
        if system::process_in(&self.pid_file(), name).is_none() {
            let log = File::options().create(true).append(true).mode(0o600).open(self.log());
            let log = log.with_context(|| format!("cannot write {}", self.log().display()))?;
            let mut command = Command::new(&self.program);
            command
                .arg("serve")
                .current_dir("/")
                .process_group(0)
                .stdin(Stdio::null())
                .stdout(log.try_clone()?)
                .stderr(log);
            let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
            system::write(&self.pid_file(), Some(&format!("{}\n", child.id())))?;
            eprintln!("Started {name}. There is no systemd here, so after a reboot run `tcx up` again.");
        }
        Ok(())
    }

    pub fn stop(&self) -> Result<()> {
        if system::has_systemd() {
            return self.systemctl("disable");
        }
        let Some(pid) = system::process_in(&self.pid_file(), self.name) else { return Ok(()) };
        kill_process(pid, Signal::TERM).with_context(|| format!("cannot stop {}", self.name))?;
        let began = Instant::now();
        while system::process_in(&self.pid_file(), self.name).is_some() {
            ensure!(began.elapsed() < STOPPING, "{} does not stop; see {}", self.name, self.log().display());
            sleep(Duration::from_millis(50));
        }
        Ok(fs::remove_file(self.pid_file())?)
    }

    /// Waits for as long as the service runs and `probe` gives only a reason to wait, which is its inner error.
    pub fn wait_until(&self, probe: impl Fn() -> Result<Result<()>>) -> Result<()> {
        let began = Instant::now();
        loop {
            let Err(reason) = probe().with_context(|| format!("{} is not ready", self.name))? else {
                return Ok(());
            };
            ensure!(self.is_running(), "{} has ended. Its log ends with:\n{}", self.name, self.last_words());
            ensure!(began.elapsed() < STARTING, "{} is not ready, and goes on trying: {reason}", self.name);
            sleep(Duration::from_millis(200));
        }
    }

    pub fn is_running(&self) -> bool {
        match system::has_systemd() {
            true => system::run(Command::new("systemctl").args(["is-active", self.name])).is_ok(),
            false => system::process_in(&self.pid_file(), self.name).is_some(),
        }
    }

    fn last_words(&self) -> String {
        let log = match system::has_systemd() {
            true => system::run(Command::new("journalctl").args([
                "--output=cat",
                "--lines=5",
                "--unit",
                self.name,
            ])),
            false => system::run(Command::new("tail").arg("-n5").arg(self.log())),
        };
        log.unwrap_or_else(|error| error.to_string()).trim().into()
    }

    fn systemctl(&self, verb: &str) -> Result<()> {
        system::run(Command::new("systemctl").args([verb, "--now", self.name])).map(drop)
    }

    fn pid_file(&self) -> PathBuf {
        Path::new("/run").join(format!("{}.pid", self.name))
    }

    fn log(&self) -> PathBuf {
        Path::new("/var/log").join(format!("{}.log", self.name))
    }
}

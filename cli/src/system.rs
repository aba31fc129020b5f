//! Changing this machine: its files, and through its programs.

use std::{
    fs::{self, Permissions},
    io::{ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// Also lets the services' accounts read what is made from now on.
pub fn require_root(command: &str) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "this changes the machine's services; run `sudo tcx {command}`"
    );
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    Ok(())
}

/// One of tcx's own programs, which comes in this Debian package.
pub fn program(name: &str, package: &str) -> Result<PathBuf> {
    tcx_installed::program(name).with_context(|| {
        format!("{name} is not installed; install the package {package}, or run `make install` in a clone")
    })
}

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Gives what it printed, or fails with what it complained of.
pub fn run(command: &mut Command) -> Result<String> {
    run_with(command, "")
}

/// The same, for a command that reads a short `input`, which may be a secret.
pub fn run_with(command: &mut Command, input: &str) -> Result<String> {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot run `{shown}`"))?;
    // One that has ended without reading will say why.
    let _ = child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    ensure!(output.status.success(), "`{shown}` failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(e) if e.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Replaces a file at once, behind any symbolic link and with its mode and owner. `None` removes it.
pub fn write(path: &Path, text: Option<&str>) -> Result<()> {
    let attempt = || {
        let Some(text) = text else { return fs::remove_file(path) };
        let path = path.canonicalize().unwrap_or_else(|_| path.into());
        let directory = path.parent().unwrap_or(Path::new("/"));
        fs::create_dir_all(directory)?;
        let (mut file, before) = (NamedTempFile::new_in(directory)?, path.metadata().ok());
        file.write_all(text.as_bytes())?;
        before
            .iter()
            .try_for_each(|before| fchown(file.as_file(), Some(before.uid()), Some(before.gid())))?;
        file.as_file()
            .set_permissions(before.map_or(Permissions::from_mode(0o644), |before| before.permissions()))?;
        file.as_file().sync_all()?;
        file.persist(&path).map(drop).map_err(|e| e.error)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// Whether the process has this name, and has not ended.
fn is_process(pid: i32, name: &str) -> bool {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.strip_prefix(&format!("{pid} ({name}) ")).is_some_and(|state| !state.starts_with('Z'))
}

/// The one of this name whose id is in `file`.
pub fn process_in(file: &Path, name: &str) -> Option<rustix::process::Pid> {
    let pid = fs::read_to_string(file).ok()?.trim().parse().ok().filter(|pid| is_process(*pid, name))?;
    rustix::process::Pid::from_raw(pid)
}

/// Not in a container, as the kubelets of kind and minikube are.
pub fn is_running(name: &str) -> bool {
    let namespace = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .any(|pid| is_process(pid, name) && namespace(pid) == namespace(1))
}

/// An account of `/etc/passwd`. A static executable cannot ask the name service.
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

impl Account {
    pub fn named(name: &str) -> Option<Self> {
        fs::read_to_string("/etc/passwd").ok()?.lines().find_map(|line| {
            match line.split(':').collect::<Vec<_>>()[..] {
                [found, _, uid, gid, _, home, ..] if found == name => {
                    Some(Self { uid: uid.parse().ok()?, gid: gid.parse().ok()?, home: home.into() })
                }
                _ => None,
            }
        })
    }
}

//! From the command line to the terms for one container.

use std::env;

use anyhow::{Context, Result, ensure};
use tcx_image::Location;
use tcx_pki::Digest;
use tcx_policy::{
    ContainerGrant, Share, Tmpfs, Ulimit, capabilities,
    secrets::{SecretFile, SecretName, Secrets},
    signals,
    volumes::{Mount, Mounts},
};

use super::secrets;

type Command = Vec<String>;

const CONTAINER: &str = "The container";
const SECRETS: &str = "Secrets, from `tcx secret set`";
pub const HOST: &str = "What the host may do";

#[derive(clap::Args)]
pub struct Request {
    /// A sealed image of yours, named as in `tcx image seal`
    #[arg(required = true, value_parser = parse_image)]
    image: Option<Location>,
    /// In place of the image's command
    #[arg(last = true)]
    args: Vec<String>,

    /// Set a variable; NAME alone takes its value from this environment
    #[arg(short, long, value_name = "NAME[=VALUE]", help_heading = CONTAINER)]
    env: Vec<String>,
    /// In place of the image's user
    #[arg(short, long, value_name = "USER[:GROUP]", help_heading = CONTAINER)]
    user: Option<String>,
    /// A further group
    #[arg(long, value_name = "GID", help_heading = CONTAINER)]
    group_add: Vec<u32>,
    /// In place of the image's working directory
    #[arg(short, long, value_name = "PATH", help_heading = CONTAINER)]
    workdir: Option<String>,
    /// Make the root read-only
    #[arg(long, help_heading = CONTAINER)]
    read_only: bool,
    /// Mount a volume from `tcx volume create`, with the options ro and accept-rollback; PATH alone is a directory that stays writable, and private to the VM
    #[arg(short, long, value_name = "[NAME:]PATH[:OPTIONS]", help_heading = CONTAINER)]
    volume: Vec<String>,
    /// A directory in the VM's memory, with options such as size=64m,mode=700,exec
    #[arg(long, value_name = "PATH[:OPTIONS]", value_parser = tmpfs, help_heading = CONTAINER)]
    tmpfs: Vec<(String, Tmpfs)>,
    /// The size of /dev/shm, in place of 64m
    #[arg(long, value_name = "SIZE", value_parser = Tmpfs::parse_size, help_heading = CONTAINER)]
    shm_size: Option<u64>,
    /// A resource limit; -1 is none
    #[arg(long, value_name = "NAME=SOFT[:HARD]", value_parser = Ulimit::parse, help_heading = CONTAINER)]
    ulimit: Vec<(String, Ulimit)>,
    /// Run an init as the first process, which passes signals on and collects orphans
    #[arg(long, help_heading = CONTAINER)]
    init: bool,
    /// A setting of the kernel's
    #[arg(long, value_name = "NAME=VALUE", value_parser = sysctl, help_heading = CONTAINER)]
    sysctl: Vec<(String, String)>,
    /// Add to Docker's default capabilities
    #[arg(long, value_name = "NAME", help_heading = CONTAINER)]
    cap_add: Vec<String>,
    /// Take from them, before any are added
    #[arg(long, value_name = "NAME", help_heading = CONTAINER)]
    cap_drop: Vec<String>,
    /// Disable setuid programs and file capabilities
    #[arg(long, help_heading = CONTAINER)]
    no_new_privileges: bool,

    /// Deliver this secret in memory, as /run/secrets/NAME or /run/secrets/FILE: root's, and by default of mode 444
    #[arg(long, value_name = "NAME[=FILE[:MODE[:GID]]]", value_parser = secrets::file, help_heading = SECRETS)]
    secret: Vec<(String, SecretFile)>,
    /// Deliver it as a variable, by default of the secret's name
    #[arg(long, value_name = "VARIABLE[=NAME]", value_parser = secrets::variable, help_heading = SECRETS)]
    secret_env: Vec<(String, SecretName)>,
    /// Put it in the place of each {{NAME}} in the arguments after `--`
    #[arg(long, value_name = "NAME", help_heading = SECRETS)]
    secret_arg: Vec<SecretName>,

    /// Write to standard input, with `docker run -i`
    #[arg(short = 'i', long, help_heading = HOST)]
    stdin: bool,
    /// Ask for a terminal, with `docker run -t`
    #[arg(short, long, help_heading = HOST)]
    tty: bool,
    /// Send this signal, besides the stop signal and SIGKILL
    #[arg(long, value_parser = signals::parse, help_heading = HOST)]
    signal: Vec<u32>,
    /// Run this command, such as a health check, and learn only its status: a JSON array, or a line for /bin/sh -c
    #[arg(long, value_name = "COMMAND", value_parser = command, help_heading = HOST)]
    exec: Vec<Command>,
    /// Mount its own files here, with `docker run -v`: read-only unless `rw`; with `trusted`, their programs run and their links are followed
    #[arg(long, value_name = "PATH[:OPTIONS]", value_parser = Share::parse, help_heading = HOST)]
    share: Vec<(String, Share)>,
    /// Choose this variable's value
    #[arg(long, value_name = "NAME", help_heading = HOST)]
    host_env: Vec<String>,
}

fn parse_image(text: &str) -> Result<Location> {
    ensure!(
        !super::pods::is_manifest(text.as_ref()),
        "that is a file of Kubernetes objects; put -f before it"
    );
    text.parse()
}

impl Request {
    pub fn location(&self) -> Result<&Location> {
        self.image.as_ref().context("name the sealed image to grant")
    }

    pub fn container(&self, image: Digest) -> Result<ContainerGrant> {
        let mut granted = capabilities::default_set();
        // As in Docker, `--cap-add ALL --cap-drop X` leaves out X.
        let (all, named): (Vec<_>, Vec<_>) =
            self.cap_add.iter().partition(|name| name.eq_ignore_ascii_case("all"));
        for (names, add) in [(all, true), (self.cap_drop.iter().collect(), false), (named, true)] {
            for name in names {
                let set = capabilities::parse(name)?;
                granted = if add { &granted | &set } else { &granted - &set };
            }
        }
        // As in Docker, zero is the default.
        let shm = self
            .shm_size
            .filter(|&size| size != 0)
            .map(|size| (Tmpfs::SHM_PATH.to_owned(), Tmpfs::shm(size)));
        let (volumes, persistent) = volumes(&self.volume)?;
        Ok(ContainerGrant {
            capabilities: granted,
            args: self.args.clone(),
            env: self.env.iter().map(|variable| with_value(variable)).collect::<Result<_>>()?,
            host_env: self.host_env.iter().cloned().collect(),
            user: self.user.clone(),
            groups: self.group_add.clone(),
            working_dir: self.workdir.clone(),
            volumes,
            persistent,
            read_only: self.read_only,
            no_new_privileges: self.no_new_privileges,
            stdin: self.stdin,
            terminal: self.tty,
            signals: self.signal.iter().copied().collect(),
            exec: self.exec.iter().cloned().collect(),
            tmpfs: shm.into_iter().chain(self.tmpfs.iter().cloned()).collect(),
            ulimits: self.ulimit.iter().cloned().collect(),
            init: self.init,
            sysctls: self.sysctl.iter().cloned().collect(),
            shares: self.share.iter().cloned().collect(),
            secrets: Secrets {
                variables: secrets::distinct(&self.secret_env)?,
                args: self.secret_arg.iter().cloned().collect(),
                files: secrets::distinct(&self.secret)?,
            },
            ..ContainerGrant::new(image)
        })
    }
}

fn tmpfs(text: &str) -> Result<(String, Tmpfs)> {
    let (path, options) = text.split_once(':').unwrap_or((text, ""));
    Ok((path.trim_end_matches('/').into(), options.parse()?))
}

fn sysctl(text: &str) -> Result<(String, String)> {
    let (name, value) = text.split_once('=').context("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

/// In a Dockerfile's two forms.
fn command(text: &str) -> Result<Command> {
    let command = if text.trim_start().starts_with("[\"") {
        serde_json::from_str(text).context("it begins as a JSON array of strings, and is not one")?
    } else {
        vec!["/bin/sh".into(), "-c".into(), text.into()]
    };
    Ok(command)
}

fn with_value(variable: &str) -> Result<String> {
    if variable.contains('=') {
        return Ok(variable.into());
    }
    let value = env::var(variable).ok().with_context(|| {
        format!("--env {variable} has no value; write {variable}=VALUE, or export {variable}")
    })?;
    Ok(format!("{variable}={value}"))
}

/// The private directories, and the persistent volumes.
fn volumes(given: &[String]) -> Result<(Vec<String>, Mounts)> {
    let ((named, private), mut mounts) = (
        given.iter().cloned().partition::<Vec<_>, _>(|text| text.contains(':') || !text.starts_with('/')),
        Mounts::new(),
    );
    for text in named {
        ensure!(
            !text.starts_with(['/', '.']),
            "--volume {text}: a grant cannot name the host's files; give only the path in the container, or use --share PATH to let the host mount its files there"
        );
        Mount::add(&mut mounts, &text).with_context(|| format!("--volume {text}"))?;
    }
    Ok((private, mounts))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn container(line: &str) -> Result<ContainerGrant> {
        #[derive(Parser)]
        struct Line {
            #[command(flatten)]
            request: Request,
        }
        Line::try_parse_from(format!("grant app {line}").split_whitespace())?
            .request
            .container(Digest([0; 32]))
    }

    #[test]
    fn by_default_the_host_gets_nothing() {
        assert_eq!(container("").unwrap(), ContainerGrant::new(Digest([0; 32])));
    }

    #[test]
    fn capabilities_combine_as_in_docker() {
        let has = |line, name: &str| container(line).unwrap().capabilities.contains(name);
        assert_eq!(
            container("--cap-add chown --cap-drop ALL").unwrap().capabilities,
            ["CAP_CHOWN".to_owned()].into()
        );
        assert!(has("--cap-add all --cap-drop kill", "CAP_SYS_ADMIN"));
        assert!(!has("--cap-add all --cap-drop kill", "CAP_KILL"));
    }

    #[test]
    fn mistakes_are_refused() {
        for line in [
            "--cap-add fly",
            "--signal 0",
            "--env TCX_SURELY_UNSET",
            "-v /a:/b",
            "-v a:b",
            "-v a:/b:z",
            "-v a:/b -v c:/b/",
            "--max-binds 0",
            "--tmpfs /a:bind",
            "--shm-size half",
            "--share /host:/data",
            "--share data",
            "--sysctl net.x",
            "--ulimit nofile",
            "--secret a=b:999",
            "--secret a --secret b=a",
            "--secret-env A=",
            r#"--exec ["a""#,
            "sh",
        ] {
            assert!(container(line).is_err(), "{line}");
        }
        assert_eq!(container("-- sh --env").unwrap().args, ["sh", "--env"]);
    }
}

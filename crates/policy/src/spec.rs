//! The one OCI spec builder. Its inputs are the image's configuration and the grant; of the
//! request it takes only the values that the grant leaves to the host.

mod links;

use std::{collections::BTreeMap, path::Path};

use serde_json::{Value, json};
use tcx_layer::ImageConfig;
use tcx_pki::{Name, Result, refusal, require};

use crate::{
    Caller, ContainerGrant, ContainerRequest, Share, Tmpfs, User,
    network::SOCKET_DIRECTORY,
    pod::{self, Copied, Environment, Member, Scratch},
    request::{DEFAULT_PATH, DEFAULT_TERM, chosen_by_host, name_of},
    secrets::{self, Values},
    signals,
    volumes::Mounts,
};

/// The files in `/etc` whose contents the host chooses.
pub const SANDBOX_FILES: [&str; 3] = ["resolv.conf", "hosts", "hostname"];

/// Beside them, the directory of the agent's sockets.
pub const SANDBOX_SOCKETS: &str = "sockets";

/// Where a container sees its init, as under Docker.
pub const INIT_PATH: &str = "/sbin/docker-init";
const TOOL_CAPABILITIES: [&str; 4] = ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID"];

const MASKED: &str = "/proc/acpi /proc/interrupts /proc/keys /proc/scsi /proc/timer_list /sys/firmware";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

/// What a container will be. It holds the image's secrets, so it cannot be printed.
#[derive(Clone)]
pub struct Plan {
    pub args: Vec<String>,
    pub env: Vec<String>,
    pub user: String,
    pub working_dir: String,
    pub volumes: Vec<String>,
    /// Those of the grant's that the request has.
    pub shares: BTreeMap<String, Share>,
    /// With their sub-paths expanded.
    pub scratch: BTreeMap<String, Scratch>,
    /// Those of the grant's that the request has.
    pub copies: BTreeMap<String, Copied>,
    /// The image's sealed directories: each path, with its layer's index.
    pub directories: BTreeMap<String, usize>,
    pub stop_signal: u32,
    pub stdin: bool,
    pub terminal: bool,
    has_socket: bool,
    grant: ContainerGrant,
}

/// Where the agent has put things.
pub struct Layout<'a> {
    pub root: &'a str,
    pub cgroup: &'a str,
    /// The directory of the [`SANDBOX_FILES`].
    pub sandbox_files: &'a str,
    /// The directory behind each of the plan's volumes.
    pub volumes: &'a [String],
    /// Where each of its shares is mounted: with `nosymfollow`, which crun lacks, unless it is trusted.
    pub shares: &'a [String],
    pub init: &'a str,
    /// What is behind each of its scratch and persistent volumes, its copies, its sealed directories and its termination message, by path.
    pub pods: &'a BTreeMap<String, String>,
    /// The PID namespace to join, if not one of its own.
    pub pids: Option<&'a str>,
}

impl Plan {
    pub fn new(config: &ImageConfig, grant: &ContainerGrant, request: &ContainerRequest) -> Result<Self> {
        Self::with_secrets(config, grant, request, &Values::default())
    }

    /// `values` has every secret that the grant names.
    pub fn with_secrets(
        config: &ImageConfig,
        grant: &ContainerGrant,
        request: &ContainerRequest,
        values: &Values,
    ) -> Result<Self> {
        let member = grant.member.as_ref();
        let pods = member.map(|member| environment(member, request, values)).transpose()?;
        let expanded = |words: &[String]| match &pods {
            Some(pods) => Ok(pods.expand_all(words)),
            None => words.iter().map(|word| grant.secrets.fill_in(word, values)).collect::<Result<Vec<_>>>(),
        };
        let mut args = match member.map(|member| &member.command).filter(|command| !command.is_empty()) {
            Some(command) => [expanded(command)?, expanded(&grant.args)?].concat(),
            None if grant.args.is_empty() => [&config.entrypoint[..], &config.cmd].concat(),
            None => [config.entrypoint.clone(), expanded(&grant.args)?].concat(),
        };
        require!(!args.is_empty(), Malformed, "the image has no command; give one after `--` in `tcx grant`");
        if grant.init {
            args.splice(..0, [INIT_PATH.into(), "--".into()]);
        }

        let terminal = request.terminal && grant.terminal;
        let chosen =
            || request.env.iter().map(String::as_str).filter(|variable| chosen_by_host(variable, grant));
        let secret = |(name, secret)| Ok(format!("{name}={}", values.text(secret)?));
        let secret_variables = grant.secrets.variables.iter().map(secret).collect::<Result<Vec<_>>>()?;
        // Later ones win. The host's HOSTNAME is only a default; what the grant leaves to it is not.
        let layers = [DEFAULT_PATH]
            .into_iter()
            .chain(chosen())
            .chain(terminal.then_some(DEFAULT_TERM))
            .chain(pods.iter().flat_map(|pods| &pods.defaults).map(String::as_str))
            .chain(config.env.iter().chain(&grant.env).chain(&secret_variables).map(String::as_str))
            .chain(pods.iter().flat_map(|pods| &pods.granted).map(String::as_str))
            .chain(chosen().filter(|variable| grant.host_env.contains(name_of(variable))));
        let env = merged(layers);

        let absolute = |path: &String| format!("/{}", path.trim_matches('/'));
        let mut volumes: Vec<String> = config.volumes.iter().chain(&grant.volumes).map(absolute).collect();
        volumes.sort();
        volumes.dedup();
        let stop_signal = config
            .stop_signal
            .as_deref()
            .filter(|name| !name.is_empty())
            .map_or(Ok(signals::TERM), signals::parse);
        let shares = grant.shares.iter().filter_map(|(path, share)| {
            let writable = *request.shares.get(path)? && share.writable;
            Some((path.clone(), Share { writable, ..*share }))
        });
        let (mut scratch, mut copies) = (BTreeMap::new(), BTreeMap::new());
        if let Some((member, pods)) = member.zip(pods.as_ref()) {
            scratch.clone_from(&member.scratch);
            scratch.values_mut().for_each(|scratch| scratch.sub_path = pods.expand(&scratch.sub_path));
            if !scratch.contains_key(Tmpfs::SHM_PATH) && !grant.shares.contains_key(Tmpfs::SHM_PATH) {
                scratch.insert(Tmpfs::SHM_PATH.into(), pods_shm()?);
            }
            copies.clone_from(&member.copies);
            copies.retain(|path, _| request.member.as_ref().is_some_and(|asked| asked.copies.contains(path)));
        }
        if !grant.secrets.files.is_empty() {
            copies.insert(
                secrets::DIRECTORY.into(),
                Copied { secrets: grant.secrets.files.clone(), ..Copied::default() },
            );
        }
        let plan = Self {
            args,
            scratch,
            copies,
            directories: config.directories.clone(),
            shares: shares.collect(),
            env,
            user: grant.user.as_ref().unwrap_or(&config.user).clone(),
            working_dir: absolute(grant.working_dir.as_ref().unwrap_or(&config.working_dir)),
            volumes,
            stop_signal: stop_signal
                .map_err(|_| refusal!(Malformed, "the image's STOPSIGNAL is not a signal"))?,
            stdin: request.stdin && grant.stdin,
            terminal,
            has_socket: false,
            grant: grant.clone(),
        };
        require!(
            grant.secrets.files.is_empty()
                || plan.mount_points().filter(|path| path.starts_with(secrets::DIRECTORY)).count() == 1,
            NotGranted,
            "{} holds the secret files; move the mount that is there",
            secrets::DIRECTORY
        );
        for path in plan.directories.keys() {
            require!(
                plan.mount_points().filter(|other| other.starts_with(path)).count() == 1,
                NotGranted,
                "a mount lies on or below one of the image's sealed directories; move it"
            );
        }
        plan.require_nothing_below_shares()?;
        Ok(plan)
    }

    /// With the agent's sockets.
    pub fn with_socket(self) -> Result<Self> {
        require!(
            self.mount_points().all(|other| !other.starts_with(SOCKET_DIRECTORY)),
            NotGranted,
            "{SOCKET_DIRECTORY} holds the agent's sockets; move the mount that is there"
        );
        let plan = Self { has_socket: true, ..self };
        plan.require_nothing_below_shares().map(|()| plan)
    }

    /// But for the kernel's own file systems.
    pub fn mount_points(&self) -> impl Iterator<Item = &Path> {
        let own = self.volumes.iter().chain(self.grant.tmpfs.keys()).chain(self.shares.keys());
        let pods = self
            .scratch
            .keys()
            .chain(self.copies.keys())
            .chain(self.directories.keys())
            .chain(self.message())
            .chain(self.persistent().keys());
        let guests = ["/etc/resolv.conf", "/etc/hosts", "/etc/hostname"]
            .into_iter()
            .chain(self.grant.init.then_some(INIT_PATH))
            .chain(self.has_socket.then_some(SOCKET_DIRECTORY));
        own.chain(pods).map(Path::new).chain(guests.map(Path::new))
    }

    /// The host could make the way to such a mount a link, and so move it anywhere.
    fn require_nothing_below_shares(&self) -> Result<()> {
        for (path, _) in self.shares.iter().filter(|(_, share)| !share.trusted) {
            require!(
                self.mount_points().all(|other| other == Path::new(path) || !other.starts_with(path)),
                NotGranted,
                "another mount lies below the host's files at {path:?} (shares); move it, or grant `--share PATH:trusted`"
            );
        }
        Ok(())
    }

    /// Its name in the grant.
    pub fn name(&self) -> &Name {
        &self.grant.name
    }

    pub fn is_in_pod(&self) -> bool {
        self.grant.member.is_some()
    }

    pub fn shares_pids(&self) -> bool {
        self.grant.member.as_ref().is_some_and(|member| member.shares_pids)
    }

    /// Where it may write a termination message.
    pub fn message(&self) -> Option<&String> {
        self.grant.member.as_ref()?.message.as_ref()
    }

    pub fn persistent(&self) -> &Mounts {
        &self.grant.persistent
    }

    pub fn sysctls(&self) -> &BTreeMap<String, String> {
        &self.grant.sysctls
    }

    /// A program of the guest's own in this container: root, with every file open to it.
    pub fn for_tool(&self, args: Vec<String>, stdin: bool) -> Self {
        let mut plan = Self { args, stdin, terminal: false, env: Vec::new(), ..self.clone() };
        (plan.user, plan.working_dir) = ("0:0".into(), "/".into());
        plan.grant.capabilities = TOOL_CAPABILITIES.map(String::from).into();
        plan
    }

    /// A further process in this container. The host chooses its command alone.
    pub fn for_exec(&self, caller: &Caller, request: &ContainerRequest) -> Self {
        let mut plan = Self { args: request.args.clone(), stdin: false, terminal: false, ..self.clone() };
        if *caller != Caller::Host {
            (plan.stdin, plan.terminal) = (request.stdin, request.terminal);
            plan.env = merged(self.env.iter().chain(&request.env).map(String::as_str));
            plan.working_dir = request.working_dir.clone().unwrap_or(plan.working_dir);
            if let Some(user) = &request.user {
                (plan.user, plan.grant.groups) = (user.clone(), request.groups.clone());
            }
        }
        plan
    }

    /// The `process` of an OCI spec.
    pub fn process(&self, user: &User) -> Value {
        let all = &self.grant.capabilities;
        let capabilities = if user.uid == 0 {
            json!({"bounding": all, "permitted": all, "effective": all})
        } else {
            json!({"bounding": all})
        };
        let groups = [&user.groups[..], &self.grant.groups].concat();
        let rlimits: Vec<_> = self.grant.ulimits.iter().map(|(name, limit)| {
            json!({"type": format!("RLIMIT_{}", name.to_uppercase()), "soft": limit.soft, "hard": limit.hard})
        }).collect();
        json!({
            "terminal": self.terminal,
            "user": {"uid": user.uid, "gid": user.gid, "additionalGids": groups},
            "args": self.args,
            "env": self.env,
            "cwd": self.working_dir,
            "capabilities": capabilities,
            "noNewPrivileges": self.grant.no_new_privileges,
            "oomScoreAdj": 0,
            "rlimits": rlimits,
        })
    }

    /// `config.json`. The container has mount and cgroup namespaces of its own, and shares the
    /// sandbox's network, IPC and host name.
    pub fn spec(&self, user: &User, layout: &Layout<'_>) -> Value {
        let (mut masked, mut read_only): (Vec<_>, Vec<_>) =
            (MASKED.split(' ').collect(), READ_ONLY.split(' ').collect());
        if let Some(member) = &self.grant.member {
            for (paths, more) in
                [(&mut masked, &member.masked_paths), (&mut read_only, &member.read_only_paths)]
            {
                paths.extend(more.iter().map(String::as_str));
                paths.sort_unstable();
                paths.dedup();
            }
        }
        let pids = layout.pids.map_or(json!({"type": "pid"}), |path| json!({"type": "pid", "path": path}));
        let mut spec = json!({
            "ociVersion": "1.0.2",
            "root": {"path": layout.root, "readonly": self.grant.read_only},
            "process": self.process(user),
            "mounts": self.mounts(layout),
            "linux": {
                "namespaces": [{"type": "mount"}, pids, {"type": "cgroup"}],
                "cgroupsPath": layout.cgroup,
                // The runtime adds null, zero, full, random, urandom, tty and the ptys.
                "resources": {"devices": [{"allow": false, "access": "rwm"}]},
                "maskedPaths": masked,
                "readonlyPaths": read_only,
            },
        });
        if let Some(seccomp) = &self.grant.seccomp {
            spec["linux"]["seccomp"] = seccomp.clone();
        }
        spec
    }

    fn mounts(&self, layout: &Layout<'_>) -> Vec<Value> {
        let mount = |destination: &str, kind: &str, source: &str, options: &str| json!({"destination": destination, "type": kind, "source": source, "options": options.split(',').collect::<Vec<_>>()});
        let mut mounts = vec![
            mount("/proc", "proc", "proc", "nosuid,noexec,nodev"),
            mount("/dev", "tmpfs", "tmpfs", "nosuid,strictatime,mode=755,size=65536k"),
            mount("/dev/pts", "devpts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
            mount("/sys", "sysfs", "sysfs", "nosuid,noexec,nodev,ro"),
            mount("/sys/fs/cgroup", "cgroup", "cgroup", "nosuid,noexec,nodev,ro"),
            mount("/dev/mqueue", "mqueue", "mqueue", "nosuid,noexec,nodev"),
        ];
        // In the order of their paths, so that none hides one below it. At one path, the last here wins.
        let mut own = BTreeMap::from([(
            Tmpfs::SHM_PATH,
            mount(Tmpfs::SHM_PATH, "tmpfs", "shm", &Tmpfs::shm(Tmpfs::DEFAULT_SHM_SIZE).to_string()),
        )]);
        for (path, source) in self.volumes.iter().zip(layout.volumes) {
            own.insert(path, mount(path, "bind", source, "bind,rprivate,rw"));
        }
        for (path, tmpfs) in &self.grant.tmpfs {
            own.insert(path, mount(path, "tmpfs", "tmpfs", &tmpfs.to_string()));
        }
        for ((path, share), source) in self.shares.iter().zip(layout.shares) {
            own.insert(path, mount(path, "bind", source, &share.mount_options()));
        }
        if self.grant.init {
            own.insert(INIT_PATH, mount(INIT_PATH, "bind", layout.init, "bind,rprivate,ro"));
        }
        if self.has_socket {
            let source = format!("{}/{SANDBOX_SOCKETS}", layout.sandbox_files);
            own.insert(
                SOCKET_DIRECTORY,
                mount(SOCKET_DIRECTORY, "bind", &source, "bind,rprivate,nosuid,nodev,noexec,ro"),
            );
        }
        for (path, source) in layout.pods {
            let options = match self.scratch.get(path) {
                _ if self.copies.contains_key(path) => "bind,rprivate,nosuid,nodev,ro",
                _ if self.directories.contains_key(path) => "bind,rprivate,nosuid,nodev,ro",
                _ if self.persistent().get(path).is_some_and(|mount| mount.read_only) => {
                    "bind,rprivate,nodev,ro"
                }
                Some(scratch) if scratch.read_only => "bind,rprivate,nodev,ro",
                Some(_) if path == Tmpfs::SHM_PATH => "bind,rprivate,nosuid,nodev,noexec,rw",
                _ => "bind,rprivate,nodev,rw",
            };
            own.insert(path, mount(path, "bind", source, options));
        }
        let access = if self.grant.read_only { "bind,rprivate,ro" } else { "bind,rprivate" };
        let sandbox_files =
            SANDBOX_FILES.map(|name| (format!("/etc/{name}"), format!("{}/{name}", layout.sandbox_files)));
        let sandbox_files = sandbox_files.iter().filter(|(path, _)| !layout.pods.contains_key(path));
        mounts.extend(own.into_values());
        mounts.extend(sandbox_files.map(|(path, source)| mount(path, "bind", source, access)));
        mounts
    }
}

fn environment(member: &Member, request: &ContainerRequest, values: &Values) -> Result<Environment> {
    let mut secrets = BTreeMap::new();
    for variable in &member.variables {
        if let pod::Value::Secret(name) = &variable.value {
            secrets.insert(name, values.text(name)?);
        }
    }
    Environment::of(member, request)
        .and_then(|_| Environment::with(member, request, Some(&secrets)))
        .map_err(|excess| refusal!(NotGranted, "the grant does not allow {excess}"))
}

/// No `emptyDir` can have this name.
fn pods_shm() -> Result<Scratch> {
    let memory = Some(Tmpfs::DEFAULT_SHM_SIZE);
    Ok(Scratch { volume: "dev.shm".parse()?, sub_path: String::new(), read_only: false, memory, group: None })
}

/// `config.json` for the first process of a pod's PID namespace: `program`, alone in the empty `root`.
/// The pod's containers can see it, so it has nothing that they lack.
pub fn pid_holder_spec(root: &str, cgroup: &str, program: &str) -> Value {
    json!({
        "ociVersion": "1.0.2",
        "root": {"path": root, "readonly": true},
        "process": {
            "user": {"uid": 65535, "gid": 65535}, "args": ["/pause", "pause"], "cwd": "/",
            "capabilities": {}, "noNewPrivileges": true,
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc", "options": ["nosuid", "noexec", "nodev", "ro", "subset=pid"]},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs", "options": ["nosuid", "mode=755", "size=4k"]},
            {"destination": "/pause", "type": "bind", "source": program, "options": ["bind", "rprivate", "ro"]},
        ],
        "linux": {
            "namespaces": [{"type": "mount"}, {"type": "pid"}, {"type": "cgroup"}],
            "cgroupsPath": cgroup,
            "resources": {"devices": [{"allow": false, "access": "rwm"}]},
        },
    })
}

/// Each name once, in its first place and with its last value.
fn merged<'a>(variables: impl Iterator<Item = &'a str>) -> Vec<String> {
    let mut env: Vec<String> = Vec::new();
    for variable in variables {
        match env.iter_mut().find(|earlier| name_of(earlier) == name_of(variable)) {
            Some(earlier) => *earlier = variable.into(),
            None => env.push(variable.into()),
        }
    }
    env
}

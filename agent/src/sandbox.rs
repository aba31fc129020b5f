//! The VM's containers, and the order of the calls that change them.

use std::{
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, atomic::Ordering::Relaxed},
    time::Duration,
};

use tcx_guest::Guest;
use tcx_layer::Manifest;
use tcx_pki::{Digest, Envelope, Result, Secret, records::Writer, refusal, require, statements::Mode};
use tcx_policy::{
    Allowed, Caller, ContainerGrant, ContainerRequest, Logs, Plan, Policy, secrets::Values, signals,
};
use tcx_proto::{
    Message,
    agent::{AttachWritable, Configure, Create, Exec},
};
use tcx_transport::stream::Endpoint;

use crate::{
    Image, Machine,
    bind::Binding,
    channels::Channels,
    configure,
    container::Container,
    containers::Containers,
    fill,
    history::History,
    shares::{Shares, User},
    task::{Streams, Task},
    volumes::Volumes,
};

/// Less than Docker waits for a container that it has killed.
const DRAIN: Duration = Duration::from_secs(8);
const DRAIN_WHEN_STOPPED: Duration = Duration::from_secs(2);

pub(crate) struct Sandbox {
    pub machine: Arc<dyn Machine>,
    pub shares: Shares,
    resolver: OnceLock<Endpoint>,
    frames: OnceLock<Endpoint>,
    channels: tokio::sync::OnceCell<Result<Arc<Channels>>>,
    containers: Mutex<Containers>,
    /// Held by every call that changes mounts.
    setup: tokio::sync::Mutex<Setup>,
}

/// Each step that has been tried, and how it ended. A failed one stays failed: it may be half done.
#[derive(Default)]
struct Setup {
    writable: Option<(AttachWritable, Result<()>)>,
    closed: Option<Result<()>>,
    /// The last, which may be followed by another.
    configured: Option<(Configure, Result<()>)>,
    /// As every container's files have them.
    secrets: Values,
    volumes: Volumes,
}

impl Sandbox {
    pub fn new(machine: Box<dyn Machine>) -> Self {
        Self {
            machine: machine.into(),
            shares: Shares::default(),
            resolver: OnceLock::new(),
            frames: OnceLock::new(),
            channels: tokio::sync::OnceCell::new(),
            containers: Mutex::default(),
            setup: tokio::sync::Mutex::default(),
        }
    }

    pub async fn attach_writable(&self, _: Allowed, binding: &Binding, disk: AttachWritable) -> Result<()> {
        let step = &mut self.setup.lock().await.writable;
        let (first, answer) = match step {
            Some(step) => step,
            None => {
                let earlier = binding.earlier_disk_secret.clone();
                step.insert((disk, self.machine.attach_writable(disk.lun, disk.size_mib, earlier).await))
            }
        };
        require!(*first == disk, OutOfOrder, "the sandbox has a writable disk already");
        answer.clone()
    }

    pub async fn bound_writable(&self, _: Allowed, room: u64) -> Result<()> {
        let setup = self.setup.lock().await;
        setup.require_writable()?;
        self.machine.bound_writable(room).await
    }

    /// Only once, and nothing runs afterwards: two states of one disk would let the host choose.
    pub async fn close_writable(&self, _: Allowed, guest: &Guest, binding: &Binding) -> Result<()> {
        let secret = binding.disk_secret.clone();
        let secret =
            secret.ok_or_else(|| refusal!(OutOfOrder, "the VM was not bound with a disk to keep"))?;
        let mut setup = self.setup.lock().await;
        if let Some(answer) = &setup.closed {
            return answer.clone();
        }
        setup.require_writable()?;
        self.end_containers().await?;
        let answer = self.machine.close_writable(guest.key().signing.id(), secret).await;
        setup.closed.insert(answer).clone()
    }

    /// No mount changes while it is held.
    pub async fn volumes(&self) -> tokio::sync::MappedMutexGuard<'_, Volumes> {
        tokio::sync::MutexGuard::map(self.setup.lock().await, |setup| &mut setup.volumes)
    }

    pub async fn close_volumes(&self, _: Allowed) -> Result<()> {
        let mut volumes = self.volumes().await;
        self.end_containers().await?;
        volumes.close().await
    }

    async fn end_containers(&self) -> Result<()> {
        let containers = self.containers().all().to_vec();
        for container in containers {
            container.first.process.kill(signals::KILL, true)?;
            container.first.process.wait().await;
        }
        Ok(())
    }

    pub async fn configure(
        &self,
        _: Allowed,
        guest: &Arc<Guest>,
        binding: &Binding,
        configure: Configure,
    ) -> Result<()> {
        let mut configure = configure::checked(configure, binding.bound.mode)?;
        let step = &mut self.setup.lock().await.configured;
        if let Some((last, answer)) = step {
            require!(
                last.hostname == configure.hostname,
                OutOfOrder,
                "the sandbox is configured already, with another host name"
            );
            require!(
                (last.tunnelled, &last.host_address) == (configure.tunnelled, &configure.host_address),
                OutOfOrder,
                "the sandbox is configured already, with another card"
            );
            // A reader that met two versions could piece `localhost` together from them.
            if binding.bound.mode == Mode::Granted {
                configure.hosts.clone_from(&last.hosts);
            }
            if *last == configure {
                return answer.clone();
            }
        }
        let apply = async {
            self.machine.configure(&configure).await?;
            let channels =
                self.channels.get_or_init(|| Channels::start(guest.clone(), self.machine.clone(), binding));
            channels.await.clone()?.set_addresses(configure::addresses(&configure));
            if configure.resolver && self.resolver.get().is_none() {
                let (queries, answers) = tokio::io::split(self.machine.resolver().await?);
                self.resolver.get_or_init(|| Endpoint::new(queries, answers));
            }
            if configure.tunnelled && self.frames.get().is_none() {
                let (outward, inward) = tokio::io::split(self.machine.frames().await?);
                self.frames.get_or_init(|| Endpoint::new(outward, inward));
            }
            Ok(())
        };
        let answer = apply.await;
        step.insert((configure, answer)).1.clone()
    }

    /// Changes the running containers' secret files. A secret that `new` lacks stays as it was.
    pub async fn set_secrets(&self, new: Values) -> Result<()> {
        let written = &mut self.setup.lock().await.secrets;
        let mut values = written.clone();
        values.0.extend(new.0);
        for container in self.containers().all() {
            for files in fill::secrets(&container.plan, &values, written)? {
                container.first.process.put_secrets(&files)?;
            }
        }
        *written = values;
        Ok(())
    }

    pub fn resolver(&self, _: Allowed) -> Result<Endpoint> {
        self.resolver.get().cloned().ok_or_else(|| refusal!(OutOfOrder, "the sandbox has no resolver yet"))
    }

    pub fn frames(&self, _: Allowed) -> Result<Endpoint> {
        self.frames.get().cloned().ok_or_else(|| refusal!(OutOfOrder, "the sandbox is not tunnelled"))
    }

    pub fn channels(&self) -> Result<Arc<Channels>> {
        self.channels
            .get()
            .ok_or_else(|| refusal!(OutOfOrder, "the sandbox does not have its network yet"))?
            .clone()
    }

    /// The VM may end as soon as its last container is known to have, and the agent may still hold its data.
    pub async fn drain(&self, ended: &Container) {
        let is_last = self.containers().all().iter().all(|other| other.first.process.status().is_some());
        if let (true, Ok(channels)) = (is_last, self.channels()) {
            channels.drain(if ended.is_signalled.load(Relaxed) { DRAIN_WHEN_STOPPED } else { DRAIN }).await;
        }
    }

    /// One connection, which the caller must keep in being.
    pub async fn forward(&self, _: Allowed, port: u16) -> Result<Endpoint> {
        self.machine.connect(port).await.map(Endpoint::socket)
    }

    pub async fn create(
        &self,
        _: Allowed,
        guest: &Guest,
        binding: &Binding,
        granted: &ContainerGrant,
        mut create: Create,
        request: &ContainerRequest,
    ) -> Result<()> {
        let brought = create.key.take().map(Secret::try_from).transpose()?;
        check_id(&create.container)?;
        let policy = &binding.bound.policy;

        let setup = self.setup.lock().await;
        setup.require_running()?;
        let made_by = Digest::of(&create.encode_to_vec());
        if let Ok(earlier) = self.container(&create.container, None) {
            require!(earlier.first.made_by == made_by, OutOfOrder, "another container has this id");
            return Ok(());
        }
        policy.require_turn(granted, &self.containers().progress())?;

        // The policy has compared this manifest's digest with the grant.
        let manifest: Manifest = Envelope::parse(&create.manifest)?.unverified()?;
        let key = binding
            .keys
            .get(&granted.image)
            .or(brought.as_ref())
            .ok_or_else(|| refusal!(NotGranted, "the VM was given no key for this image"))?;
        let contents = manifest.open(key)?;
        let (wanted, given) = (manifest.layers.len(), create.layer_luns.len());
        require!(
            wanted == given,
            BadLayer,
            "the image has {wanted} layers, and the host gave {given}: a layer is missing; pull the image again"
        );

        let plan = Plan::with_secrets(&contents.config, granted, request, &setup.secrets)?;
        setup.volumes.require_mounted(&plan)?;
        let secrets = fill::secrets(&plan, &setup.secrets, &Values::default())?;
        let plan = if policy.terms().network.has_sockets() { plan.with_socket()? } else { plan };
        let sealing = match &policy.terms().logs {
            Logs::Owner(key) if plan.is_in_pod() => {
                Some(Writer::for_container(&guest.certified()?.0, &binding.receipt, key, &granted.name)?)
            }
            Logs::Owner(key) => Some(Writer::new(&guest.certified()?.0, &binding.receipt, key)?),
            Logs::Host | Logs::Nobody => None,
        };
        require!(
            create.fills.iter().map(|files| &files.path).eq(plan.copies.keys().filter(|_| plan.is_in_pod())),
            Malformed,
            "each volume that is copied in needs its files once, in the order of their paths"
        );
        let fills =
            create.fills.into_iter().map(|files| fill::planned(files, &plan)).collect::<Result<_>>()?;
        let user = shares_user(&create.container, &plan);
        let shares =
            plan.shares.keys().map(|path| self.shares.kernels_end(&user, path)).collect::<Result<_>>()?;
        let image = Image {
            layers: &manifest.layers,
            keys: &contents.layer_keys,
            luns: &create.layer_luns,
            shares,
            fills,
            secrets,
        };
        let created = self.machine.create(image, &plan, brought.is_some()).await;
        let (process, pipes) = created.inspect_err(|_| self.shares.forget(&user))?;
        let (history, pipes) = History::of(pipes);
        let streams = match policy.terms().logs {
            Logs::Nobody => Streams::withheld(pipes),
            Logs::Host | Logs::Owner(_) => Streams::new(pipes, sealing),
        };
        self.containers().add(Container {
            id: create.container,
            granted_as: granted.name.to_string(),
            image: granted.image,
            plan,
            request: request.clone(),
            started: tokio::sync::OnceCell::new(),
            is_signalled: false.into(),
            history,
            first: Arc::new(Task { made_by, is_owners: false, process: process.into(), streams }),
            execs: Mutex::default(),
        });
        Ok(())
    }

    pub async fn start(&self, _: Allowed, container: &Container) -> Result<()> {
        let setup = self.setup.lock().await;
        setup.require_running()?;
        setup.volumes.require_replica(&done(&setup.configured, "its network")?.hostname)?;
        require!(self.containers().has(container), NotFound, "the container has been deleted");
        container.started.get_or_init(|| container.first.process.start()).await.clone()
    }

    pub async fn exec(
        &self,
        allowed: Allowed,
        caller: &Caller,
        container: &Container,
        exec: Exec,
        request: &ContainerRequest,
    ) -> Result<()> {
        let made_by = Digest::of(&exec.encode_to_vec());
        let (name, is_tool) = (exec.id.unwrap_or_default().process, exec.is_tool);
        check_id(&name)?;
        let setup = self.setup.lock().await;
        setup.require_running()?;
        container.exec(allowed, caller, name, (request, is_tool), made_by).await
    }

    pub async fn delete(&self, allowed: Allowed, container: &Arc<Container>, process: &str) -> Result<()> {
        let _setup = self.setup.lock().await;
        if !process.is_empty() {
            return container.delete_exec(allowed, process).await;
        }
        if !self.containers().has(container) {
            return Ok(());
        }
        let last = container.progress();
        container.first.process.delete().await?;
        self.shares.forget(&shares_user(&container.id, &container.plan));
        self.containers().remove(container, last);
        Ok(())
    }

    pub fn container(&self, wanted: &str, policy: Option<&Policy>) -> Result<Arc<Container>> {
        self.containers().find(wanted, policy)
    }

    /// The images of its containers.
    pub fn images(&self) -> Vec<Digest> {
        self.containers().all().iter().map(|container| container.image).collect()
    }

    fn containers(&self) -> MutexGuard<'_, Containers> {
        self.containers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn shares_user(id: &str, plan: &Plan) -> User {
    (plan.name().to_string(), if plan.is_in_pod() { id.into() } else { String::new() })
}

impl Setup {
    fn require_writable(&self) -> Result<()> {
        require!(self.closed.is_none(), OutOfOrder, "the sandbox has closed its disk; start another VM");
        done(&self.writable, "a writable disk").map(drop)
    }

    fn require_running(&self) -> Result<()> {
        self.require_writable().and(self.volumes.require_open())
    }
}

pub(crate) fn check_id(id: &str) -> Result<()> {
    let is_id = !id.is_empty() && tcx_policy::is_plain_name(id, 128);
    require!(
        is_id,
        Malformed,
        "the id of a container or a process has up to 128 letters, digits, '.', '_' and '-'"
    );
    Ok(())
}

fn done<'a, T>(step: &'a Option<(T, Result<()>)>, what: &str) -> Result<&'a T> {
    match step {
        Some((asked, Ok(()))) => Ok(asked),
        _ => Err(refusal!(OutOfOrder, "the sandbox does not have {what} yet")),
    }
}

//! The VM's containers, and the order of the calls that change them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError},
};

use tcx_guest::Guest;
use tcx_layer::Manifest;
use tcx_pki::{Digest, Envelope, Name, Result, Secret, records::Writer, refusal, require, statements::Mode};
use tcx_policy::{Allowed, Caller, ContainerRequest, Logs, Plan, signals};
use tcx_proto::{
    Message,
    agent::{AttachWritable, Configure, Create, Exec, ProcessId},
};
use tcx_transport::stream::Endpoint;

use crate::{
    Image, Machine,
    bind::Binding,
    configure,
    container::Container,
    shares::Shares,
    task::{Streams, Task},
};

pub(crate) struct Sandbox {
    pub machine: Box<dyn Machine>,
    pub shares: Shares,
    resolver: OnceLock<Endpoint>,
    containers: Mutex<BTreeMap<String, Arc<Container>>>,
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
    /// By their names in the grant. A second run would escape its expiry, revocation and cap.
    created: BTreeSet<Name>,
}

impl Sandbox {
    pub fn new(machine: Box<dyn Machine>) -> Self {
        Self {
            machine,
            shares: Shares::default(),
            resolver: OnceLock::new(),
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
        let containers: Vec<_> = self.containers().values().cloned().collect();
        for container in containers {
            container.first.process.kill(signals::KILL, true)?;
            container.first.process.wait().await;
        }
        let answer = self.machine.close_writable(guest.key().signing.id(), secret).await;
        setup.closed.insert(answer).clone()
    }

    pub async fn configure(&self, _: Allowed, binding: &Binding, configure: Configure) -> Result<()> {
        let mut configure = configure::checked(configure, binding.bound.mode)?;
        let step = &mut self.setup.lock().await.configured;
        if let Some((last, answer)) = step {
            require!(
                last.hostname == configure.hostname,
                OutOfOrder,
                "the sandbox is configured already, with another host name"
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
            if configure.resolver && self.resolver.get().is_none() {
                let (queries, answers) = tokio::io::split(self.machine.resolver().await?);
                self.resolver.get_or_init(|| Endpoint::new(queries, answers));
            }
            Ok(())
        };
        let answer = apply.await;
        step.insert((configure, answer)).1.clone()
    }

    pub fn resolver(&self, _: Allowed) -> Result<Endpoint> {
        self.resolver.get().cloned().ok_or_else(|| refusal!(OutOfOrder, "the sandbox has no resolver yet"))
    }

    pub async fn create(
        &self,
        _: Allowed,
        guest: &Guest,
        binding: &Binding,
        mut create: Create,
        request: &ContainerRequest,
    ) -> Result<()> {
        let brought = create.key.take().map(Secret::try_from).transpose()?;
        check_id(&create.container)?;
        let policy = &binding.bound.policy;
        let granted = policy.container(&create.granted_as)?;

        let mut setup = self.setup.lock().await;
        setup.require_writable()?;
        let made_by = Digest::of(&create.encode_to_vec());
        if let Some(earlier) = self.containers().get(&create.container) {
            require!(earlier.first.made_by == made_by, OutOfOrder, "another container has this id");
            return Ok(());
        }
        require!(
            !setup.created.contains(&granted.name),
            NotGranted,
            "grant {} lets container {} run once in each VM; start another VM",
            policy.id().short(),
            granted.name
        );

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

        let plan = Plan::new(&contents.config, granted, request)?;
        let sealing = match &policy.terms().logs {
            Logs::Owner(key) => Some(Writer::new(&guest.certified()?.0, &binding.receipt, key)?),
            Logs::Host => None,
        };
        let shares = plan
            .shares
            .keys()
            .map(|path| self.shares.kernels_end(&granted.name, path))
            .collect::<Result<_>>()?;
        let image =
            Image { layers: &manifest.layers, keys: &contents.layer_keys, luns: &create.layer_luns, shares };
        let (process, pipes) = self.machine.create(image, &plan, brought.is_some()).await?;
        setup.created.insert(granted.name.clone());
        let container = Container {
            granted_as: granted.name.to_string(),
            image: granted.image,
            plan,
            request: request.clone(),
            started: tokio::sync::OnceCell::new(),
            first: Arc::new(Task {
                made_by,
                is_owners: false,
                process: process.into(),
                streams: Streams::new(pipes, sealing),
            }),
            execs: Mutex::default(),
        };
        self.containers().insert(create.container, Arc::new(container));
        Ok(())
    }

    pub async fn start(&self, _: Allowed, id: &ProcessId) -> Result<()> {
        let setup = self.setup.lock().await;
        setup.require_writable()?;
        done(&setup.configured, "its network")?;
        let container = self.container(&id.container)?;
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
        setup.require_writable()?;
        container.exec(allowed, caller, name, (request, is_tool), made_by).await
    }

    pub async fn delete(&self, allowed: Allowed, id: &ProcessId) -> Result<()> {
        let _setup = self.setup.lock().await;
        let Ok(container) = self.container(&id.container) else { return Ok(()) };
        if !id.process.is_empty() {
            return container.delete_exec(allowed, &id.process).await;
        }
        container.first.process.delete().await?;
        self.containers().retain(|_, other| !Arc::ptr_eq(other, &container));
        Ok(())
    }

    /// With an empty id, the only one.
    pub fn container(&self, id: &str) -> Result<Arc<Container>> {
        let containers = self.containers();
        let found = if id.is_empty() && containers.len() == 1 {
            containers.values().next()
        } else {
            containers.get(id)
        };
        found.cloned().ok_or_else(|| refusal!(NotFound, "the VM has no such container"))
    }

    /// The images of its containers.
    pub fn images(&self) -> Vec<Digest> {
        self.containers().values().map(|container| container.image).collect()
    }

    fn containers(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Container>>> {
        self.containers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Setup {
    fn require_writable(&self) -> Result<()> {
        require!(self.closed.is_none(), OutOfOrder, "the sandbox has closed its disk; start another VM");
        done(&self.writable, "a writable disk")
    }
}

fn check_id(id: &str) -> Result<()> {
    let is_id = !id.is_empty() && tcx_policy::is_plain_name(id, 128);
    require!(
        is_id,
        Malformed,
        "the id of a container or a process has up to 128 letters, digits, '.', '_' and '-'"
    );
    Ok(())
}

fn done<T>(step: &Option<(T, Result<()>)>, what: &str) -> Result<()> {
    require!(matches!(step, Some((_, Ok(())))), OutOfOrder, "the sandbox does not have {what} yet");
    Ok(())
}

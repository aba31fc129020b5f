//! The VM's containers, and the order of the calls that change them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tcx_guest::Guest;
use tcx_layer::Manifest;
use tcx_pki::{Digest, Envelope, Name, Result, Secret, records::Writer, refusal, require, statements::Mode};
use tcx_policy::{Allowed, Caller, ContainerRequest, Logs, Plan};
use tcx_proto::{
    Message,
    agent::{AttachWritable, Configure, Create, Exec, Interface, Prefix, ProcessId},
};

use crate::{
    Image, Machine,
    bind::Binding,
    container::Container,
    task::{Streams, Task},
};

const MAX_FILE: usize = 64 * 1024;

pub(crate) struct Sandbox {
    pub machine: Box<dyn Machine>,
    containers: Mutex<BTreeMap<String, Arc<Container>>>,
    /// Held by every call that changes mounts.
    setup: tokio::sync::Mutex<Setup>,
}

/// Each step that has been tried, and how it ended. A failed one stays failed: it may be half done.
#[derive(Default)]
struct Setup {
    writable: Option<(AttachWritable, Result<()>)>,
    configured: Option<(Configure, Result<()>)>,
    /// By their names in the grant. A second run would escape its expiry, revocation and cap.
    created: BTreeSet<Name>,
}

impl Sandbox {
    pub fn new(machine: Box<dyn Machine>) -> Self {
        Self { machine, containers: Mutex::default(), setup: tokio::sync::Mutex::default() }
    }

    pub async fn attach_writable(&self, _: Allowed, disk: AttachWritable) -> Result<()> {
        let step = &mut self.setup.lock().await.writable;
        once(step, &disk, "has a writable disk", self.machine.attach_writable(disk.lun, disk.size_mib)).await
    }

    pub async fn configure(&self, _: Allowed, binding: &Binding, mut configure: Configure) -> Result<()> {
        require!(
            tcx_policy::is_host_name(&configure.hostname),
            Malformed,
            "a host name has up to 64 letters, digits, '.', '_' and '-'"
        );
        let files = [&configure.resolv_conf, &configure.hosts, &configure.etc_hostname];
        require!(
            files.iter().all(|file| file.len() <= MAX_FILE),
            Malformed,
            "resolv.conf, hosts and hostname may each have {MAX_FILE} bytes"
        );
        require!(
            !configure.interface.as_ref().is_some_and(claims_loopback),
            NotGranted,
            "the sandbox's loopback addresses are its own; give eth0 other addresses and routes"
        );
        if binding.bound.mode == Mode::Granted {
            configure.hosts = tcx_policy::with_own_localhost(&configure.hosts);
        }
        let step = &mut self.setup.lock().await.configured;
        once(step, &configure, "is configured", self.machine.configure(&configure)).await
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
        done(&setup.writable, "a writable disk")?;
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
        let image = Image { layers: &manifest.layers, keys: &contents.layer_keys, luns: &create.layer_luns };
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
        let name = exec.id.unwrap_or_default().process;
        check_id(&name)?;
        let _setup = self.setup.lock().await;
        container.exec(allowed, caller, name, request, made_by).await
    }

    pub async fn delete(&self, allowed: Allowed, id: &ProcessId) -> Result<()> {
        let _setup = self.setup.lock().await;
        let Ok(container) = self.container(&id.container) else { return Ok(()) };
        if !id.process.is_empty() {
            return container.delete_exec(allowed, &id.process).await;
        }
        container.first.process.delete().await?;
        self.containers().remove(&id.container);
        Ok(())
    }

    pub fn container(&self, id: &str) -> Result<Arc<Container>> {
        self.containers().get(id).cloned().ok_or_else(|| refusal!(NotFound, "the VM has no such container"))
    }

    /// The images of its containers.
    pub fn images(&self) -> Vec<Digest> {
        self.containers().values().map(|container| container.image).collect()
    }

    fn containers(&self) -> MutexGuard<'_, BTreeMap<String, Arc<Container>>> {
        self.containers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn check_id(id: &str) -> Result<()> {
    let is_id = (1..=128).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    require!(
        is_id,
        Malformed,
        "the id of a container or a process has up to 128 letters, digits, '.', '_' and '-'"
    );
    Ok(())
}

fn claims_loopback(interface: &Interface) -> bool {
    interface
        .addresses
        .iter()
        .chain(interface.routes.iter().flat_map(|route| &route.destination))
        .any(is_loopback)
}

fn is_loopback(prefix: &Prefix) -> bool {
    let v6 = <[u8; 16]>::try_from(&prefix.address[..]).map(|address| IpAddr::from(address).to_canonical());
    matches!(prefix.address[..], [127, _, _, _]) || v6.is_ok_and(|address| address.is_loopback())
}

/// Runs `work` the first time. A repeat of the same call gets the same answer.
async fn once<T: Clone + PartialEq>(
    step: &mut Option<(T, Result<()>)>,
    call: &T,
    state: &str,
    work: impl Future<Output = Result<()>>,
) -> Result<()> {
    let (first, answer) = match step {
        Some(step) => step,
        None => step.insert((call.clone(), work.await)),
    };
    require!(first == call, OutOfOrder, "the sandbox {state} already");
    answer.clone()
}

fn done<T>(step: &Option<(T, Result<()>)>, what: &str) -> Result<()> {
    require!(matches!(step, Some((_, Ok(())))), OutOfOrder, "the sandbox does not have {what} yet");
    Ok(())
}

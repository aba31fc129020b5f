//! The `Host` service: for root on the Unix socket, and for owners over TLS.

mod speed;
mod storage;
mod tenancy;

use std::sync::Arc;

use tcx_pki::{Name, Result, Role, refusal, require};
use tcx_proto::{
    Reply,
    common::{self, Empty, Version},
    host::{
        self as proto, AcquireRequest, AttachDisksRequest, AttachNetworkRequest, Disks, LabelRequest, Labels,
        Tap, Tunnel, VmId, VmList,
        host_server::{self, HostServer},
        speed_server::SpeedServer,
        storage_server::StorageServer,
        tenancy_server::TenancyServer,
        tunnel::Part,
    },
    ports, refusal_of, reply, required,
};
use tcx_transport::{CALL_TIMEOUT, Server, Session, deadline, either, tunnel};
use tonic::{Request, Streaming};

use crate::{
    domains::Membership,
    error::During,
    fleet::{Fleet, check_id, no_such_vm},
    host::Host,
    process::Identity,
    tenants::{Tenant, Tenants, Terms, qualified},
    vm::{Guest, Record, Size, Vm},
};

const MAX_MESSAGE: usize = 1 << 20;
const MAX_LABEL: usize = 512;

/// Who is at the other end of a connection.
pub enum Caller {
    /// The process is unknown if it is outside the service's PID namespace.
    Root(Option<Identity>),
    /// With the domain that its certificate is of.
    Remote(Session, Arc<Membership>),
}

/// What all connections share.
#[derive(Clone)]
pub struct Parts {
    pub host: Arc<Host>,
    pub fleet: Arc<Fleet>,
    pub tenants: Arc<Tenants>,
}

/// The service for one connection.
pub struct Api {
    parts: Parts,
    caller: Caller,
}

impl Parts {
    pub async fn open(host: Arc<Host>) -> Result<Self> {
        let fleet = Fleet::open(host.clone()).await?;
        Ok(Self { tenants: Tenants::open(host.clone(), fleet.clone())?, host, fleet })
    }

    pub fn server(&self, caller: Caller) -> impl Server + use<> {
        let api = Arc::new(Api { parts: self.clone(), caller });
        either(
            TenancyServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE),
            either(
                StorageServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE),
                either(
                    SpeedServer::from_arc(api.clone()).max_decoding_message_size(MAX_MESSAGE),
                    HostServer::from_arc(api).max_decoding_message_size(MAX_MESSAGE),
                ),
            ),
        )
    }
}

impl Api {
    /// The owner whose VMs the caller may see, or `None` for all.
    fn owner(&self) -> Result<Option<&Name>> {
        match &self.caller {
            Caller::Root(_) => Ok(None),
            Caller::Remote(session, _) => Ok(Some(&session.require(Role::Owner)?.subject.name)),
        }
    }

    fn require_root(&self) -> Result<()> {
        require!(self.owner()?.is_none(), WrongRole, "only root on the host itself may make this call");
        Ok(())
    }

    /// The only way to the calls that change something. `None` for root.
    fn tenant(&self) -> Result<Option<(Arc<Tenant>, &Terms)>> {
        self.require_unlimited()?;
        require!(
            !matches!(&self.caller, Caller::Remote(_, domain) if domain.further.is_some()),
            WrongDomain,
            "this host takes remote owners only from its first domain; use a grant"
        );
        self.owner()?.map(|owner| self.parts.tenants.admit(owner)).transpose()
    }

    fn require_unlimited(&self) -> Result<()> {
        match &self.caller {
            Caller::Root(_) => Ok(()),
            Caller::Remote(session, _) => session.require(Role::Owner)?.require_unlimited(),
        }
    }

    /// Owners of two domains may have one name.
    fn sees(&self, record: &Record) -> bool {
        match &self.caller {
            Caller::Root(_) => true,
            Caller::Remote(session, domain) => {
                record.domain == domain.further
                    && session.require(Role::Owner).is_ok_and(|owner| record.is_owned_by(&owner.subject.name))
            }
        }
    }

    /// The fleet's id of a VM that the caller may change.
    fn own(&self, id: &str) -> Result<String> {
        let Some((tenant, _)) = self.tenant()? else { return Ok(id.into()) };
        let found = self.parts.fleet.get(&qualified(&tenant.name, id)).map(|vm| vm.record());
        Ok(found.ok().filter(|record| record.is_leased_to(&tenant.name)).ok_or_else(|| no_such_vm(id))?.id)
    }

    fn running(&self, id: &str) -> Result<Arc<Vm>> {
        self.parts.fleet.running(&self.own(id)?)
    }

    async fn acquire_vm(&self, request: AcquireRequest) -> Result<proto::Vm> {
        let Parts { host, fleet, .. } = &self.parts;
        let memory_mib =
            if request.memory_mib == 0 { host.config.default_memory_mib } else { request.memory_mib };
        let size = Size { memory_mib, vcpus: request.vcpus.max(1) };
        if let Some((tenant, _)) = self.tenant()? {
            let (host, turn) = (host.clone(), tenant.turn_to_boot().await?);
            // Its owner asks again after a broken connection. If it does not, the lease ends the VM.
            let vm = uninterrupted(async move { tenant.acquire(turn, &host, request, size).await }).await?;
            return Ok(as_owner_sees(vm.record()));
        }
        let lessee = match &self.caller {
            Caller::Root(Some(process)) if request.end_with_caller => Some(process.clone()),
            _ if request.end_with_caller => {
                return Err(refusal!(
                    Unsupported,
                    "the Host Service cannot see its caller's process; run it in containerd's PID namespace"
                ));
            }
            _ => None,
        };
        check_id(&request.id)?;
        let cgroup = Some(request.cgroup).filter(|name| !name.is_empty());
        let (domain, pinned_grant) = match &request.grant {
            Some(grant) => host.domains.place(grant, &request.domain).await?,
            None => (&**host.domains.first(), None),
        };
        let wanted = Record {
            cgroup,
            domain: domain.further,
            pinned_grant,
            ..Record::new(host, &request.id, Guest::Agent, size, lessee)
        };
        Ok(fleet.acquire(wanted, |_| Ok(())).await?.record().into())
    }

    async fn open_tunnel(&self, mut incoming: Streaming<Tunnel>) -> Result<tunnel::Replies> {
        let (owner, fleet) = (self.owner()?, &self.parts.fleet);
        let Some(Tunnel { part: Some(Part::Open(open)) }) =
            next(&mut incoming, "the tunnel's first message").await?
        else {
            return Err(refusal!(Malformed, "a tunnel's first message must be `open`"));
        };
        require!(
            open.as_owner || owner.is_none(),
            WrongRole,
            "only root on the host itself may reach the agent's plain port"
        );
        let mut ids = owner.map(|owner| qualified(owner, &open.id)).into_iter().chain([open.id.clone()]);
        let id = ids.find(|id| fleet.get(id).is_ok_and(|vm| self.sees(&vm.record())));
        let vm = fleet.running(&id.ok_or_else(|| no_such_vm(&open.id))?)?;
        let port = if open.as_owner { ports::AGENT_OWNER } else { ports::AGENT_HOST };
        Ok(tunnel::relay(incoming, vm.vsock().connect(port).await?))
    }
}

fn as_owner_sees(mut record: Record) -> proto::Vm {
    record.id = record.lease.take().map_or(record.id, |lease| lease.id);
    record.into()
}

async fn next<T>(incoming: &mut Streaming<T>, what: &str) -> Result<Option<T>> {
    deadline(CALL_TIMEOUT, what, async { incoming.message().await.map_err(refusal_of) }).await
}

/// Runs `work` to its end even if the caller goes away, so that QEMU and the record agree.
async fn uninterrupted<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    tokio::spawn(work).await.during("finish the call")?
}

#[tonic::async_trait]
impl host_server::Host for Api {
    type ConnectStream = tunnel::Replies;

    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn acquire(&self, request: Request<AcquireRequest>) -> Reply<proto::Vm> {
        reply(self.acquire_vm(request.into_inner()).await)
    }

    async fn attach_disks(&self, request: Request<AttachDisksRequest>) -> Reply<Disks> {
        let request = request.into_inner();
        let attach = async {
            let vm = self.running(&request.id)?;
            let request = match self.tenant()? {
                Some((tenant, _)) => tenant.find_disks(vm.clone(), request).await?,
                None => request,
            };
            uninterrupted(async move { vm.attach_disks(&request).await }).await
        };
        reply(attach.await)
    }

    async fn attach_network(&self, request: Request<AttachNetworkRequest>) -> Reply<Tap> {
        let request = request.into_inner();
        let attach = async {
            self.require_root()?;
            let vm = self.running(&request.id)?;
            uninterrupted(async move { Ok(Tap { name: vm.attach_network(&request.namespace).await? }) }).await
        };
        reply(attach.await)
    }

    async fn label(&self, request: Request<LabelRequest>) -> Reply<Empty> {
        let request = request.into_inner();
        let label = || {
            let (vm, mut labels) = (self.running(&request.id)?, required(request.labels, "labels")?);
            labels.owner = self.owner()?.map_or(labels.owner, Name::to_string);
            let Labels { owner, grant, mode, image, pod } = &labels;
            let is_short = [owner, grant, mode, image, pod].iter().all(|label| label.len() <= MAX_LABEL);
            require!(is_short, Malformed, "a label has up to {MAX_LABEL} bytes");
            self.parts.fleet.label(&vm, labels.into()).map(|()| Empty {})
        };
        reply(label())
    }

    async fn wait(&self, request: Request<VmId>) -> Reply<common::Refusal> {
        reply(
            async { Ok(self.parts.fleet.get(&self.own(&request.get_ref().id)?)?.ended().await.into()) }.await,
        )
    }

    async fn release(&self, request: Request<VmId>) -> Reply<Empty> {
        let release = async {
            self.tenant()?;
            if let Ok(id) = self.own(&request.get_ref().id) {
                self.parts.fleet.release(&id).await;
            }
            Ok(Empty {})
        };
        reply(release.await)
    }

    async fn list(&self, _: Request<Empty>) -> Reply<VmList> {
        let list = |owner: Option<&Name>| {
            let visible = self.parts.fleet.list().into_iter().filter(|record| self.sees(record));
            VmList { vms: visible.map(if owner.is_some() { as_owner_sees } else { Into::into }).collect() }
        };
        reply(self.owner().map(list))
    }

    async fn connect(&self, request: Request<Streaming<Tunnel>>) -> Reply<Self::ConnectStream> {
        reply(self.open_tunnel(request.into_inner()).await)
    }
}

#[cfg(test)]
mod tests;

//! The `Host` service: everything for root on the Unix socket, and a little for owners over TLS.

use std::sync::Arc;

use tcx_pki::{Name, Result, Role, refusal, require};
use tcx_proto::{
    Reply,
    common::{self, Empty, Version},
    host::{
        AcquireRequest, AttachDisksRequest, AttachNetworkRequest, Disks, LabelRequest, Tap, Tunnel, Vm, VmId,
        VmList,
        host_server::{self, HostServer},
        tunnel::Part,
    },
    ports, refusal_of, reply, required,
};
use tcx_transport::{CALL_TIMEOUT, Session, deadline, tunnel};
use tonic::{Request, Streaming};

use crate::{
    error::During,
    fleet::{Fleet, no_such_vm},
    host::Host,
    process::Identity,
    vm::{Record, Size},
};

const MAX_MESSAGE: usize = 1 << 20;

/// Who is at the other end of a connection.
pub enum Caller {
    /// The process is unknown if it is outside the service's PID namespace.
    Root(Option<Identity>),
    Remote(Session),
}

/// The service for one connection.
pub struct Api {
    host: Arc<Host>,
    fleet: Arc<Fleet>,
    caller: Caller,
}

pub fn server(host: Arc<Host>, fleet: Arc<Fleet>, caller: Caller) -> HostServer<Api> {
    HostServer::new(Api { host, fleet, caller }).max_decoding_message_size(MAX_MESSAGE)
}

impl Api {
    /// The only way to the calls that change something.
    fn as_root(&self) -> Result<&Arc<Fleet>> {
        require!(
            matches!(self.caller, Caller::Root(_)),
            WrongRole,
            "only root on the host itself may make this call"
        );
        Ok(&self.fleet)
    }

    /// The owner whose VMs the caller may see, or `None` for all.
    fn owner(&self) -> Result<Option<&Name>> {
        match &self.caller {
            Caller::Root(_) => Ok(None),
            Caller::Remote(session) => Ok(Some(&session.require(Role::Owner)?.subject.name)),
        }
    }

    async fn acquire_vm(&self, request: AcquireRequest) -> Result<Vm> {
        let fleet = self.as_root()?;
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
        let memory_mib =
            if request.memory_mib == 0 { self.host.config.default_memory_mib } else { request.memory_mib };
        let size = Size { memory_mib, vcpus: request.vcpus.max(1) };
        let cgroup = Some(request.cgroup).filter(|name| !name.is_empty());
        Ok(fleet.acquire(&request.id, size, lessee, cgroup).await?.record().into())
    }

    async fn open_tunnel(&self, mut incoming: Streaming<Tunnel>) -> Result<tunnel::Replies> {
        let owner = self.owner()?;
        let first = deadline(CALL_TIMEOUT, "the tunnel's first message", async {
            incoming.message().await.map_err(refusal_of)
        })
        .await?;
        let Some(Tunnel { part: Some(Part::Open(open)) }) = first else {
            return Err(refusal!(Malformed, "a tunnel's first message must be `open`"));
        };
        require!(
            open.as_owner || owner.is_none(),
            WrongRole,
            "only root on the host itself may reach the agent's plain port"
        );
        if !is_visible(&self.fleet.get(&open.id)?.record(), owner) {
            return Err(no_such_vm(&open.id));
        }
        let port = if open.as_owner { ports::AGENT_OWNER } else { ports::AGENT_HOST };
        Ok(tunnel::relay(incoming, self.fleet.running(&open.id)?.vsock().connect(port).await?))
    }
}

fn is_visible(record: &Record, owner: Option<&Name>) -> bool {
    owner.is_none_or(|owner| owner.as_str() == record.labels.owner)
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

    async fn acquire(&self, request: Request<AcquireRequest>) -> Reply<Vm> {
        reply(self.acquire_vm(request.into_inner()).await)
    }

    async fn attach_disks(&self, request: Request<AttachDisksRequest>) -> Reply<Disks> {
        let request = request.into_inner();
        let vm = self.as_root().and_then(|fleet| fleet.running(&request.id));
        reply(uninterrupted(async move { vm?.attach_disks(&request).await }).await)
    }

    async fn attach_network(&self, request: Request<AttachNetworkRequest>) -> Reply<Tap> {
        let request = request.into_inner();
        let vm = self.as_root().and_then(|fleet| fleet.running(&request.id));
        reply(
            uninterrupted(async move { Ok(Tap { name: vm?.attach_network(&request.namespace).await? }) })
                .await,
        )
    }

    async fn label(&self, request: Request<LabelRequest>) -> Reply<Empty> {
        let request = request.into_inner();
        let label = || {
            let vm = self.as_root()?.running(&request.id)?;
            let labels = required(request.labels, "labels")?.into();
            vm.update(|record| record.labels = labels).map(|()| Empty {})
        };
        reply(label())
    }

    async fn wait(&self, request: Request<VmId>) -> Reply<common::Refusal> {
        reply(async { Ok(self.as_root()?.get(&request.get_ref().id)?.ended().await.into()) }.await)
    }

    async fn release(&self, request: Request<VmId>) -> Reply<Empty> {
        let release = async {
            self.as_root()?.release(&request.get_ref().id).await;
            Ok(Empty {})
        };
        reply(release.await)
    }

    async fn list(&self, _: Request<Empty>) -> Reply<VmList> {
        let list = |owner| VmList {
            vms: self
                .fleet
                .list()
                .into_iter()
                .filter(|record| is_visible(record, owner))
                .map(Into::into)
                .collect(),
        };
        reply(self.owner().map(list))
    }

    async fn connect(&self, request: Request<Streaming<Tunnel>>) -> Reply<Self::ConnectStream> {
        reply(self.open_tunnel(request.into_inner()).await)
    }
}

#[cfg(test)]
mod tests {
    use tcx_pki::{Code, Credential, Subject, Time, Validity};
    use tcx_proto::host::{host_client::HostClient, tunnel::Open};
    use tcx_transport::{ask, channel, serve, tls};

    use super::*;
    use crate::{collateral::Collateral, deploy::DeployLink, platform::Processor, user::User};

    #[tokio::test]
    async fn over_the_network_an_owner_may_only_look_and_call_as_an_owner() {
        let (dir, always) = (tempfile::tempdir().unwrap(), Validity { from: Time(0), until: Time(1) });
        let root = Credential::new_root(always).unwrap();
        let member = |roles: [Role; 2]| {
            roles.into_iter().fold(root.clone(), |issuer, role| {
                issuer.delegate(&Subject::new(role, "a".parse().unwrap()), always).unwrap()
            })
        };
        let (owner, credential) = (member([Role::OwnerCa, Role::Owner]), member([Role::HostCa, Role::Host]));
        let config = toml::from_str(&format!(
            "platform = 'sim'\nstate_dir = {:?}\ncollateral.fetch = false",
            dir.path()
        ))
        .unwrap();
        let host = Arc::new(Host {
            processor: Processor::open(&config).unwrap(),
            collateral: Collateral::open(&config).unwrap(),
            user: User { uid: 1, gid: 1 },
            deploy: DeployLink::new(String::new(), credential.clone()),
            root_vm: Default::default(),
            credential,
            config,
        });
        let fleet = Fleet::open(host.clone()).await.unwrap();
        let connect = async |caller| {
            let ((near, far), wanted) = (
                tokio::io::duplex(1 << 16),
                tls::Server { domain: root.domain.id(), role: Role::Host, now: Some(Time(0)) },
            );
            let (connected, (io, session)) = tokio::try_join!(
                tls::connect(near, wanted, caller),
                tls::accept(far, &host.credential, Time(0))
            )
            .unwrap();
            tokio::spawn(serve(io, server(host.clone(), fleet.clone(), Caller::Remote(session)), None));
            HostClient::new(channel(connected.io).await.unwrap())
        };

        let mut client = connect(Some(&owner)).await;
        ask("", client.list(Empty {})).await.unwrap();
        let refusals = [
            ask("", client.acquire(AcquireRequest::default())).await.unwrap_err(),
            ask("", client.attach_disks(AttachDisksRequest::default())).await.unwrap_err(),
            ask("", client.attach_network(AttachNetworkRequest::default())).await.unwrap_err(),
            ask("", client.label(LabelRequest::default())).await.unwrap_err(),
            ask("", client.wait(VmId::default())).await.unwrap_err(),
            ask("", client.release(VmId::default())).await.unwrap_err(),
            tunnel::open(&mut client, Open { id: "a".into(), as_owner: false }).await.unwrap_err(),
            ask("", connect(Some(&host.credential)).await.list(Empty {})).await.unwrap_err(),
        ];
        assert!(refusals.iter().all(|refusal| refusal.code == Code::WrongRole), "{refusals:?}");
        assert_eq!(
            ask("", connect(None).await.list(Empty {})).await.unwrap_err().code,
            Code::Unauthenticated
        );
    }
}

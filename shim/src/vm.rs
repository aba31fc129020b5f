//! A sandbox's VM: the Host Service's calls about it, and its agent's.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, bail};
use tcx_client::{Agent, Identity, Route, host};
use tcx_pki::{Code, Refusal};
use tcx_proto::{
    agent::{Exit, Open, ProcessId, Stdio, request::Call, response::Answer},
    host::{
        AcquireRequest, AttachDisksRequest, AttachNetworkRequest, Disks, LabelRequest, Labels, VmId,
        attach_disks_request::Layer,
    },
    refusal_of,
};
use tcx_transport::{ask, deadline, stream::Endpoint};
use tokio::{io::DuplexStream, sync::watch, task::JoinSet};

use crate::spec::Sizes;

const HOST: &str = "the Host Service";
/// Opening a hundred layers under emulation is slow.
const AGENT_TIMEOUT: Duration = Duration::from_secs(300);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub struct Vm {
    id: String,
    socket: PathBuf,
    agent: Agent,
    sizes: Sizes,
    end: watch::Receiver<Option<Refusal>>,
    _watcher: JoinSet<()>,
}

/// The VM's id on its host. Docker's and Kubernetes's ids are random; others are unique only in
/// their containerd namespace.
pub fn id(namespace: &str, sandbox: &str) -> String {
    let is_random = sandbox.len() == 64 && sandbox.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_random { sandbox.into() } else { format!("{namespace}.{sandbox}") }
}

/// Returns when nothing of the VM is left, or if there was none.
pub async fn release(socket: &Path, id: &str) -> Result<()> {
    ask(HOST, host::local(socket).await?.release(VmId { id: id.into() })).await?;
    Ok(())
}

impl Vm {
    /// A booted, attested VM, which ends with this process at the latest. The agent is called as
    /// `owner`, or else as the host. With no `cgroup`, it runs in the Host Service's.
    pub async fn acquire(
        socket: &Path,
        id: &str,
        sizes: Sizes,
        cgroup: &str,
        owner: Option<&Identity>,
    ) -> Result<Self> {
        let request = AcquireRequest {
            id: id.into(),
            memory_mib: sizes.memory_mib,
            vcpus: sizes.vcpus,
            end_with_caller: true,
            cgroup: cgroup.into(),
        };
        // The Host Service's boot timeout is the deadline.
        let acquired = host::local(socket)
            .await?
            .acquire(request)
            .await
            .map_err(|status| match tcx_proto::is_answer(&status) {
                true => refusal_of(status).context("cannot start the VM"),
                false => refusal_of(status).context(
                    "the Host Service ended as it started the VM; start the container again when it is back",
                ),
            })?
            .into_inner();

        let route = Route::local(socket, id);
        let agent = owner
            .map_or_else(|| Agent::as_host(route.clone()), |owner| Agent::as_owner(route.clone(), owner));
        let (announce, end) = watch::channel(None);
        let mut watcher = JoinSet::new();
        let ending = wait_for_end(socket.to_owned(), id.to_owned());
        watcher.spawn(async move { drop(announce.send_replace(Some(ending.await))) });
        Ok(Self {
            id: id.into(),
            socket: socket.into(),
            agent,
            sizes: Sizes { memory_mib: acquired.memory_mib, vcpus: acquired.vcpus, ..sizes },
            end,
            _watcher: watcher,
        })
    }

    /// If the Host Service is away, it ends the VM when it finds the shim gone.
    pub async fn release(&self) {
        if let Err(error) = release(&self.socket, &self.id).await {
            tracing::warn!("{error:#}");
        }
    }

    /// With the host's defaults filled in.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    pub async fn attach_disks(&self, layers: Vec<Layer>, writable_path: String) -> Result<Disks> {
        let request = AttachDisksRequest {
            id: self.id.clone(),
            layers,
            writable_mib: self.sizes.disk_mib,
            writable_path,
        };
        self.unless_ended(async { ask(HOST, host::local(&self.socket).await?.attach_disks(request)).await })
            .await
    }

    /// Moves the tap into `namespace`, and gives its name.
    pub async fn attach_network(&self, namespace: &Path) -> Result<String> {
        let request =
            AttachNetworkRequest { id: self.id.clone(), namespace: namespace.display().to_string() };
        Ok(self
            .unless_ended(async { ask(HOST, host::local(&self.socket).await?.attach_network(request)).await })
            .await?
            .name)
    }

    pub async fn label(&self, labels: Labels) -> Result<()> {
        ask(
            HOST,
            host::local(&self.socket)
                .await?
                .label(LabelRequest { id: self.id.clone(), labels: Some(labels) }),
        )
        .await?;
        Ok(())
    }

    /// A call to the agent, for which somebody is waiting.
    pub async fn call(&self, call: Call) -> Result<Option<Answer>> {
        self.unless_ended(deadline(AGENT_TIMEOUT, "the VM's agent", self.agent.call(call))).await
    }

    /// One that is made however long the agent is out of reach.
    pub async fn call_patiently(&self, call: Call) -> Result<Option<Answer>> {
        self.persist(|| self.agent.call(call.clone())).await
    }

    pub async fn wait(&self, process: &ProcessId) -> Result<Exit> {
        match self.call_patiently(Call::Wait(process.clone())).await? {
            Some(Answer::Exit(exit)) => Ok(exit),
            _ => bail!("the VM's agent gave no exit status"),
        }
    }

    pub async fn stream(&self, process: &ProcessId, stdio: Stdio, endpoint: &Endpoint) -> Result<()> {
        self.persist(|| self.agent.stream(process.clone(), stdio, endpoint)).await
    }

    pub async fn join(&self, open: Open, endpoint: &Endpoint) -> Result<()> {
        self.persist(|| self.agent.join(open.clone(), endpoint)).await
    }

    /// As [`Self::join`], for a stream that cannot resume.
    pub async fn join_once(&self, open: Open, endpoint: &Endpoint) -> Result<()> {
        self.unless_ended(async { self.agent.lane().await?.join(open, endpoint).await }).await
    }

    /// The agent's mutual-TLS port, for someone else to speak to.
    pub async fn dial_owners_port(&self) -> Result<DuplexStream> {
        self.unless_ended(Route::local(&self.socket, &self.id).dial(true)).await
    }

    pub async fn ended(&self) -> Refusal {
        let mut end = self.end.clone();
        let reason = end.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        reason
            .unwrap_or_else(|| Refusal::new(Code::Internal, "the shim lost sight of it"))
            .context("the VM ended")
    }

    /// For as long as the VM lives, a container outlasts any outage between it and the shim.
    async fn persist<T, F: Future<Output = tcx_pki::Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        self.unless_ended(async {
            loop {
                match attempt().await {
                    // The VM renews its certificate when the Deploy Service is back.
                    Err(refusal) if matches!(refusal.code, Code::Unavailable | Code::ExpiredCertificate) => {
                        tokio::time::sleep(RETRY_PAUSE).await
                    }
                    result => return result,
                }
            }
        })
        .await
    }

    async fn unless_ended<T>(&self, work: impl Future<Output = tcx_pki::Result<T>>) -> Result<T> {
        Ok(tokio::select! { biased; reason = self.ended() => Err(reason), result = work => result }?)
    }
}

async fn wait_for_end(socket: PathBuf, id: String) -> Refusal {
    loop {
        let wait =
            async { host::local(&socket).await?.wait(VmId { id: id.clone() }).await.map_err(refusal_of) };
        match wait.await {
            Ok(reason) => return reason.into_inner().into(),
            Err(refusal) if refusal.code == Code::NotFound => {
                return Refusal::new(Code::NotFound, "it was gone when the Host Service came back");
            }
            // The Host Service is away, and the VM may well be running.
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chosen_id_is_qualified_by_its_namespace() {
        assert_eq!(id("moby", &"a".repeat(64)), "a".repeat(64));
        assert_ne!(id("one", "web"), id("two", "web"));
    }
}

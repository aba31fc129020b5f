//! A sandbox's VM: the Host Service's calls about it, and its agent's.

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tcx_client::{Agent, Identity, Laps, Route, host::Host};
use tcx_pki::{Code, Digest, Refusal, random};
use tcx_proto::{
    agent::{Exit, Open, ProcessId, Stdio, request::Call, response::Answer},
    common::selector::Stored,
    host::{
        AcquireRequest, AttachDisksRequest, AttachNetworkRequest, AttachVolumeRequest, Disks, LabelRequest,
        Labels, Start, VmId, VolumeLuns, attach_disks_request::Layer, host_client::HostClient,
        speed_client::SpeedClient, storage_client::StorageClient, tenancy_client::TenancyClient,
    },
    refusal_of,
};
use tcx_transport::{CALL_TIMEOUT, ask, deadline, stream::Endpoint};
use tokio::{io::DuplexStream, sync::watch, task::JoinSet};

use crate::{
    config::Config,
    disk::Disk,
    remote::{self, Remote},
    spec::Sizes,
};

const HOST: &str = "the Host Service";
/// Opening a hundred layers under emulation is slow.
const AGENT_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_RENEWAL: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub struct Vm {
    id: String,
    host: Host,
    agent: Agent,
    sizes: Sizes,
    /// Of the sandbox's first start.
    pub laps: Laps,
    is_trusted: AtomicBool,
    end: watch::Receiver<Option<Refusal>>,
    _watcher: JoinSet<()>,
}

/// Where on its host a VM belongs.
pub struct Placement {
    /// Empty for the Host Service's.
    pub cgroup: String,
    /// In granted mode. It decides the VM's domain, and its launch data.
    pub grant: Option<Stored>,
    /// Empty for the grant's own.
    pub domain: String,
}

/// The VM's id on its host. Docker's and Kubernetes's ids are random; others are unique only in
/// their containerd namespace.
pub fn id(namespace: &str, sandbox: &str) -> String {
    let is_random = sandbox.len() == 64 && sandbox.bytes().all(|byte| byte.is_ascii_hexdigit());
    if is_random { sandbox.into() } else { format!("{namespace}.{sandbox}") }
}

/// The Host Service that was chosen for `bundle`.
pub fn host_of(config: &Config, bundle: &Path) -> Result<Host> {
    Remote::recorded(bundle)?.map_or_else(|| config.host(), |remote| Ok(remote.host))
}

/// Returns when nothing of the VM is left, or if there was none.
pub async fn release(host: &Host, id: &str) -> Result<()> {
    ask(HOST, host.connect().await?.release(VmId { id: id.into() })).await?;
    Ok(())
}

impl Vm {
    /// A booted, attested VM, which ends with this process, or a lease later. The agent is called as
    /// `owner`, or else as the host.
    pub async fn acquire(
        host: &Host,
        id: &str,
        sizes: Sizes,
        Placement { cgroup, grant, domain }: Placement,
        owner: Option<&Identity>,
        laps: Laps,
    ) -> Result<Self> {
        laps.note("prepare");
        let is_remote = matches!(host, Host::Network { .. });
        let request = AcquireRequest {
            id: id.into(),
            memory_mib: sizes.memory_mib,
            vcpus: sizes.vcpus,
            end_with_caller: !is_remote,
            attempt: random::<16>().into(),
            cgroup,
            grant,
            domain,
        };
        // The Host Service's boot timeout is the deadline.
        let acquire = |channel| {
            let request = request.clone();
            async move { HostClient::new(channel).acquire(request).await }
        };
        let acquired = match is_remote {
            true => remote::call(host, acquire).await.map_err(|refusal| refusal.context("cannot start the VM"))?,
            false => acquire(host.channel().await?)
                .await
                .map_err(|status| match tcx_proto::is_answer(&status) {
                    true => refusal_of(status).context("cannot start the VM"),
                    false => refusal_of(status).context(
                        "the Host Service ended as it started the VM; start the container again when it is back",
                    ),
                })?
                .into_inner(),
        };

        laps.note("acquire");

        let route = Route::Host { host: host.clone(), vm: id.into() };
        let agent = owner
            .map_or_else(|| Agent::as_host(route.clone()), |owner| Agent::as_owner(route.clone(), owner));
        let (announce, end) = watch::channel(None);
        let mut watcher = JoinSet::new();
        let ending = wait_for_end(host.clone(), id.to_owned());
        watcher.spawn(async move { drop(announce.send_replace(Some(ending.await))) });
        if is_remote {
            watcher.spawn(keep_leased(host.clone(), id.to_owned()));
        }
        Ok(Self {
            id: id.into(),
            host: host.clone(),
            agent,
            sizes: Sizes { memory_mib: acquired.memory_mib, vcpus: acquired.vcpus, ..sizes },
            laps,
            is_trusted: (!is_remote).into(),
            end,
            _watcher: watcher,
        })
    }

    /// If the Host Service is away, it ends the VM when it finds the shim gone.
    pub async fn release(&self) {
        if let Err(error) = release(&self.host, &self.id).await {
            tracing::warn!("{error:#}");
        }
    }

    /// Tells the host where the start's time went. An older one does not listen.
    pub fn report_start(&self) {
        let (host, start) = (
            self.host.clone(),
            Start { id: self.id.clone(), phases: self.laps.phases(), ..Start::default() },
        );
        tokio::spawn(async move { ask(HOST, SpeedClient::new(host.channel().await?).started(start)).await });
    }

    /// With the host's defaults filled in.
    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.host, Host::Network { .. })
    }

    /// The id of its key. Only an owner learns it.
    pub async fn key(&self) -> Result<Digest> {
        self.retry(|| self.agent.peer()).await?.context("the shim does not call as an owner")
    }

    /// Before anything secret is sent to a VM on another machine.
    pub async fn confirm_bind(&self, owner: &Identity, grant: Digest) -> Result<()> {
        let (key, route) = (self.key().await?, self.route());
        let confirm = || async {
            owner.confirm_bind(route.dial(true).await?, &owner.deploy().await?, key, grant).await
        };
        let confirmed = tokio::time::timeout(AGENT_TIMEOUT, self.persist(confirm)).await;
        confirmed.context("cannot reach the VM or the Deploy Service, to verify the VM")??;
        self.is_trusted.store(true, Relaxed);
        Ok(())
    }

    /// Whether it may be sent a secret.
    pub fn is_trusted(&self) -> bool {
        self.is_trusted.load(Relaxed)
    }

    /// The writable disk comes with the first layers.
    pub async fn attach_disks(&self, layers: Vec<Layer>, writable: Option<&Disk>) -> Result<Disks> {
        let writable = writable.map(|disk| disk.request(&self.id)).unwrap_or_default();
        let request =
            AttachDisksRequest { id: self.id.clone(), layers, writable_mib: self.sizes.disk_mib, ..writable };
        self.ask_host(request, |mut client, request| async move { client.attach_disks(request).await }).await
    }

    pub async fn attach_volume(&self, request: AttachVolumeRequest) -> Result<VolumeLuns> {
        let request = AttachVolumeRequest { vm: self.id.clone(), ..request };
        let attach = |channel| async { StorageClient::new(channel).attach(request.clone()).await };
        self.unless_ended(deadline(AGENT_TIMEOUT, HOST, remote::call(&self.host, attach))).await
    }

    /// Moves the tap into `namespace`, and gives its name.
    pub async fn attach_network(&self, namespace: &Path) -> Result<String> {
        let request =
            AttachNetworkRequest { id: self.id.clone(), namespace: namespace.display().to_string() };
        let attach = |mut client: HostClient<_>, request| async move { client.attach_network(request).await };
        Ok(self.ask_host(request, attach).await?.name)
    }

    /// Gives its address on a remote host's own network.
    pub async fn expose(&self) -> Result<Vec<u8>> {
        let expose =
            |channel| async { TenancyClient::new(channel).expose(VmId { id: self.id.clone() }).await };
        let address = self.unless_ended(remote::call(&self.host, expose)).await?.address;
        ensure!(address.len() == 4, "the host gave no address");
        Ok(address)
    }

    pub async fn label(&self, labels: Labels) -> Result<()> {
        let request = LabelRequest { id: self.id.clone(), labels: Some(labels) };
        self.ask_host(request, |mut client, request| async move { client.label(request).await })
            .await
            .map(drop)
    }

    async fn ask_host<R: Clone, T, F: Future<Output = tcx_proto::Reply<T>>>(
        &self,
        request: R,
        call: impl Fn(HostClient<tonic::transport::Channel>, R) -> F,
    ) -> Result<T> {
        let limit = if self.is_remote() { AGENT_TIMEOUT } else { CALL_TIMEOUT };
        self.unless_ended(deadline(
            limit,
            HOST,
            remote::call(&self.host, |channel| call(HostClient::new(channel), request.clone())),
        ))
        .await
    }

    fn route(&self) -> Route {
        Route::Host { host: self.host.clone(), vm: self.id.clone() }
    }

    /// A call to the agent, for which somebody is waiting.
    pub async fn call(&self, call: Call) -> Result<Option<Answer>> {
        self.unless_ended(deadline(
            AGENT_TIMEOUT,
            "the VM's agent",
            self.retry(|| self.agent.call(call.clone())),
        ))
        .await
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
        self.unless_ended(self.route().dial(true)).await
    }

    pub async fn ended(&self) -> Refusal {
        let mut end = self.end.clone();
        let reason = end.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        reason
            .unwrap_or_else(|| Refusal::new(Code::Internal, "the shim lost sight of it"))
            .context("the VM ended")
    }

    /// A remote host gets as long to come back as in [`remote::call`].
    async fn retry<T, F: Future<Output = tcx_pki::Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> tcx_pki::Result<T> {
        let began = Instant::now();
        loop {
            match attempt().await {
                Err(refusal)
                    if refusal.code == Code::Unavailable
                        && self.is_remote()
                        && began.elapsed() < remote::PATIENCE =>
                {
                    tokio::time::sleep(RETRY_PAUSE).await
                }
                result => return result,
            }
        }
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

async fn keep_leased(host: Host, id: String) {
    let on_one_connection = async || {
        let (channel, id) = (host.channel().await.ok()?, || VmId { id: id.clone() });
        loop {
            let lease = ask(HOST, TenancyClient::new(channel.clone()).renew(id())).await.ok()?;
            let pause = (Duration::from_secs(lease.seconds) / 4).clamp(RETRY_PAUSE, LONGEST_RENEWAL);
            // This ends with the connection. The next Host Service's lease may be shorter.
            if tokio::time::timeout(pause, HostClient::new(channel.clone()).wait(id())).await.is_ok() {
                return Some(());
            }
        }
    };
    loop {
        on_one_connection().await;
        tokio::time::sleep(RETRY_PAUSE).await;
    }
}

async fn wait_for_end(host: Host, id: String) -> Refusal {
    loop {
        let wait = async { host.connect().await?.wait(VmId { id: id.clone() }).await.map_err(refusal_of) };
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

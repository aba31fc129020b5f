//! Finding VMs, on this machine and on the domain's hosts. Nothing that a host says here is trusted.

use std::{collections::BTreeMap, env, path::PathBuf, process::Stdio, time::Duration};

use anyhow::{Result, bail};
use futures_util::future::join_all;
use tcx_client::{Deploy, Identity, Route, host::Host, kubectl::PodName, remote::Settings};
use tcx_pki::Refusal;
use tcx_proto::host::Vm;
use tcx_transport::deadline;
use tokio::{net::UnixStream, process::Command};

use crate::table::printable;

const LIST_TIMEOUT: Duration = Duration::from_secs(20);
const THIS_MACHINE: &str = "(here)";

#[derive(Clone)]
pub struct Found {
    pub host_name: String,
    pub route: Route,
    pub vm: Vm,
}

#[derive(Default)]
pub struct Survey {
    pub vms: Vec<Found>,
    /// Of the hosts that did not answer.
    pub failures: Vec<Refusal>,
}

/// This machine's Host Service, if there is one that this user may call.
pub async fn local() -> Option<(String, Host)> {
    let socket = PathBuf::from(env::var_os("TCX_HOST_SOCKET").unwrap_or_else(|| "/run/tcx/host.sock".into()));
    UnixStream::connect(&socket).await.ok().map(|_| (THIS_MACHINE.into(), Host::Local(socket)))
}

/// The domain's hosts, then this machine's.
pub async fn all(identity: &Identity, deploy: &Deploy) -> Result<Vec<(String, Host)>> {
    let now = deploy.now().await?;
    let mut network: BTreeMap<_, _> =
        deploy.hosts().await?.into_iter().map(|host| (host.name, host.address)).collect();
    // The settings may be those of an identity in another domain.
    let added = Settings::load(&Settings::path())?.filter(|settings| {
        Identity::load(&settings.home)
            .is_ok_and(|own| own.credential.domain.id() == identity.credential.domain.id())
    });
    network.extend(
        added
            .into_iter()
            .flat_map(|settings| settings.hosts)
            .map(|(name, address)| (name.to_string(), address)),
    );
    let network = network.into_iter().map(|(name, address)| {
        (name, Host::Network { address, credential: identity.credential.clone(), now })
    });
    Ok(network.chain(local().await).collect())
}

impl Survey {
    pub async fn of(hosts: Vec<(String, Host)>) -> Self {
        let lists =
            join_all(hosts.iter().map(|(_, host)| deadline(LIST_TIMEOUT, "its list of VMs", host.list())))
                .await;
        let mut survey = Self::default();
        for ((name, host), list) in hosts.into_iter().zip(lists) {
            match list {
                Err(refusal) => survey.failures.push(refusal.context(format!("host {name}"))),
                Ok(mut vms) => {
                    // This machine may be one of the domain's hosts too.
                    vms.retain(|vm| name != THIS_MACHINE || survey.vms.iter().all(|found| found.vm != *vm));
                    let found = |vm: Vm| Found {
                        host_name: name.clone(),
                        route: Route::Host { host: host.clone(), vm: vm.id.clone() },
                        vm,
                    };
                    survey.vms.extend(vms.into_iter().map(found));
                }
            }
        }
        survey
    }

    /// As in Docker: a whole id, else a name, else the beginning of an id.
    pub async fn find(self, container: &str) -> Result<Found> {
        let is_whole = self.vms.iter().any(|found| found.vm.id == container);
        let whole = if is_whole { Some(container.into()) } else { docker_id(container).await };
        let matches = |id: &str| {
            whole.as_ref().map_or(!container.is_empty() && id.starts_with(container), |whole| id == whole)
        };
        let absent = format!(
            "container {container:?} (a pod is written NAMESPACE/POD); it must be running, with `--runtime tcx`"
        );
        self.only(container, &absent, |vm| matches(&vm.id))
    }

    pub fn find_pod(self, pod: &PodName) -> Result<Found> {
        let name = pod.to_string();
        let absent = format!("pod {name}; it must be running, with a runtime class of tcx");
        self.only(&name, &absent, |vm| vm.labels.as_ref().is_some_and(|labels| labels.pod == name))
    }

    fn only(&self, name: &str, absent: &str, matches: impl Fn(&Vm) -> bool) -> Result<Found> {
        match &self.vms.iter().filter(|found| matches(&found.vm)).collect::<Vec<_>>()[..] {
            [only] => Ok((*only).clone()),
            [] => {
                let failures: String = self.failures.iter().map(|failure| format!("\n  {failure}")).collect();
                bail!("no host has a VM of yours for {absent}, and `tcx ps` must show it{failures}")
            }
            several => {
                let places: Vec<_> = several
                    .iter()
                    .map(|found| format!("{} on {}", printable(&found.vm.id), found.host_name))
                    .collect();
                bail!("{name:?} could be any of {}; give more of its id", places.join(", "))
            }
        }
    }
}

async fn docker_id(name: &str) -> Option<String> {
    let mut docker = Command::new("docker");
    docker
        .args(["container", "inspect", "--format={{.Id}}", "--", name])
        .stdin(Stdio::null())
        .kill_on_drop(true);
    let output = tokio::time::timeout(LIST_TIMEOUT, docker.output()).await.ok()?.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().into())
}

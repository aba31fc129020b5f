//! From what a user calls a container or a pod to a way to its VM. None of it is trusted.

use std::str::FromStr;

use anyhow::{Context, Result, bail};
use tcx_client::{
    Deploy, Identity, Route,
    kubectl::{self, Pod, PodName},
};
use tcx_pki::{Code, Refusal};

use crate::hosts::{self, Found, Survey};

#[derive(Clone)]
pub enum Target {
    Container(String),
    Pod(PodName),
}

pub struct Place {
    pub route: Route,
    pub claim: Claim,
}

/// What a VM is said to be.
pub enum Claim {
    Container,
    /// With the grant that the pod names.
    Pod(Option<String>),
}

impl FromStr for Target {
    type Err = Refusal;

    fn from_str(text: &str) -> tcx_pki::Result<Self> {
        // Docker takes its own names with a leading slash too.
        if text.trim_start_matches('/').contains('/') {
            text.parse().map(Self::Pod)
        } else {
            Ok(Self::Container(text.into()))
        }
    }
}

impl Target {
    pub const HELP: &str =
        "NAMESPACE/POD, or a container: its name in the local Docker, its id, or the beginning of its id";

    /// A pod is looked for in the cluster, and at the hosts only if there is no cluster to ask.
    pub async fn find(&self, identity: &Identity, deploy: &Deploy) -> Result<Place> {
        if let Self::Pod(name) = self {
            match kubectl::pod(name).await {
                Ok(Some(pod)) if pod.has_ended => {
                    bail!(
                        "pod {name} has ended, and its VM with it; `kubectl logs POD | tcx logs -` opens its log"
                    )
                }
                Ok(pod) => {
                    let absent = || {
                        format!(
                            "the cluster has no pod {name}; write NAMESPACE/POD, as `kubectl get pods --all-namespaces` shows them"
                        )
                    };
                    return pod.map(Place::from).with_context(absent);
                }
                Err(refusal) => do_without_cluster(&refusal),
            }
        }
        Ok(self.place(self.among(Survey::of(hosts::all(identity, deploy).await?).await).await?))
    }

    /// Its place, if this machine runs it in local mode.
    pub async fn in_local_mode_here(&self) -> Option<Place> {
        let found = self.among(Survey::of(vec![hosts::local().await?]).await).await.ok()?;
        (found.vm.labels.as_ref()?.mode == "local").then(|| self.place(found))
    }

    async fn among(&self, survey: Survey) -> Result<Found> {
        match self {
            Self::Container(container) => survey.find(container).await,
            Self::Pod(name) => survey.find_pod(name),
        }
    }

    fn place(&self, Found { route, vm, .. }: Found) -> Place {
        let claim = match self {
            Self::Container(_) => Claim::Container,
            Self::Pod(_) => {
                Claim::Pod(vm.labels.map(|labels| labels.grant).filter(|grant| !grant.is_empty()))
            }
        };
        Place { route, claim }
    }
}

/// Says why the cluster was not asked, unless there is no kubectl at all.
pub fn do_without_cluster(refusal: &Refusal) {
    if refusal.code != Code::Unsupported {
        eprintln!("tcx: asking only the hosts, as the cluster gave no answer: {}", refusal.message);
    }
}

impl From<Pod> for Place {
    fn from(pod: Pod) -> Self {
        Self { route: Route::pod(pod.name), claim: Claim::Pod(pod.grant) }
    }
}

impl Place {
    /// Runs `connect`, which must change nothing. If kubectl ends under it, it runs once more.
    pub async fn reach<T>(&self, connect: impl AsyncFn() -> tcx_pki::Result<T>) -> tcx_pki::Result<T> {
        let is_broken = |refusal: &Refusal| refusal.code == Code::Unavailable;
        let first = connect().await;
        let Route::Pod(route) = &self.route else { return first };
        if !first.as_ref().is_err_and(is_broken) || route.failure().await.is_none() {
            return first;
        }
        match connect().await {
            Err(refusal) if is_broken(&refusal) => Err(route
                .failure()
                .await
                .unwrap_or(refusal)
                .context("cannot reach the pod's VM; it must be running, with a runtime class of tcx")),
            second => second,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slash_within_makes_a_pod() {
        assert!(matches!("shop/web".parse(), Ok(Target::Pod(_))));
        assert!(
            ["web", "/web", "0123abc"].iter().all(|text| matches!(text.parse(), Ok(Target::Container(_))))
        );
        assert!("a/b/c".parse::<Target>().is_err());
    }
}

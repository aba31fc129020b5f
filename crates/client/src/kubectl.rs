//! Finding pods with `kubectl`. Nothing that it or the cluster says is trusted.

use std::{fmt, io, process::Stdio, str::FromStr};

use tcx_pki::{Refusal, Result, refusal, require};
use tcx_transport::{CALL_TIMEOUT, deadline};
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
};

/// One line for a pod, which [`Pod::parse`] reads.
const LINE: &str = r#"{.metadata.namespace}/{.metadata.name}{"\t"}{.status.phase}{"\t"}{.metadata.deletionTimestamp}{"\t"}{.metadata.annotations.io\.tcx\.grant}{"\n"}"#;
const MAX_LISTING: u64 = 64 << 20;
const MAX_COMPLAINT: usize = 4096;
const MAX_NAME: usize = 253;

/// `NAMESPACE/POD`. kubectl can take neither part for an option.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodName {
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl FromStr for PodName {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<Self> {
        let is_name = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric()) && tcx_policy::is_plain_name(part, MAX_NAME)
        };
        let parts = text.split_once('/').filter(|(namespace, name)| is_name(namespace) && is_name(name));
        let (namespace, name) =
            parts.ok_or_else(|| refusal!(Malformed, "{text:?} is not a pod's name: write NAMESPACE/POD"))?;
        Ok(Self { namespace: namespace.into(), name: name.into() })
    }
}

impl fmt::Display for PodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Pod {
    pub name: PodName,
    /// Its annotation `io.tcx.grant`.
    pub grant: Option<String>,
    /// It has succeeded or failed, and so has no VM.
    pub has_ended: bool,
    /// It is being deleted.
    pub is_ending: bool,
}

impl Pod {
    fn parse(line: &str) -> Option<Self> {
        let [name, phase, deleted, grant] = line.splitn(4, '\t').collect::<Vec<_>>().try_into().ok()?;
        Some(Self {
            name: name.parse().ok()?,
            grant: (!grant.is_empty()).then(|| grant.to_ascii_lowercase()),
            has_ended: matches!(phase, "Succeeded" | "Failed"),
            is_ending: !deleted.is_empty(),
        })
    }
}

/// `None` if the cluster has no such pod. The code is `Unsupported` if there is no kubectl.
pub async fn pod(name: &PodName) -> Result<Option<Pod>> {
    let found = get(&["--namespace", &name.namespace, &name.name, "--ignore-not-found"], LINE).await?;
    Ok(found.into_iter().find(|pod| pod.name == *name))
}

/// Those of one namespace. Without it: of all, or of the kubeconfig's if its user may not list all.
pub async fn pods(namespace: Option<&str>) -> Result<Vec<Pod>> {
    let lines = format!("{{range .items[*]}}{LINE}{{end}}");
    match namespace {
        Some(namespace) => get(&[&format!("--namespace={namespace}")], &lines).await,
        None => match get(&["--all-namespaces"], &lines).await {
            Err(refusal) if refusal.code == tcx_pki::Code::Unauthenticated => get(&[], &lines).await,
            listed => listed,
        },
    }
}

async fn get(arguments: &[&str], template: &str) -> Result<Vec<Pod>> {
    let mut kubectl = Command::new("kubectl");
    kubectl.args(["get", "pods"]).args(arguments).arg(format!("--output=jsonpath={template}"));
    kubectl.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::NotFound => refusal!(Unsupported, "there is no kubectl on the PATH"),
        _ => refusal!(Unavailable, "cannot run kubectl: {error}"),
    };
    let mut child = kubectl.spawn().map_err(failed)?;
    let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).ok_or_else(no_pipes)?;
    deadline(CALL_TIMEOUT, "kubectl", async {
        let mut listing = Vec::new();
        let read = async { stdout.take(MAX_LISTING).read_to_end(&mut listing).await };
        let (length, complaint) = tokio::join!(read, last_words(stderr));
        require!((length.map_err(failed)? as u64) < MAX_LISTING, Malformed, "kubectl's list is too long");
        if !child.wait().await.map_err(failed)?.success() {
            return Err(complaint);
        }
        Ok(String::from_utf8_lossy(&listing).lines().filter_map(Pod::parse).collect())
    })
    .await
}

pub(crate) fn no_pipes() -> Refusal {
    refusal!(Internal, "kubectl was started without its pipes")
}

/// Reads kubectl's standard error to its end, and gives its last line as a refusal.
pub(crate) async fn last_words(mut stderr: impl AsyncRead + Unpin) -> Refusal {
    let mut said = Vec::new();
    while matches!(stderr.read_buf(&mut said).await, Ok(1..)) {
        said.drain(..said.len().saturating_sub(MAX_COMPLAINT));
    }
    let said = String::from_utf8_lossy(&said);
    let line = said.trim().lines().last().unwrap_or("it ended, and gave no reason");
    let line = line.replace(char::is_control, " ");
    // Asking again would not help with the first three.
    if line.contains("pod is not running") {
        refusal!(NotFound, "the pod is not running, and `kubectl describe pod` says why (kubectl: {line})")
    } else if line.contains("(NotFound)") {
        refusal!(NotFound, "kubectl: {line}")
    } else if line.contains("forbidden") {
        refusal!(Unauthenticated, "kubectl: {line}")
    } else {
        refusal!(Unavailable, "kubectl: {line}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pods_name_is_never_an_option() {
        assert_eq!("shop/web-0.a".parse::<PodName>().unwrap().to_string(), "shop/web-0.a");
        for text in ["web", "/web", "shop/", "a/b/c", "--server/x", "shop/--kubeconfig", "shop/a b"] {
            assert!(text.parse::<PodName>().is_err(), "{text}");
            assert_eq!(Pod::parse(&format!("{text}\tRunning\t\t0123456789ab")), None);
        }
    }
}

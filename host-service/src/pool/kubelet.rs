//! Keeping the pool's memory from the scheduler, with a static pod that asks for it and does nothing.
//!
//! Unlike `systemReserved`, that adds to what the node reserves already, and needs no restart of the kubelet.

use std::{fs, io::ErrorKind, path::PathBuf};

use serde::Deserialize;
use serde_json::json;
use tcx_pki::{Result, require};
use tcx_proto::sizes::BESIDE_VM_MIB;

use crate::{config::Config, error::During};

const FILE: &str = "tcx-pool.json";
/// The kubelet passes over names that begin with a dot.
const DRAFT: &str = ".tcx-pool.json";

/// `[kubelet]` in the configuration.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kubelet {
    static_pods: PathBuf,
    pause_image: String,
}

impl Kubelet {
    pub(super) fn check(&self) -> Result<()> {
        require!(self.static_pods.is_absolute(), Malformed, "kubelet.static_pods must be an absolute path");
        require!(!self.pause_image.is_empty(), Malformed, "kubelet.pause_image must name an image");
        Ok(())
    }
}

/// The pod outlasts the service, so that no other takes the pool's memory during a restart.
pub fn reserve(config: &Config) -> Result<()> {
    let Some(Kubelet { static_pods, pause_image }) = &config.kubelet else { return Ok(()) };
    let (mib, path, draft) =
        (config.pool_mib(BESIDE_VM_MIB), static_pods.join(FILE), static_pods.join(DRAFT));
    let pod = json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tcx-pool", "namespace": "kube-system"},
        "spec": {
            "hostNetwork": true, "priorityClassName": "system-node-critical", "priority": 2_000_001_000,
            "containers": [{
                "name": "pause", "image": pause_image, "imagePullPolicy": "IfNotPresent",
                "resources": {"requests": {"memory": format!("{mib}Mi")}},
            }],
        },
    });
    let written = match mib {
        0 => {
            fs::remove_file(&path).or_else(|e| if e.kind() == ErrorKind::NotFound { Ok(()) } else { Err(e) })
        }
        _ => fs::write(&draft, pod.to_string()).and_then(|()| fs::rename(&draft, &path)),
    };
    written.during(format_args!(
        "write {}; kubelet.static_pods must be the kubelet's staticPodPath",
        path.display()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pod_asks_for_the_whole_pool_and_goes_with_it() {
        let dir = tempfile::tempdir().unwrap();
        let reserve_for = |pool: &str| {
            let text =
                format!("pool = [{pool}]\nkubelet = {{static_pods = {:?}, pause_image = 'p'}}", dir.path());
            reserve(&toml::from_str(&text).unwrap()).unwrap();
            fs::read_to_string(dir.path().join(FILE)).ok()
        };
        assert!(reserve_for("{vms = 2}, {vms = 1, memory_mib = 200}").unwrap().contains("\"1704Mi\""));
        assert_eq!((reserve_for(""), reserve_for("{vms = 0}")), (None, None));
    }
}

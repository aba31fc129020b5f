//! The ids of a chart's grants and images, as a values file for Helm.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use serde_json::json;
use tcx_kube::{Pinned, Workload};
use tcx_pki::Digest;

/// Each workload's name is its key.
pub fn check(workloads: &[Workload]) -> Result<()> {
    let mut keys = BTreeSet::new();
    for workload in workloads {
        ensure!(
            keys.insert(key(workload)),
            "{}: two workloads are called {}, so --values cannot tell them apart; rename one",
            workload.place,
            key(workload)
        );
    }
    Ok(())
}

pub fn text(workloads: &[Workload], ids: &[Digest], pinned: &BTreeMap<String, Pinned>) -> String {
    let mut text = "# Written by `tcx grant -f`. A change to a pod needs another grant.\ntcx:\n".to_owned();
    for (workload, id) in workloads.iter().zip(ids) {
        text += &format!("  {}:\n    grant: \"{id}\"\n    images:\n", json!(key(workload)));
        for (container, image) in workload.images() {
            let reference = pinned.get(image).map(|pinned| &pinned.reference);
            text += &format!("      {}: {}\n", json!(container), json!(reference));
        }
    }
    text
}

fn key(workload: &Workload) -> &str {
    workload.name.split_once('/').map_or(&workload.name, |(_, name)| name)
}

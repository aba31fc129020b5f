//! The ids of a chart's grants and images, as a values file for Helm.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Result, ensure};
use serde_json::json;
use tcx_kube::{Input, Pinned, Workload};
use tcx_pki::Digest;

/// Each workload's name is its key, and the file that is to be replaced must hold nothing else.
pub fn check(workloads: &[Workload], path: &Path) -> Result<()> {
    let earlier = if path.is_file() { fs::read(path)? } else { Vec::new() };
    ensure!(
        Input::parse(&[(String::new(), earlier)]).is_ok_and(|input| input.has_only_ids()),
        "{} has other values than tcx's, which would be lost; name a file of its own",
        path.display()
    );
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

pub fn text(
    workloads: &[Workload],
    domain: Digest,
    ids: &[Digest],
    pinned: &BTreeMap<String, Pinned>,
) -> String {
    let mut text = "# Written by `tcx grant -f`. A change to a pod needs another grant.\ntcx:\n".to_owned();
    for (workload, id) in workloads.iter().zip(ids) {
        text += &format!(
            "  {}:\n    domain: \"{domain}\"\n    grant: \"{id}\"\n    images:\n",
            json!(key(workload))
        );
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

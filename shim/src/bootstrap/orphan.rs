//! Noticing that the container has been removed behind the shim's back.
//!
//! If containerd or dockerd dies during a start, Docker takes the start for failed, and `docker rm` then
//! removes the container's files without a word to its task. That would leave a VM running for ever.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use serde_json::Value;

const INTERVAL: Duration = Duration::from_secs(3);

/// Returns when the files of the container in `bundle` are gone.
pub async fn removed(bundle: &Path) {
    let signs = signs(bundle);
    // A spec that cannot be read fails the container's creation, with the reason.
    while !signs.as_deref().is_some_and(are_gone) {
        tokio::time::sleep(INTERVAL).await;
    }
}

/// The root, and the engine's own file for `/etc/hostname` if there is one: Docker removes the root's
/// directory whenever it unmounts it, but that file only with the container.
fn signs(bundle: &Path) -> Option<Vec<PathBuf>> {
    let spec: Value = serde_json::from_slice(&fs::read(bundle.join("config.json")).ok()?).ok()?;
    let mounts = spec["mounts"].as_array().into_iter().flatten();
    let hostname =
        mounts.filter(|mount| mount["destination"] == "/etc/hostname").map(|mount| &mount["source"]);
    hostname.chain([&spec["root"]["path"]]).map(|path| Some(bundle.join(path.as_str()?))).collect()
}

fn are_gone(signs: &[PathBuf]) -> bool {
    signs.iter().all(|path| matches!(path.try_exists(), Ok(false)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_that_is_only_unmounted_is_no_removal() {
        let bundle = tempfile::tempdir().unwrap();
        let spec =
            r#"{"root": {"path": "gone"}, "mounts": [{"destination": "/etc/hostname", "source": "name"}]}"#;
        fs::write(bundle.path().join("config.json"), spec).unwrap();
        let signs = signs(bundle.path()).unwrap();
        assert!(are_gone(&signs));
        fs::write(bundle.path().join("name"), "").unwrap();
        assert!(!are_gone(&signs));
    }
}

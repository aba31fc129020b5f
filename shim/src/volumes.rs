//! The kubelet's volumes, known by where it keeps them: below `pods/UID`, in
//! `volumes/PLUGIN/NAME`, `volume-subpaths/NAME/CONTAINER/INDEX` and `containers/CONTAINER/RUN`.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use tcx_policy::pod::Scratch;

const EMPTY_DIR: &str = "kubernetes.io~empty-dir";
const COPIED: [&str; 4] = [
    "kubernetes.io~configmap",
    "kubernetes.io~secret",
    "kubernetes.io~projected",
    "kubernetes.io~downward-api",
];

#[derive(Debug, PartialEq, Eq)]
pub enum Volume {
    Scratch(Scratch),
    Copied,
    Message,
}

impl Volume {
    /// `None` for any other files of the host's, such as a claim's.
    pub fn at(source: &Path, read_only: bool) -> Result<Option<Self>> {
        let parts: Vec<_> = source.iter().map(|part| part.to_str().unwrap_or_default()).collect();
        let (plugin, name, whole) = match parts[..] {
            [.., "pods", _, "containers", _, _] => return Ok(Some(Self::Message)),
            [.., "pods", _, "volumes", plugin, name] => (plugin, name, source.to_owned()),
            [.., "pods", _, "volume-subpaths", name, _, _] => {
                let pod: PathBuf = parts[..parts.len() - 4].iter().collect();
                let all = COPIED.into_iter().chain([EMPTY_DIR]);
                let mut all = all.map(|plugin| (plugin, name, pod.join("volumes").join(plugin).join(name)));
                let Some(found) = all.find(|(.., whole)| whole.is_dir()) else { return Ok(None) };
                found
            }
            _ => return Ok(None),
        };
        if plugin != EMPTY_DIR {
            return Ok(COPIED.contains(&plugin).then_some(Self::Copied));
        }
        let (own, space) = (fs::metadata(&whole)?, rustix::fs::statfs(&whole)?);
        let is_mount = own.dev() != fs::metadata(whole.join(".."))?.dev();
        ensure!(
            !is_mount || space.f_type == libc::TMPFS_MAGIC,
            "the guest has no huge pages; use another medium"
        );
        let sub_path = find(&whole, &fs::metadata(source)?)?.context("its subPath is not in its volume")?;
        Ok(Some(Self::Scratch(Scratch {
            volume: name.parse()?,
            sub_path: sub_path.strip_prefix(&whole)?.to_string_lossy().into(),
            read_only,
            memory: is_mount.then_some(space.f_blocks.saturating_mul(space.f_bsize.unsigned_abs())),
            group: (own.mode() & libc::S_ISGID != 0).then_some(own.gid()),
        })))
    }
}

/// The kubelet mounts a sub-path without saying which. The host's side holds only those directories.
fn find(path: &Path, wanted: &fs::Metadata) -> Result<Option<PathBuf>> {
    let here = fs::symlink_metadata(path)?;
    if (here.dev(), here.ino()) == (wanted.dev(), wanted.ino()) {
        return Ok(Some(path.into()));
    }
    for entry in here.is_dir().then(|| fs::read_dir(path)).transpose()?.into_iter().flatten() {
        if let Some(found) = find(&entry?.path(), wanted)? {
            return Ok(Some(found));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_is_known_by_its_place() {
        let home = tempfile::tempdir().unwrap();
        let pod = home.path().join("pods/uid");
        for directory in [
            "volumes/kubernetes.io~empty-dir/work/a/b",
            "volumes/kubernetes.io~secret/key",
            "volume-subpaths/work/app",
        ] {
            fs::create_dir_all(pod.join(directory)).unwrap();
        }
        std::os::unix::fs::symlink(
            pod.join("volumes/kubernetes.io~empty-dir/work/a/b"),
            pod.join("volume-subpaths/work/app/0"),
        )
        .unwrap();
        let at = |path: &str| Volume::at(&pod.join(path), true).unwrap();
        let scratch = |sub_path: &str| {
            Some(Volume::Scratch(Scratch {
                volume: "work".parse().unwrap(),
                sub_path: sub_path.into(),
                read_only: true,
                memory: None,
                group: None,
            }))
        };
        assert_eq!(at("volumes/kubernetes.io~empty-dir/work"), scratch(""));
        assert_eq!(at("volume-subpaths/work/app/0"), scratch("a/b"));
        assert_eq!(
            [at("volumes/kubernetes.io~secret/key"), at("volume-subpaths/key/app/1")],
            [Some(Volume::Copied), Some(Volume::Copied)]
        );
        assert_eq!(at("containers/app/1f"), Some(Volume::Message));
        assert_eq!(
            [at("volumes/kubernetes.io~nfs/data"), at("volume-subpaths/data/app/2"), at("etc-hosts")],
            [None, None, None]
        );
    }
}

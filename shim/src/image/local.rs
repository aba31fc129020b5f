//! An ordinary image's layers, converted to disks.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use tcx_image::convert::{self, Cache, Converted};
use tcx_layer::OwnerSecret;
use tcx_proto::host::attach_disks_request::Layer;

use super::overlay::Overlay;

/// A directory that is one layer.
#[derive(Debug, PartialEq, Eq)]
enum Source {
    /// Part of the image: it never changes, and other containers share it.
    Shared(PathBuf),
    Private(PathBuf),
}

pub fn disk_of(Converted { layer, disk, .. }: &Converted) -> Layer {
    Layer { digest: layer.digest.to_string(), path: disk.display().to_string() }
}

/// The layers of `root`, lowest first. They are public, unless there is a `secret` to seal them with.
pub async fn convert(
    cache_dir: PathBuf,
    bundle: PathBuf,
    root: PathBuf,
    secret: Option<OwnerSecret>,
) -> Result<Vec<Converted>> {
    let sources = mounted_sources(root)?;
    let cache = Arc::new(Cache::sealing(&cache_dir, secret.clone())?);
    // The bundle is in memory, and containerd links a directory on disk into it.
    let scratch = Some(bundle.join("work")).filter(|work| work.is_dir()).unwrap_or(bundle);

    let conversions = sources.into_iter().enumerate().map(|(index, source)| {
        let (cache, secret, disk) =
            (cache.clone(), secret.clone(), scratch.join(format!("tcx-layer-{index}")));
        let work = move || match source {
            Source::Shared(dir) => cache.convert(&dir),
            Source::Private(dir) => convert::sealing(&dir, &disk, secret.as_ref()),
        };
        async { tokio::task::spawn_blocking(work).await? }
    });
    let conversions: Vec<_> = conversions.collect();
    let layers = stream::iter(conversions)
        .buffered(std::thread::available_parallelism().map_or(1, usize::from))
        .try_collect()
        .await?;

    tokio::task::spawn_blocking(move || {
        if let Err(error) = cache.prune() {
            tracing::warn!("cannot prune the layer cache: {error:#}");
        }
    });
    Ok(layers)
}

/// How many layers [`convert`] would give.
pub fn count_layers(root: &Path) -> Result<usize> {
    Ok(mounted_sources(root.into())?.len())
}

fn mounted_sources(root: PathBuf) -> Result<Vec<Source>> {
    let mountinfo = fs::read("/proc/self/mountinfo").context("cannot list the mounts")?;
    sources(Overlay::at(&root, &mountinfo), root)
}

fn sources(overlay: Option<Overlay>, root: PathBuf) -> Result<Vec<Source>> {
    let whole = || Ok(vec![Source::Private(root.clone())]);
    let Some(overlay) = overlay else { return whole() };
    let Some(Overlay { lower, upper }) = overlay.resolve(&root) else { return whole() };

    let is_dockers_init = |dir: &Path| {
        dir.parent().is_some_and(|parent| parent.as_os_str().as_encoded_bytes().ends_with(b"-init"))
    };
    let mut sources: Vec<_> = lower
        .into_iter()
        .rev()
        .map(|dir| if is_dockers_init(&dir) { Source::Private(dir) } else { Source::Shared(dir) })
        .collect();
    if let Some(upper) = upper
        && fs::read_dir(&upper).with_context(|| format!("cannot list {}", upper.display()))?.next().is_some()
    {
        sources.push(Source::Private(upper));
    }
    Ok(sources)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_images_own_layers_are_shared() {
        let home = tempfile::tempdir().unwrap();
        let at = |path: &str| home.path().canonicalize().unwrap().join(path);
        for dir in ["base/diff", "c-init/diff", "c/diff", "c/merged", "l"] {
            fs::create_dir_all(at(dir)).unwrap();
        }
        std::os::unix::fs::symlink("../c-init/diff", at("l/I")).unwrap();
        // With many layers, Docker mounts from its own directory, by relative paths.
        let found = |top: &str| {
            let overlay = Overlay { lower: vec![top.into(), at("base/diff")], upper: Some("c/diff".into()) };
            sources(Some(overlay), at("c/merged")).unwrap()
        };

        assert_eq!(found("l/I"), [Source::Shared(at("base/diff")), Source::Private(at("c-init/diff"))]);
        fs::write(at("c/diff/copied"), "").unwrap();
        assert_eq!(found("l/I")[2], Source::Private(at("c/diff")));
        assert_eq!(found("l/gone"), [Source::Private(at("c/merged"))]);
    }
}

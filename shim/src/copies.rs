//! Copying the kubelet's ConfigMap, Secret, projected and downward-API volumes in, and keeping them fresh.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tcx_proto::agent::{Fill, fill::File, request::Call};

use crate::vm::Vm;

/// The kubelet points this link at a new directory for each change.
const CURRENT: &str = "..data";
/// A host has few watchers to give, and the kubelet itself takes up to a minute.
const POLL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Copies(Vec<Volume>);

struct Volume {
    container: String,
    path: String,
    source: PathBuf,
    /// `None` for a sub-path, which never changes.
    version: Option<PathBuf>,
}

impl Copies {
    /// With their first files.
    pub fn read(container: &str, sources: &BTreeMap<String, PathBuf>) -> Result<(Self, Vec<Fill>)> {
        let volumes = sources.iter().map(|(path, source)| Volume {
            container: container.into(),
            path: path.clone(),
            source: source.clone(),
            version: None,
        });
        let mut copies = Self(volumes.collect());
        let fills = copies.0.iter_mut().map(Volume::read).collect::<Result<_>>()?;
        Ok((copies, fills))
    }

    /// For as long as it is polled. After a refusal the container keeps the files that it has.
    pub async fn follow(mut self, vm: &Vm) -> Infallible {
        while self.0.iter().any(|volume| volume.version.is_some()) {
            tokio::time::sleep(POLL).await;
            for volume in self.0.iter_mut().filter(|volume| volume.version != volume.current()) {
                if let Err(error) = async { vm.call_patiently(Call::Fill(volume.read()?)).await }.await {
                    tracing::warn!("{} is not updated: {error:#}", volume.path);
                }
            }
        }
        std::future::pending().await
    }
}

impl Volume {
    fn current(&self) -> Option<PathBuf> {
        fs::read_link(self.source.join(CURRENT)).ok()
    }

    fn read(&mut self) -> Result<Fill> {
        loop {
            self.version = self.current();
            let root = self.version.as_ref().map_or(self.source.clone(), |version| self.source.join(version));
            let mut files = Vec::new();
            let outcome = collect(&root, &root, &mut files);
            if self.version == self.current() {
                outcome.with_context(|| format!("cannot copy the volume at {}", self.path))?;
                return Ok(Fill { container: self.container.clone(), path: self.path.clone(), files });
            }
        }
    }
}

fn collect(root: &Path, path: &Path, files: &mut Vec<File>) -> Result<()> {
    let (metadata, name) = (fs::symlink_metadata(path)?, path.strip_prefix(root)?.to_string_lossy());
    if metadata.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| collect(root, &entry?.path(), files));
    }
    ensure!(metadata.is_file(), "{name:?} is a link or a special file, and only regular files are copied in");
    let (mode, user, group) = (metadata.mode() & 0o777, metadata.uid(), metadata.gid());
    files.push(File { name: name.into(), mode, user, group, contents: fs::read(path)? });
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_the_current_regular_files_are_copied() {
        let home = tempfile::tempdir().unwrap();
        let at = |path: &str| home.path().join(path);
        fs::create_dir_all(at("..1/d")).unwrap();
        fs::write(at("..1/d/a"), "text").unwrap();
        symlink("..1", at(CURRENT)).unwrap();
        symlink("..data/d", at("d")).unwrap();
        let read = |source| {
            let (_, fills) = Copies::read("c", &[("/v".into(), source)].into())?;
            anyhow::Ok(fills[0].files.iter().map(|file| file.name.clone()).collect::<Vec<_>>())
        };
        assert_eq!([read(home.path().into()).unwrap(), read(at("..1/d/a")).unwrap()], [["d/a"], [""]]);
        symlink("/etc/passwd", at("..1/link")).unwrap();
        assert!(format!("{:#}", read(home.path().into()).unwrap_err()).contains("only regular files"));
    }
}

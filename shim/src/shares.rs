//! Serving bind mounts and named volumes to the guest.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tcx_proto::agent::{Open, open};
use tcx_share::{MAX_MESSAGE, Share};
use tcx_transport::stream::Endpoint;
use tokio::task::JoinSet;

use crate::{spec::Bind, vm::Vm};

/// By their paths in the container.
pub struct Shares(Vec<(String, Share)>);

impl Shares {
    pub fn open(binds: &BTreeMap<String, Bind>) -> Result<Self> {
        if !binds.is_empty() {
            // The server takes fewer files at a time if this fails.
            let most = getrlimit(Resource::Nofile).maximum;
            let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        }
        let open = |(path, bind): (&String, &Bind)| {
            let share = Share::open(&bind.source, !bind.is_writable)?;
            ensure!(
                bind.is_recursive || !has_mounts_below(&bind.source)?,
                "the VM would see the mounts below {}; make the bind mount recursive, or choose another directory",
                bind.source.display()
            );
            Ok((path.clone(), share))
        };
        Ok(Self(binds.iter().map(open).collect::<Result<_>>()?))
    }

    /// Until the result is dropped. The agent refuses a path that the grant does not name.
    /// Only a pod's container needs to give its name and its id.
    pub fn serve(self, vm: &Arc<Vm>, granted_as: &str, container: &str) -> JoinSet<()> {
        let mut tasks = JoinSet::new();
        for (path, share) in self.0 {
            let (ours, servers) = tokio::io::duplex(MAX_MESSAGE as usize);
            let ((replies, requests), vm) = (tokio::io::split(ours), vm.clone());
            tasks.spawn(share.serve(servers));
            let share = Some(open::Share {
                granted_as: granted_as.into(),
                container: container.into(),
                path: path.clone(),
            });
            tasks.spawn(async move {
                if let Err(error) =
                    vm.join(Open { share, ..Open::default() }, &Endpoint::new(replies, requests)).await
                {
                    tracing::info!("{path} is no longer served: {error:#}");
                }
            });
        }
        tasks
    }
}

fn has_mounts_below(source: &Path) -> Result<bool> {
    let escapes = [('\\', r"\134"), (' ', r"\040"), ('\t', r"\011"), ('\n', r"\012")];
    let source = source.canonicalize()?.to_string_lossy().into_owned();
    let source = escapes.iter().fold(source, |text, (plain, escaped)| text.replace(*plain, escaped));
    let mounts = fs::read("/proc/self/mountinfo")?;
    Ok(String::from_utf8_lossy(&mounts)
        .lines()
        .filter_map(|line| line.split(' ').nth(4))
        .any(|point| point != source && Path::new(point).starts_with(&source)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_that_is_not_recursive_must_have_nothing_to_hide() {
        let open = |source: &Path, is_recursive| {
            Shares::open(
                &[("/a".into(), Bind { source: source.into(), is_writable: false, is_recursive })].into(),
            )
        };
        assert!(open("/".as_ref(), false).is_err_and(|error| error.to_string().contains("mounts below")));
        assert!(open("/".as_ref(), true).is_ok() && open(tempfile::tempdir().unwrap().path(), false).is_ok());
    }
}

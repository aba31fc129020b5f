//! Opening and closing a sandbox's persistent volumes.

use std::{
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use tcx_pki::{Code, Refusal, volume::LEASE};
use tcx_policy::volumes::replica_of;
use tcx_proto::{
    agent::{Bound, OpenVolume, TakeVolume, bound::Mount, request::Call, response::Answer},
    common::Empty,
    host::AttachVolumeRequest,
};

use crate::{spec::Plan, vm::Vm};

/// A VM that has crashed keeps its volumes until its lease ends.
const PATIENCE: Duration = Duration::from_secs(LEASE.as_secs() + 5);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// What the grant mounts, on the agent's word.
pub struct Persistent {
    owner: String,
    mounts: Vec<Mount>,
    replica: Option<u32>,
    /// The size of the largest that the VM has been told to open.
    largest: AtomicU64,
}

impl Persistent {
    /// `pod` is its name, if it is one.
    pub fn new(bound: &Bound, pod: &str) -> Self {
        Self {
            owner: bound.owner.clone(),
            mounts: bound.volumes.clone(),
            replica: replica_of(pod),
            largest: 0.into(),
        }
    }

    /// Takes the claims out of the plan of a pod's container: they hold its volumes, and are not served to it.
    pub fn take_claims(&self, plan: &mut Plan) -> Result<Vec<(Mount, PathBuf)>> {
        let name = plan.kind.member().map(|member| member.name.to_string());
        let own = self.mounts.iter().filter(|mount| Some(&mount.container) == name.as_ref());
        own.map(|mount| {
            plan.request.shares.remove(&mount.path);
            let claim = plan.binds.remove(&mount.path).with_context(|| {
                format!(
                    "the pod mounts no claim at {}; apply it as `tcx grant -f` printed it [not-granted]",
                    mount.path
                )
            })?;
            Ok((mount.clone(), claim.source))
        })
        .collect()
    }

    /// For a container that is in no pod. The Host Service has the files.
    pub async fn open_all(&self, vm: &Vm) -> Result<()> {
        for mount in &self.mounts {
            self.open(vm, mount, "".as_ref()).await?;
        }
        Ok(())
    }

    pub async fn open(&self, vm: &Vm, mount: &Mount, claim: &Path) -> Result<()> {
        let replica = match self.replica {
            None if mount.per_replica => {
                bail!("the grant is for a StatefulSet's pods, whose names end in a number")
            }
            replica => replica.unwrap_or(0),
        };
        let take = Call::TakeVolume(TakeVolume { volume: mount.volume.clone(), replica });
        let Some(Answer::Volume(files)) = once_free(|| vm.call(take.clone())).await? else {
            bail!("the VM's agent did not say which volume it needs");
        };
        self.largest.fetch_max(files.bytes, Relaxed);
        let request = AttachVolumeRequest {
            owner: self.owner.clone(),
            volume: Some(files),
            directory: claim.display().to_string(),
            ..AttachVolumeRequest::default()
        };
        let luns = once_free(|| vm.attach_volume(request.clone()))
            .await
            .with_context(|| format!("volume {}", mount.volume))?;
        let open = OpenVolume { volume: mount.volume.clone(), tags_lun: luns.tags, data_lun: luns.data };
        // Formatting and checking take time in proportion to its size.
        vm.call_patiently(Call::OpenVolume(open)).await.map(drop)
    }

    /// How long a close may take beyond its report: it reads 12 MiB of tags for each GiB.
    pub fn time_to_close(&self) -> Duration {
        Duration::from_secs(self.largest.load(Relaxed) >> 30) * self.mounts.len() as u32
    }

    /// Ends every container.
    pub async fn close(&self, vm: &Vm) -> Result<()> {
        if self.largest.load(Relaxed) > 0 {
            vm.call_patiently(Call::CloseVolumes(Empty {})).await?;
        }
        Ok(())
    }
}

async fn once_free<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let began = Instant::now();
    let is_in_use = |error: &anyhow::Error| {
        error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.code == Code::VolumeInUse)
    };
    loop {
        match attempt().await {
            Err(error) if is_in_use(&error) && began.elapsed() < PATIENCE => {
                tokio::time::sleep(RETRY_PAUSE).await
            }
            result => return result,
        }
    }
}

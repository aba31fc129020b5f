//! A running container's limits and usage.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use containerd_shim_protos::{
    cgroups_v2::metrics::{CPUStat, IOEntry, IOStat, MemoryEvents, MemoryStat, Metrics, PidsStat},
    events::task::TaskOOM,
    protobuf::MessageField,
};
use tcx_proto::agent::{Limits, Usage, WaitOom, request::Call, response::Answer};

use super::{Member, Sandbox};
use crate::{
    container::Container,
    spec::{self, Kind},
};

/// Docker asks its containers in turn, so one that hangs must not hold up the rest.
const USAGE_TIMEOUT: Duration = Duration::from_secs(5);
/// A guest can claim any number of kills, and each is an event on the host.
const OOM_PAUSE: Duration = Duration::from_secs(1);

impl Sandbox {
    pub async fn update(self: Arc<Self>, id: String, resources_json: Vec<u8>) -> Result<()> {
        let Member { container, shared } = self.member(&id)?;
        let mut limits = container.limits.lock().await;
        let new = match container.plan.kind {
            Kind::Alone => {
                let new = spec::updated(limits.clone(), &resources_json)?;
                shared.vm.sizes().require_room_for(&new).map(|()| new)?
            }
            Kind::Member(_) => {
                let new = spec::updated_in_pod(limits.clone(), &resources_json)?;
                shared.vm.sizes().require_room_in_pod(limits.memory_bytes, new.memory_bytes).map(|()| new)?
            }
            Kind::Pod(_) => return Ok(()),
        };
        shared.vm.call(Call::Limit(Limits { container: id, ..new.clone() })).await?;
        *limits = new;
        Ok(())
    }

    /// In the form of cgroup v2, which is the guest's, whatever the host has.
    pub async fn metrics(&self, id: &str) -> Result<Metrics> {
        let Member { container, shared } = self.member(id)?;
        if matches!(container.plan.kind, Kind::Pod(_)) {
            return Ok(metrics(Usage::default()));
        }
        let answer =
            tokio::time::timeout(USAGE_TIMEOUT, shared.vm.call(Call::Measure(container.first.id.clone())));
        match answer.await.context("the VM's agent does not answer")?? {
            Some(Answer::Usage(usage)) => Ok(metrics(usage)),
            _ => bail!("the VM's agent gave no figures"),
        }
    }

    /// Reports each kill for want of memory, for as long as it is polled.
    pub(super) async fn watch_memory(
        &self,
        Member { container, shared }: &Member,
    ) -> std::convert::Infallible {
        container.first.started().await;
        loop {
            let wait = WaitOom {
                container: container.first.id.container.clone(),
                seen: container.oom_kills.load(Relaxed),
            };
            match shared.vm.call_patiently(Call::WaitOom(wait)).await {
                Ok(Some(Answer::Usage(usage))) => self.note_oom_kills(container, usage.oom_kills),
                _ => return std::future::pending().await,
            }
            tokio::time::sleep(OOM_PAUSE).await;
        }
    }

    pub(super) fn note_oom_kills(&self, container: &Container, kills: u64) {
        if container.oom_kills.fetch_max(kills, Relaxed) < kills {
            self.events.publish(TaskOOM {
                container_id: container.first.id.container.clone(),
                ..Default::default()
            });
        }
    }
}

fn metrics(usage: Usage) -> Metrics {
    let (user_usec, system_usec) = (usage.user_microseconds, usage.system_microseconds);
    let usage_usec = user_usec.saturating_add(system_usec);
    let traffic = IOEntry { rbytes: usage.bytes_read, wbytes: usage.bytes_written, ..Default::default() };
    Metrics {
        pids: MessageField::some(PidsStat {
            current: usage.processes,
            limit: usage.process_limit,
            ..Default::default()
        }),
        cpu: MessageField::some(CPUStat { usage_usec, user_usec, system_usec, ..Default::default() }),
        memory: MessageField::some(MemoryStat {
            usage: usage.memory,
            usage_limit: usage.memory_limit,
            anon: usage.anonymous_memory,
            inactive_file: usage.inactive_file_memory,
            ..Default::default()
        }),
        memory_events: MessageField::some(MemoryEvents { oom_kill: usage.oom_kills, ..Default::default() }),
        io: MessageField::some(IOStat { usage: vec![traffic], ..Default::default() }),
        ..Default::default()
    }
}

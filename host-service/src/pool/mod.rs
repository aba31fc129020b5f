//! The warm pool: VMs that are booted and attested, and have no owner.
//!
//! It caches only the first step of a start. The bind checks a VM's evidence, host and release again, so
//! nothing that is dropped here, or should have been, matters to an owner.

mod classes;
mod kubelet;
mod refill;

use std::{
    fs,
    os::unix::fs::MetadataExt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use futures_util::future::join_all;
use tcx_proto::host as proto;
use tokio::sync::{Notify, watch};

pub use self::{
    classes::Class,
    kubelet::{Kubelet, reserve},
    refill::keep_full,
};
use crate::{
    host::Host,
    vm::{Guest, Phase, Record, Size, Vm},
};

pub struct Pool {
    host: Arc<Host>,
    state: Mutex<State>,
    /// A VM has left.
    changed: Notify,
    /// Each cold start holds a receiver.
    cold_starts: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    /// With the one that is booting.
    vms: Vec<(Arc<Vm>, Release)>,
    hits: u64,
    misses: u64,
    obstacle: String,
}

/// Differs once the guest's firmware is replaced, which pins all the rest: its inode, and when that changed.
type Release = Option<(u64, i64, i64)>;

impl Pool {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, state: Mutex::default(), changed: Notify::new(), cold_starts: watch::Sender::new(()) }
    }

    /// The smallest that is ready, and suits.
    pub fn take(&self, wanted: &Record) -> Option<Arc<Vm>> {
        // A pod's cgroup has room for no more than it asked for, and a quota may have none either.
        let is_exact =
            wanted.cgroup.is_some() || wanted.lease.is_some() || !self.host.config.quotas.is_empty();
        // Launch data cannot change.
        let is_plain = wanted.domain.is_none() && wanted.pinned_grant.is_none();
        let suits =
            |size: Size| is_plain && if is_exact { size == wanted.size } else { size.suits(wanted.size) };
        let (release, mut state) = (self.release(), self.lock());
        let usable = state.vms.iter().enumerate().filter(|(_, (vm, its_release))| {
            *its_release == release && vm.phase() == Phase::Ready && suits(vm.record().size)
        });
        let found = usable.min_by_key(|(_, (vm, _))| vm.record().size.memory_mib).map(|(index, _)| index);
        *if found.is_some() { &mut state.hits } else { &mut state.misses } += 1;
        self.changed.notify_one();
        found.map(|index| state.vms.remove(index).0)
    }

    pub fn add(&self, vm: Arc<Vm>) {
        let release = self.release();
        self.lock().vms.push((vm, release));
    }

    pub fn len(&self) -> usize {
        self.lock().vms.len()
    }

    /// No refill begins until this is dropped.
    pub fn hold_refills(&self) -> watch::Receiver<()> {
        self.cold_starts.subscribe()
    }

    /// Ends the newest, if there is any.
    pub async fn drop_one(&self) -> bool {
        let newest = self.lock().vms.pop();
        let was_any = newest.is_some();
        end(newest.map(|(vm, _)| vm)).await;
        was_any
    }

    pub async fn drop_all(&self) {
        let all = std::mem::take(&mut self.lock().vms);
        end(all.into_iter().map(|(vm, _)| vm)).await;
    }

    /// Ends those of an earlier release, and forgets those that have ended.
    async fn drop_stale(&self) {
        let release = self.release();
        let is_stale =
            |(vm, its): &mut (Arc<Vm>, Release)| *its != release || matches!(vm.phase(), Phase::Ended(_));
        let stale: Vec<_> = self.lock().vms.extract_if(.., is_stale).map(|(vm, _)| vm).collect();
        end(stale).await;
    }

    pub fn describe(&self) -> proto::Pool {
        let classes = self.host.config.pool_sizes().map(|(size, wanted)| proto::pool::Class {
            memory_mib: size.memory_mib,
            vcpus: size.vcpus,
            wanted,
            ready: self.ready(size),
        });
        let (classes, State { hits, misses, obstacle, .. }) = (classes.collect(), &*self.lock());
        proto::Pool { classes, hits: *hits, misses: *misses, obstacle: obstacle.clone() }
    }

    fn ready(&self, size: Size) -> u32 {
        let is_ready = |(vm, _): &&(Arc<Vm>, _)| vm.phase() == Phase::Ready && vm.record().size == size;
        self.lock().vms.iter().filter(is_ready).count() as u32
    }

    fn release(&self) -> Release {
        let firmware = fs::metadata(self.host.files_of(Guest::Agent).join("firmware.fd")).ok()?;
        Some((firmware.ino(), firmware.ctime(), firmware.ctime_nsec()))
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn end(vms: impl IntoIterator<Item = Arc<Vm>>) {
    join_all(vms.into_iter().map(|vm| async move { vm.end().await })).await;
}

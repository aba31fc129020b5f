//! One VM, and its lifecycle.
//!
//! ```text
//!  launch ─► Booting ─► Ready ◄─ adopt
//!               │        ▲ │
//!               │        │ ▼ (only the Root VM: it keeps trying)
//!               ├────► Refused
//!               ▼
//!             Ended ◄─ from any phase: released, refused, timed out, or a process ended
//! ```
//!
//! A VM of the warm pool boots at the lowest priority, and waits in `Ready` until it is claimed.
//!
//! One task owns each VM's processes and directory. Whatever ends the VM, that task removes
//! them all, and only then announces `Ended`.

mod console;
mod devices;
mod launch;
mod processes;
mod record;

use std::{
    fs, future,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, PoisonError},
};

use tcx_client::Laps;
use tcx_pki::{Refusal, Result, refusal};
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
};

pub use self::record::{Disk, Guest, Labels, Lease, Record, Size};
use self::{console::Console, processes::Processes};
use crate::{
    cgroup,
    error::During,
    guest_api,
    host::Host,
    process::Process,
    vsock::{Unanswered, Vsock},
};

const NICEST: i32 = 19;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Phase {
    Booting,
    Ready,
    Refused(Refusal),
    Ended(Refusal),
}

pub struct Vm {
    dir: PathBuf,
    record: Mutex<Record>,
    phase: watch::Sender<Phase>,
    stop: Notify,
    renewed: Notify,
    /// Only a VM of the pool begins unclaimed.
    is_claimed: watch::Sender<bool>,
    pub laps: Laps,
    unanswered: Unanswered,
    /// Held while a device is being attached.
    attaching: tokio::sync::Mutex<()>,
}

/// What the owning task must take down.
#[derive(Default)]
struct Parts {
    processes: Processes,
    console: Option<Console>,
    services: JoinSet<()>,
}

impl Vm {
    /// Starts a VM in `dir`, which must not exist. A failure shows as [`Phase::Ended`].
    pub fn launch(host: Arc<Host>, dir: PathBuf, record: Record) -> Arc<Self> {
        let vm = Self::new(dir, record, Phase::Booting);
        tokio::spawn(vm.clone().own(host, None));
        vm
    }

    /// Takes over the VM in `dir` if it was attested, is whole, and has left the pool. Otherwise removes what is there.
    pub async fn adopt(host: Arc<Host>, dir: PathBuf) -> Option<Arc<Self>> {
        let processes = Processes::recorded(&dir);
        let is_kept = |record: &Record| record.ready && !record.is_in_pool() && processes.are_all_of(record);
        let Some(record) = Record::load(&dir).filter(is_kept) else {
            Self::remove(&dir).await;
            return None;
        };
        let vm = Self::new(dir, record, Phase::Ready);
        tokio::spawn(vm.clone().own(host, Some(processes)));
        Some(vm)
    }

    /// Whether `dir` is that of a VM which still runs, and has left the pool.
    pub fn has_container(dir: &Path) -> bool {
        Record::load(dir)
            .is_some_and(|record| !record.is_in_pool() && Processes::recorded(dir).are_all_of(&record))
    }

    /// Ends any process that `dir` records, and removes it and their cgroup.
    pub async fn remove(dir: &Path) {
        Processes::recorded(dir).kill().await;
        if let Some(name) = Record::load(dir).and_then(|record| record.cgroup) {
            cgroup::remove(&name).await;
        }
        remove_directory(dir).await;
    }

    pub fn record(&self) -> Record {
        self.record.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Changes the record, on disk first.
    pub fn update(&self, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut record = self.record.lock().unwrap_or_else(PoisonError::into_inner);
        let mut changed = record.clone();
        change(&mut changed);
        changed.save(&self.dir)?;
        *record = changed;
        Ok(())
    }

    /// Makes a VM of the pool the one that is `wanted`, but for its size.
    pub fn claim(&self, wanted: &Record) -> Result<()> {
        let Record { id, created, lessee, lease, cgroup, .. } = wanted.clone();
        self.update(|record| *record = Record { id, created, lessee, lease, cgroup, ..record.clone() })?;
        self.is_claimed.send_replace(true);
        Ok(())
    }

    async fn claimed(&self) {
        // `self` holds the sender, so the channel is open.
        let _ = self.is_claimed.subscribe().wait_for(|is_claimed| *is_claimed).await;
    }

    /// Waits for the end of its boot.
    pub async fn booted(&self) -> Result<()> {
        self.when(|phase| match phase {
            Phase::Ready => Some(Ok(())),
            Phase::Ended(reason) => Some(Err(reason.clone())),
            Phase::Booting | Phase::Refused(_) => None,
        })
        .await
    }

    pub fn vsock(&self) -> Vsock {
        let record = self.record();
        record.cid.map_or_else(
            || Vsock::Backend {
                dir: self.dir.join("vsock"),
                user: record.user,
                unanswered: self.unanswered.clone(),
            },
            |cid| Vsock::Kernel { cid },
        )
    }

    pub fn phase(&self) -> Phase {
        self.phase.borrow().clone()
    }

    /// Waits for a phase in which `test` finds something.
    pub async fn when<T>(&self, test: impl Fn(&Phase) -> Option<T>) -> T {
        let mut phases = self.phase.subscribe();
        loop {
            if let Some(found) = test(&phases.borrow_and_update()) {
                return found;
            }
            // `self` holds the sender, so the channel is open.
            let _ = phases.changed().await;
        }
    }

    /// Waits until nothing of the VM is left, and gives the reason.
    pub async fn ended(&self) -> Refusal {
        self.when(|phase| if let Phase::Ended(reason) = phase { Some(reason.clone()) } else { None }).await
    }

    pub fn stop(&self) {
        self.stop.notify_one();
    }

    /// Stops it, and waits until nothing of it is left.
    pub async fn end(&self) {
        self.stop();
        self.ended().await;
    }

    pub fn renew(&self) {
        self.renewed.notify_one();
    }

    /// Takes the guest's word on its latest attempt to get a certificate.
    pub fn report(&self, outcome: Result<()>) -> Result<()> {
        let Record { id, guest, ready, .. } = self.record();
        if outcome.is_ok() && !ready {
            self.update(|record| record.ready = true)?;
            self.laps.note("attest");
        }
        let next = outcome.map_or_else(Phase::Refused, |()| Phase::Ready);
        self.phase.send_if_modified(|phase| {
            // A container VM runs on when a renewal fails, and tells its own callers.
            let changes = match phase {
                Phase::Booting => true,
                Phase::Ready | Phase::Refused(_) => guest == Guest::RootVm && *phase != next,
                Phase::Ended(_) => false,
            };
            if changes {
                match &next {
                    Phase::Refused(refusal) => tracing::warn!(event = "refused", vm = id, code = %refusal.code, "VM {id} was refused: {refusal}"),
                    _ => tracing::info!(event = "attested", vm = id, "VM {id} is attested"),
                }
                *phase = next;
            }
            changes
        });
        Ok(())
    }

    pub(crate) fn new(dir: PathBuf, record: Record, phase: Phase) -> Arc<Self> {
        Arc::new(Self {
            dir,
            is_claimed: watch::Sender::new(!record.is_in_pool()),
            laps: Laps::default(),
            record: Mutex::new(record),
            phase: watch::Sender::new(phase),
            stop: Notify::new(),
            renewed: Notify::new(),
            unanswered: Unanswered::default(),
            attaching: Default::default(),
        })
    }

    async fn own(self: Arc<Self>, host: Arc<Host>, adopted: Option<Processes>) {
        let is_new = adopted.is_none();
        let mut parts = Parts { processes: adopted.unwrap_or_default(), ..Parts::default() };
        let reason = tokio::select! {
            biased;
            reason = self.failure_to_boot(&host) => reason,
            () = self.stop.notified() => refusal!(NotFound, "the VM was released"),
            () = self.lessee_ended() => refusal!(NotFound, "the VM was released, because its shim ended"),
            reason = self.lease_ended(&host) => reason,
            Err(reason) = self.run(&host, &mut parts, is_new) => reason,
        };
        if reason.code != tcx_pki::Code::NotFound {
            crate::failures::keep(&host.config.state_dir, &self.record(), &reason);
        }
        let Record { id, cgroup, .. } = self.record();
        parts.processes.kill().await;
        if let Some(name) = cgroup {
            cgroup::remove(&name).await;
        }
        parts.services.shutdown().await;
        if let Some(console) = parts.console {
            console.keep(&host.config.state_dir.join("debug"), &id).await;
        }
        let _no_more_devices = self.attaching.lock().await;
        remove_directory(&self.dir).await;
        tracing::info!(event = "ended", vm = id, code = %reason.code, "VM {id} ended: {reason}");
        self.phase.send_replace(Phase::Ended(reason));
    }

    async fn run(
        self: &Arc<Self>,
        host: &Arc<Host>,
        parts: &mut Parts,
        is_new: bool,
    ) -> Result<std::convert::Infallible> {
        if is_new {
            launch::start(host, self, parts).await?;
            self.laps.note("launch");
        } else {
            guest_api::serve(host, self, &mut parts.services)?;
            parts.console = Console::resume(&self.dir).await;
        }
        tokio::select! {
            reason = parts.processes.first_ending() => Err(reason),
            Err(reason) = self.wait_in_pool(&parts.processes), if is_new && self.record().is_warm => Err(reason),
        }
    }

    async fn wait_in_pool(&self, processes: &Processes) -> Result<()> {
        let usual = rustix::process::getpriority_process(None).during("read its own priority")?;
        // If there is no way back, it fails now, and not after a whole boot.
        [NICEST, usual, NICEST].into_iter().try_for_each(|niceness| processes.set_niceness(niceness))?;
        self.booted().await?;
        processes.set_niceness(usual)?;
        self.claimed().await;
        self.record().cgroup.map_or(Ok(()), |name| processes.move_to(&cgroup::create(&name)?))
    }

    /// Returns only if the guest does not come up.
    async fn failure_to_boot(&self, host: &Host) -> Refusal {
        let limit = host.config.boot_timeout;
        match tokio::time::timeout(
            limit,
            self.when(|phase| (*phase != Phase::Booting).then(|| phase.clone())),
        )
        .await
        {
            Err(_) => refusal!(
                GuestFailed,
                "the VM was not attested within {} s; if the host is merely slow, raise its boot_timeout",
                limit.as_secs()
            ),
            Ok(Phase::Refused(refusal)) if self.record().guest == Guest::Agent => refusal,
            Ok(_) => future::pending().await,
        }
    }

    /// A lease begins when the VM is ready, and again when a later Host Service adopts it.
    async fn lease_ended(&self, host: &Host) -> Refusal {
        self.claimed().await;
        if self.record().lease.is_none() {
            return future::pending().await;
        }
        let Some(terms) = &host.config.remote else {
            return refusal!(NotFound, "the VM was released, because its host no longer takes remote owners");
        };
        self.when(|phase| (*phase == Phase::Ready).then_some(())).await;
        while tokio::time::timeout(terms.lease, self.renewed.notified()).await.is_ok() {}
        refusal!(
            NotFound,
            "the VM was released, because its owner was silent for its lease of {} s",
            terms.lease.as_secs()
        )
    }

    async fn lessee_ended(&self) {
        self.claimed().await;
        let Some(lessee) = self.record().lessee else { return future::pending().await };
        if let Some(process) = Process::find(&lessee) {
            process.ended().await;
        }
    }
}

async fn remove_directory(dir: &Path) {
    let owned = dir.to_owned();
    // Freeing a large writable disk takes a while.
    if let Ok(Err(e)) = tokio::task::spawn_blocking(|| fs::remove_dir_all(owned)).await
        && e.kind() != std::io::ErrorKind::NotFound
    {
        tracing::error!("cannot remove {}: {e}", dir.display());
    }
}

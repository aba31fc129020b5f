//! The host's container VMs, by id.

use std::{
    collections::BTreeMap,
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tcx_evidence::MAX_VCPUS;
use tcx_hardware::{Machine, cgroup::CgroupPath};
use tcx_pki::{Result, refusal, require};
use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    error::During,
    host::{Host, private_directory},
    pool::Pool,
    quota,
    starts::Starts,
    vm::{Labels, Phase, Record, Size, Vm},
};

/// How long the reason for a VM's end is kept, if nobody releases the VM.
const REMEMBER: Duration = Duration::from_secs(600);
const MAX_ID: usize = 160;
/// A boot keeps a core busy. Any number at once would all be slow, and time out together.
const BOOTS_PER_CORE: usize = 2;

pub struct Fleet {
    host: Arc<Host>,
    dir: PathBuf,
    vms: Mutex<BTreeMap<String, Entry>>,
    boots: Semaphore,
    making_room: tokio::sync::Mutex<()>,
    /// How many guests the processor can encrypt besides the Root VMs of further domains, if that is known.
    keys: Option<u64>,
    pub pool: Pool,
    pub starts: Starts,
}

struct Entry {
    vm: Arc<Vm>,
    /// Removes the entry some time after the VM's end, and goes with it.
    _expiry: JoinSet<()>,
}

impl Fleet {
    /// Adopts the VMs that an earlier Host Service left running, and clears away the rest.
    pub async fn open(host: Arc<Host>) -> Result<Arc<Self>> {
        let dir = host.config.vms_dir();
        private_directory(&dir)?;
        let boots =
            Semaphore::new(BOOTS_PER_CORE * std::thread::available_parallelism().map_or(1, usize::from));
        let further = host.domains.all().len() as u64 - 1;
        let keys = Machine::this()
            .guest_capacity(host.processor.platform())
            .map(|keys| keys.saturating_sub(further));
        let pool = Pool::new(host.clone());
        let fleet = Arc::new(Self {
            host,
            dir,
            vms: Mutex::default(),
            boots,
            making_room: Default::default(),
            keys,
            pool,
            starts: Starts::default(),
        });
        for entry in fs::read_dir(&fleet.dir).during("list its VMs")? {
            if let Some(vm) = Vm::adopt(fleet.host.clone(), entry.during("list its VMs")?.path()).await {
                tracing::info!("VM {} was adopted", vm.record().id);
                fleet.enter(&mut fleet.lock(), vm);
            }
        }
        Ok(fleet)
    }

    /// Returns an attested VM. If it fails or is dropped, nothing of the VM stays. `admit` judges
    /// all the VMs that there would then be.
    pub async fn acquire(
        self: &Arc<Self>,
        wanted: Record,
        admit: impl Fn(Vec<Record>) -> Result<()>,
    ) -> Result<Arc<Vm>> {
        let outcome = self.take_or_boot(wanted, admit).await;
        self.host.metrics.acquired(&outcome);
        outcome
    }

    async fn take_or_boot(
        self: &Arc<Self>,
        wanted: Record,
        admit: impl Fn(Vec<Record>) -> Result<()>,
    ) -> Result<Arc<Vm>> {
        struct StopUnlessKept(Option<Arc<Vm>>);
        impl Drop for StopUnlessKept {
            fn drop(&mut self) {
                self.0.take().inspect(|vm| vm.stop());
            }
        }

        check_size(wanted.size)?;
        let domain = self.host.domains.of(&wanted)?;
        wanted.cgroup.as_deref().map(CgroupPath::parse).transpose()?;
        if let Some(vm) = self.take_from_pool(&wanted, &admit)? {
            return Ok(vm);
        }
        let _refills_wait = self.pool.hold_refills();
        let _turn = self.boots.acquire().await.during("wait for its turn to boot a VM")?;
        // Each VM takes one of the processor's keys, which a VM of the pool must first give up.
        let making_room = self.making_room.lock().await;
        while self.require_room_beside_pool(self.live().len()).is_err() && self.pool.drop_one().await {}
        let vm = self.find_or_launch(wanted, admit)?;
        drop(making_room);
        let mut guard = StopUnlessKept(Some(vm.clone()));
        let outcome = tokio::select! {
            biased;
            // A VM that has no Root VM can say only that it found none.
            reason = domain.root_vm.failure(), if vm.phase() != Phase::Ready => Err(reason),
            outcome = vm.booted() => outcome,
        };
        if outcome.is_err() {
            self.end(&vm).await;
        }
        guard.0 = None;
        outcome.map(|()| vm)
    }

    /// A VM that is running, or has lately ended.
    pub fn get(&self, id: &str) -> Result<Arc<Vm>> {
        self.lock().get(id).map(|entry| entry.vm.clone()).ok_or_else(|| no_such_vm(id))
    }

    pub fn running(&self, id: &str) -> Result<Arc<Vm>> {
        let vm = self.get(id)?;
        match vm.phase() {
            Phase::Ready => Ok(vm),
            Phase::Ended(reason) => Err(reason),
            Phase::Booting | Phase::Refused(_) => {
                Err(refusal!(OutOfOrder, "VM {id} has not been attested yet"))
            }
        }
    }

    pub fn list(&self) -> Vec<Record> {
        self.lock()
            .values()
            .map(|entry| &entry.vm)
            .filter(|vm| vm.phase() == Phase::Ready)
            .map(|vm| vm.record())
            .collect()
    }

    /// Those that are booting too.
    pub fn live(&self) -> Vec<Record> {
        live(&self.lock()).collect()
    }

    /// The host learns whose VM it has started only from its labels, so the owner's quota is judged here.
    pub fn label(&self, vm: &Vm, labels: Labels) -> Result<()> {
        let (vms, record) = (self.lock(), vm.record());
        if let Ok(owner) = labels.owner.parse()
            && !record.is_owned_by(&owner)
        {
            let all: Vec<_> = live(&vms).chain([Record { labels: labels.clone(), ..record }]).collect();
            quota::require_room(&owner, self.host.config.limit_of(&owner, quota::UNLIMITED), &all)?;
        }
        vm.update(|record| record.labels = labels)
    }

    /// Returns when nothing of the VM is left.
    pub async fn release(&self, id: &str) {
        if let Ok(vm) = self.get(id) {
            self.end(&vm).await;
        }
    }

    /// Enters a VM that is ready, and has no processes.
    #[cfg(test)]
    pub fn pretend(self: &Arc<Self>, record: Record) -> Arc<Vm> {
        std::fs::create_dir_all(self.dir.join(&record.id)).unwrap();
        let vm = Vm::new(self.dir.join(&record.id), record, Phase::Ready);
        self.enter(&mut self.lock(), vm.clone());
        vm
    }

    /// Boots a VM for the pool, if the host has room for one more.
    pub fn launch_for_pool(&self, size: Size) -> Result<Arc<Vm>> {
        let (vms, record) = (self.lock(), Record::for_pool(&self.host, size));
        self.require_room_beside_pool(live(&vms).count())?;
        let vm = Vm::launch(self.host.clone(), self.dir.join(&record.id), record);
        self.pool.add(vm.clone());
        Ok(vm)
    }

    /// For one VM more than the pool's and those that are `live`.
    fn require_room_beside_pool(&self, live: usize) -> Result<()> {
        quota::require_capacity(&self.host.config, self.keys, live + self.pool.len() + 1)
    }

    fn take_from_pool(
        self: &Arc<Self>,
        wanted: &Record,
        admit: impl Fn(Vec<Record>) -> Result<()>,
    ) -> Result<Option<Arc<Vm>>> {
        let mut vms = self.lock();
        if find(&vms, &wanted.id).is_some() {
            return Ok(None);
        }
        admit(live(&vms).chain([wanted.clone()]).collect())?;
        let Some(vm) = self.pool.take(wanted) else { return Ok(None) };
        vm.claim(wanted).inspect_err(|_| vm.stop())?;
        self.enter(&mut vms, vm.clone());
        Ok(Some(vm))
    }

    fn find_or_launch(
        self: &Arc<Self>,
        wanted: Record,
        admit: impl Fn(Vec<Record>) -> Result<()>,
    ) -> Result<Arc<Vm>> {
        let id = &wanted.id;
        let mut vms = self.lock();
        if let Some(vm) = find(&vms, id) {
            let record = vm.record();
            require!(
                (record.size == wanted.size || record.is_warm && record.size.suits(wanted.size))
                    && record.lessee == wanted.lessee
                    && record.lease == wanted.lease
                    && (record.domain, record.pinned_grant) == (wanted.domain, wanted.pinned_grant)
                    && record.cgroup == wanted.cgroup,
                NameTaken,
                "another VM has the id {id}; remove its container first"
            );
            return Ok(vm.clone());
        }
        quota::require_capacity(&self.host.config, self.keys, live(&vms).count() + 1)?;
        admit(live(&vms).chain([wanted.clone()]).collect())?;
        let vm = Vm::launch(self.host.clone(), self.dir.join(id), wanted);
        self.enter(&mut vms, vm.clone());
        Ok(vm)
    }

    fn enter(self: &Arc<Self>, vms: &mut BTreeMap<String, Entry>, vm: Arc<Vm>) {
        let (fleet, watched, mut expiry) = (self.clone(), vm.clone(), JoinSet::new());
        expiry.spawn(async move {
            watched.ended().await;
            tokio::time::sleep(REMEMBER).await;
            fleet.end(&watched).await;
        });
        vms.insert(vm.record().id, Entry { vm, _expiry: expiry });
    }

    async fn end(&self, vm: &Arc<Vm>) {
        vm.end().await;
        self.lock().retain(|_, other| !Arc::ptr_eq(&other.vm, vm));
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, Entry>> {
        self.vms.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn find<'a>(vms: &'a BTreeMap<String, Entry>, id: &str) -> Option<&'a Arc<Vm>> {
    vms.get(id).map(|entry| &entry.vm).filter(|vm| !matches!(vm.phase(), Phase::Ended(_)))
}

fn live(vms: &BTreeMap<String, Entry>) -> impl Iterator<Item = Record> {
    vms.values().filter(|entry| !matches!(entry.vm.phase(), Phase::Ended(_))).map(|entry| entry.vm.record())
}

pub fn no_such_vm(id: &str) -> tcx_pki::Refusal {
    refusal!(NotFound, "this host has no VM {id:.MAX_ID$}")
}

/// An id becomes a directory's name, and part of an argument of QEMU.
pub fn check_id(id: &str) -> Result<()> {
    require!(
        id.len() <= MAX_ID
            && id.starts_with(|c: char| c.is_ascii_alphanumeric())
            && id.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)),
        Malformed,
        "a VM's id has up to {MAX_ID} letters, digits, '.', '_' and '-', and begins with a letter or a digit"
    );
    Ok(())
}

pub fn total_mib() -> u64 {
    let system = rustix::system::sysinfo();
    (system.totalram * u64::from(system.mem_unit)) >> 20
}

pub fn check_size(Size { memory_mib, vcpus }: Size) -> Result<()> {
    let total_mib = total_mib();
    require!(
        u64::from(memory_mib) <= total_mib,
        Unsupported,
        "the VM asks for {memory_mib} MiB, and this host has {total_mib}; ask for less"
    );
    require!(vcpus <= MAX_VCPUS, Unsupported, "a VM has from 1 to {MAX_VCPUS} vCPUs, not {vcpus}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_can_name_no_other_path_and_no_qemu_option() {
        assert!(check_id("k8s.io.Web_1-a").is_ok());
        for id in
            ["", ".", "..", "../x", "a/b", "a,debug-threads=on", "-a", "a b", "é", &"a".repeat(MAX_ID + 1)]
        {
            assert!(check_id(id).is_err(), "{id}");
        }
    }

    #[test]
    fn a_size_has_only_upper_limits() {
        assert!(check_size(Size { memory_mib: 64, vcpus: MAX_VCPUS }).is_ok());
        assert!(check_size(Size { memory_mib: u32::MAX, vcpus: 1 }).is_err());
        assert!(check_size(Size { memory_mib: 64, vcpus: MAX_VCPUS + 1 }).is_err());
    }
}

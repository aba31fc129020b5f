//! Owners who run VMs here from their own machines: who may, and how much each may have.

mod addresses;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::Ipv4Addr,
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use serde::Deserialize;
use tcx_daemon::config::duration;
use tcx_pki::{Digest, Name, Result, refusal, require};
use tcx_proto::host::{AcquireRequest, AttachDisksRequest, quota::Amounts};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use self::store::Store;
use crate::{
    error::{During, blocking},
    fleet::{Fleet, check_id},
    host::Host,
    quota, tap,
    vm::{Guest, Lease, Record, Size, Vm},
};

/// An owner's further starts wait, so that they take no other owner's turn.
const BOOTS_AT_ONCE: usize = 2;
/// Each holds a piece in memory.
const UPLOADS_AT_ONCE: usize = 4;
const MAX_ATTEMPT: usize = 32;

/// `[remote]` in the configuration. The amounts are each owner's, unless it has a quota of its own.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Terms {
    /// Any of the domain's, if unset.
    pub owners: Option<BTreeSet<Name>>,
    pub vms: u64,
    pub vcpus: u64,
    pub memory_mib: u64,
    pub disk_mib: u64,
    /// What is routed to this host for their VMs.
    pub address_range: Option<ipnet::Ipv4Net>,
    pub addresses: u64,
    #[serde(deserialize_with = "duration")]
    pub lease: Duration,
    #[serde(deserialize_with = "duration")]
    pub keep_layers: Duration,
}

impl Default for Terms {
    fn default() -> Self {
        let (lease, keep_layers) = (Duration::from_secs(600), Duration::from_secs(7 * 24 * 3600));
        Self {
            owners: None,
            vms: 16,
            vcpus: 32,
            memory_mib: 16 << 10,
            disk_mib: 128 << 10,
            address_range: None,
            addresses: 4,
            lease,
            keep_layers,
        }
    }
}

impl Terms {
    fn limit(&self) -> Amounts {
        Amounts { vms: self.vms, vcpus: self.vcpus, memory_mib: self.memory_mib, disk_mib: self.disk_mib }
    }
}

pub struct Tenants {
    host: Arc<Host>,
    fleet: Arc<Fleet>,
    known: Mutex<BTreeMap<Name, Arc<Tenant>>>,
    /// Held while an address is given out.
    giving: tokio::sync::Mutex<()>,
}

pub struct Tenant {
    pub name: Name,
    pub limit: Amounts,
    store: Store,
    fleet: Arc<Fleet>,
    boots: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
    /// So that an owner has one of the service's threads, however slow its disk.
    files: Arc<Semaphore>,
}

/// One of the places that an owner has for some kind of work.
pub type Turn = OwnedSemaphorePermit;

impl Tenants {
    /// With those who have files here already.
    pub fn open(host: Arc<Host>, fleet: Arc<Fleet>) -> Result<Arc<Self>> {
        let tenants = Arc::new(Self { host, fleet, known: Mutex::default(), giving: Default::default() });
        if let Some(terms) = &tenants.host.config.remote {
            for entry in fs::read_dir(tenants.directory()).into_iter().flatten() {
                if let Ok(name) = entry.during("list its owners")?.file_name().to_string_lossy().parse() {
                    tenants.find(&name, terms)?;
                }
            }
            tokio::spawn(collect(Arc::downgrade(&tenants), terms.keep_layers));
        }
        Ok(tenants)
    }

    pub fn admit(&self, owner: &Name) -> Result<(Arc<Tenant>, &Terms)> {
        let terms = self.host.config.remote.as_ref().ok_or_else(|| {
            refusal!(
                WrongRole,
                "this host runs VMs only for its own root; its operator can add [remote] to its configuration"
            )
        })?;
        // Whoever has a host has its owner too.
        let is_admitted =
            terms.owners.as_ref().map_or(!owner.is_host_owner(), |owners| owners.contains(owner));
        require!(
            is_admitted,
            WrongOwner,
            "this host runs no VM for owner {owner}; its operator can add you to remote.owners"
        );
        Ok((self.find(owner, terms)?, terms))
    }

    /// Routes an address to `owner`'s VM, for as long as that lasts.
    pub async fn expose(&self, owner: &Name, vm: &Vm) -> Result<Ipv4Addr> {
        let (terms, _turn) = (self.admit(owner)?.1, self.giving.lock().await);
        let record = vm.record();
        let address = record.address.map_or_else(|| terms.free_address(owner, &self.fleet.live()), Ok)?;
        vm.update(|record| record.address = Some(address))?;
        tap::route(&tcx_proto::required(record.tap, "network card")?, address).await.map(|()| address)
    }

    fn find(&self, name: &Name, terms: &Terms) -> Result<Arc<Tenant>> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(tenant) = known.get(name) {
            return Ok(tenant.clone());
        }
        let limit = self.host.config.limit_of(name, terms.limit());
        let store =
            Store::open(self.directory().join(name.as_str()), limit.disk_mib.saturating_mul(1 << 20))?;
        let tenant = Tenant {
            name: name.clone(),
            limit,
            store,
            fleet: self.fleet.clone(),
            boots: Semaphore::new(BOOTS_AT_ONCE).into(),
            uploads: Semaphore::new(UPLOADS_AT_ONCE).into(),
            files: Semaphore::new(1).into(),
        };
        Ok(known.entry(name.clone()).or_insert(Arc::new(tenant)).clone())
    }

    fn directory(&self) -> std::path::PathBuf {
        self.host.config.state_dir.join("owners")
    }
}

impl Tenant {
    pub async fn turn_to_boot(&self) -> Result<Turn> {
        turn(&self.boots).await
    }

    pub async fn turn_to_upload(&self) -> Result<Turn> {
        turn(&self.uploads).await
    }

    /// `work` also gets what lists the owner's VMs.
    pub async fn with_store<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Store, &dyn Fn() -> Vec<Record>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (tenant, turn) = (self.clone(), turn(&self.files).await?);
        let work = move || {
            let _turn = turn;
            work(&tenant.store, &|| tenant.vms())
        };
        blocking(work).await
    }

    pub async fn acquire(
        &self,
        _turn: Turn,
        host: &Host,
        request: AcquireRequest,
        size: Size,
    ) -> Result<Arc<Vm>> {
        require!(
            request.cgroup.is_empty() && !request.end_with_caller && request.attempt.len() <= MAX_ATTEMPT,
            Malformed,
            "a remote VM has no cgroup and no caller's process, and its attempt has up to {MAX_ATTEMPT} bytes"
        );
        check_id(&request.id)?;
        let id = qualified(&self.name, &request.id);
        let lease = Lease { owner: self.name.clone(), id: request.id, attempt: hex::encode(request.attempt) };
        // An earlier run of the container, which its shim could not reach to release.
        if self.vms().iter().any(|earlier| earlier.id == id && earlier.lease.as_ref() != Some(&lease)) {
            self.fleet.release(&id).await;
        }
        let wanted = Record { lease: Some(lease), ..Record::new(host, &id, Guest::Agent, size, None) };
        self.fleet.acquire(wanted, |all| quota::require_room(&self.name, self.limit, &all)).await
    }

    /// Charges the writable disk, and fills in the paths. The request names only what is in this owner's store.
    pub async fn find_disks(
        self: &Arc<Self>,
        vm: Arc<Vm>,
        mut request: AttachDisksRequest,
    ) -> Result<AttachDisksRequest> {
        require!(
            request.writable_path.is_empty() && request.layers.iter().all(|layer| layer.path.is_empty()),
            WrongRole,
            "only root on the host itself may name a path"
        );
        self.with_store(move |store, vms| {
            for layer in &mut request.layers {
                layer.path = store.layer(layer.digest.parse()?)?.display().to_string();
            }
            let disk = store.open_disk(&request, &vm, vms)?;
            request.writable_path = disk.map(|path| path.display().to_string()).unwrap_or_default();
            Ok(request)
        })
        .await
    }

    pub async fn used(self: &Arc<Self>) -> Result<Amounts> {
        let bytes = self.with_store(|store, vms| store.used(&vms())).await?;
        Ok(Amounts { disk_mib: bytes.div_ceil(1 << 20), ..quota::running(&self.name, &self.fleet.live()) })
    }

    /// Those that have not ended.
    fn vms(&self) -> Vec<Record> {
        self.fleet.live().into_iter().filter(|record| record.is_leased_to(&self.name)).collect()
    }
}

/// The id that the fleet has for an owner's VM. No owner can take or probe another's, or root's.
pub fn qualified(owner: &Name, id: &str) -> String {
    format!("{id}.{:.32}", Digest::of(owner.as_str().as_bytes()).to_string())
}

async fn turn(places: &Arc<Semaphore>) -> Result<Turn> {
    places.clone().acquire_owned().await.during("wait for its turn")
}

async fn collect(tenants: Weak<Tenants>, keep: Duration) {
    while let Some(all) =
        tenants.upgrade().map(|own| own.known.lock().unwrap_or_else(PoisonError::into_inner).clone())
    {
        let pass = move || all.values().try_for_each(|tenant| tenant.store.collect(keep, &tenant.vms()));
        if let Ok(Err(refusal)) = tokio::task::spawn_blocking(pass).await {
            tracing::warn!("{refusal}");
        }
        tokio::time::sleep((keep / 4).clamp(Duration::from_secs(1), Duration::from_secs(3600))).await;
    }
}

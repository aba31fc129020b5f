//! The Deploy Service: a domain's CA, and all of its lasting state.
//!
//! Every decision is made inside one transaction of the [`Store`], from what is stored then. So
//! the operator's commands, which are other processes, take effect at once.
#![forbid(unsafe_code)]

mod acme;
mod api;
mod authority;
mod backup;
mod bind;
mod credentials;
mod dry_run;
mod enrol;
mod grants;
mod kept_disks;
mod key_file;
mod master;
mod monitor;
mod names;
mod operator;
mod origins;
mod oversight;
mod pace;
mod reissue;
mod root_vms;
mod rotation;
mod secrets;
mod served;
pub mod store;
mod volumes;

use std::{
    num::NonZeroU32,
    path::Path,
    sync::{Arc, RwLock},
    time::{Duration, SystemTime},
};

use tcx_daemon::metrics::Counters;
use tcx_evidence::Acceptance;
use tcx_pki::{Domain, Result, Time, refusal, require};

pub use acme::AcmeServer;
pub use dry_run::{Effect, Rules};
pub use master::MasterKey;
pub use rotation::AuthorityState;
pub use store::Member;

use crate::{
    authority::Authority,
    store::{Event, Settings, Store, Tables},
};

/// The clock by which the whole domain judges expiry.
pub type Clock = Arc<dyn Fn() -> SystemTime + Send + Sync>;

/// From each caller, by default. A host with a hundred busy VMs makes about forty.
pub const CALLS_PER_SECOND: NonZeroU32 = NonZeroU32::new(500).expect("it is not zero");

#[derive(Clone, Copy, Debug)]
pub struct Lifetimes {
    pub root_vm: Duration,
    /// Of the list of valid Root VMs.
    pub list: Duration,
}

impl Default for Lifetimes {
    fn default() -> Self {
        Self { root_vm: Duration::from_secs(24 * 3600), list: Duration::from_secs(600) }
    }
}

/// What is fixed when a domain is created.
#[derive(Clone, Copy, Default)]
pub struct Founding<'a> {
    /// Where its members will reach the service.
    pub address: &'a str,
    pub allow_sim: bool,
    /// Whether the service runs on the domain's host.
    pub is_on_one_machine: bool,
    /// A new file for the root key, which then never reaches the database.
    pub root_key: Option<&'a Path>,
}

#[derive(Clone)]
pub struct Service {
    store: Arc<dyn Store>,
    master: MasterKey,
    domain: Domain,
    /// As it is stored, and opened.
    authority: Arc<RwLock<(Vec<u8>, Arc<Authority>)>>,
    clock: Clock,
    calls: Arc<Counters>,
    acme: Option<Arc<acme::Acme>>,
    pub lifetimes: Lifetimes,
    pub calls_per_second: NonZeroU32,
}

impl Service {
    /// Founds a domain in an empty store. `address` is where its members will reach the service.
    pub fn create(
        store: Arc<dyn Store>,
        master: MasterKey,
        clock: Clock,
        address: &str,
        allow_sim: bool,
    ) -> Result<Self> {
        Self::found(store, master, clock, Founding { address, allow_sim, ..Founding::default() })
    }

    pub fn found(
        store: Arc<dyn Store>,
        master: MasterKey,
        clock: Clock,
        founding: Founding<'_>,
    ) -> Result<Self> {
        let Founding { address, allow_sim, is_on_one_machine, root_key } = founding;
        operator::check_address(address)?;
        store::transact(&*store, require_empty)?;
        let mut authority = Authority::found(clock().into(), is_on_one_machine)?;
        root_key.map(|path| rotation::export(&mut authority, path)).transpose()?;
        let acceptance =
            Acceptance { simulator_root: allow_sim.then(tcx_sim::root), ..Acceptance::default() };
        let settings = Settings { address: address.into(), acceptance, authority: authority.seal(&master)? };
        let service = Self::new(store, master, settings.authority.clone(), authority, clock);
        service.transact(|tables| {
            require_empty(tables)?;
            tables.put_settings(&settings)?;
            service.audit(
                tables,
                "init",
                "operator",
                format!("domain={} allow-sim={allow_sim}", service.domain().id()),
            )
        })?;
        Ok(service)
    }

    pub fn open(store: Arc<dyn Store>, master: MasterKey, clock: Clock) -> Result<Self> {
        let sealed = store::transact(&*store, settings)?.authority;
        let authority = Authority::open(&master, &sealed)?;
        Ok(Self::new(store, master, sealed, authority, clock))
    }

    fn new(
        store: Arc<dyn Store>,
        master: MasterKey,
        sealed: Vec<u8>,
        authority: Authority,
        clock: Clock,
    ) -> Self {
        let (domain, calls, lifetimes) =
            (authority.service.domain.clone(), Arc::default(), Lifetimes::default());
        let authority = Arc::new(RwLock::new((sealed, Arc::new(authority))));
        Self {
            store,
            master,
            domain,
            authority,
            clock,
            calls,
            acme: None,
            lifetimes,
            calls_per_second: CALLS_PER_SECOND,
        }
    }

    pub fn domain(&self) -> &Domain {
        &self.domain
    }

    pub fn settings(&self) -> Result<Settings> {
        self.transact(settings)
    }

    fn now(&self) -> Time {
        (self.clock)().into()
    }

    fn transact<T>(&self, work: impl FnOnce(&dyn Tables) -> Result<T>) -> Result<T> {
        store::transact(&*self.store, work)
    }

    fn audit(&self, tables: &dyn Tables, kind: &str, actor: impl ToString, detail: String) -> Result<()> {
        tables.append(&Event { time: self.now(), kind: kind.into(), actor: actor.to_string(), detail })
    }
}

fn settings(tables: &dyn Tables) -> Result<Settings> {
    tables
        .settings()?
        .ok_or_else(|| refusal!(NotFound, "there is no domain here; create one with `tcx-deploy init`"))
}

fn require_empty(tables: &dyn Tables) -> Result<()> {
    require!(
        tables.settings()?.is_none(),
        NameTaken,
        "a domain exists here already, and its keys would be lost; choose another --state, or an empty database"
    );
    Ok(())
}

/// Even for a bare file name.
fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

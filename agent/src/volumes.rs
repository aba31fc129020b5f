//! The VM's persistent volumes.
//!
//! ```text
//! take ─► held ─ open ─► checked ─► mounted ─ close ─► released, clean
//!                  └─ refused ─► released, as it was
//! ```

mod archive;
mod turn;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tcx_guest::Guest;
use tcx_pki::{
    Code, Name, Refusal, Result, refusal, require,
    volume::{Closed, State, Step},
};
use tcx_policy::{Allowed, Plan, volumes::replica_of};
use tcx_proto::agent::{OpenVolume, TakeVolume, VolumeFiles};
use tcx_transport::stream::Endpoint;

use self::{archive::Job, turn::Turn};
use crate::{Machine, Volume, bind::Binding, machine::VolumeDisks};

const CLEARING_UP: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(crate) struct Volumes {
    /// By their names in the grant.
    held: BTreeMap<Name, Held>,
    /// The same for all of them, and for the VM's life.
    replica: Option<u32>,
    is_closed: bool,
    job: Option<Job>,
}

struct Held {
    turn: Turn,
    mounted: Option<Arc<dyn Volume>>,
    /// What its files hold, if the VM knows and will write no more.
    closed: Result<Option<Closed>>,
}

impl Volumes {
    pub async fn take(
        &mut self,
        _: Allowed,
        guest: &Arc<Guest>,
        binding: &Binding,
        take: TakeVolume,
    ) -> Result<VolumeFiles> {
        self.require_open()?;
        let name: Name = take.volume.parse()?;
        let mut mounts = binding.bound.policy.terms().volume_mounts();
        let mount = mounts.find(|mount| mount.volume == name).ok_or_else(|| absent(&name))?;
        require!(
            !mount.per_replica || *self.replica.get_or_insert(take.replica) == take.replica,
            NotGranted,
            "the VM is another replica"
        );
        if !self.held.contains_key(&name) {
            let turn = Turn::take(guest, binding, mount.name_for(take.replica)?).await?;
            self.held.insert(name.clone(), Held { turn, mounted: None, closed: Ok(None) });
        }
        let note = &self.held[&name].turn.note;
        Ok(VolumeFiles { id: note.id.to_string(), bytes: note.bytes, is_new: note.expected == State::New })
    }

    /// After a failure it can be taken again.
    pub async fn open(
        &mut self,
        _: Allowed,
        machine: &dyn Machine,
        binding: &Binding,
        open: OpenVolume,
    ) -> Result<()> {
        self.require_open()?;
        let name: Name = open.volume.parse()?;
        let all: BTreeSet<_> =
            binding.bound.policy.terms().volume_mounts().map(|mount| &mount.volume).collect();
        let slot = all.range::<&Name, _>(..&name).count();
        let held = self.held.get_mut(&name).ok_or_else(|| absent(&name))?;
        let opened = held.open(machine, (&name, slot), &open).await;
        if opened.is_err()
            && let Some(mut held) = self.held.remove(&name)
        {
            // Its lease ends in any case.
            let _ = held.turn.release(held.closed.unwrap_or(None)).await;
            return opened
                .map_err(|refusal| conclusive(refusal).context(format!("volume {}", held.turn.volume())));
        }
        opened
    }

    /// No container may be running. If only a report fails, it can be called again.
    pub async fn close(&mut self) -> Result<()> {
        self.is_closed = true;
        if let Some(job) = self.job.clone() {
            // An import that was cut off is taking its files away again.
            let _ = tokio::time::timeout(CLEARING_UP, job.outcome()).await;
        }
        let mut outcome = Ok(());
        for held in self.held.values_mut() {
            if let Some(volume) = held.mounted.take() {
                held.closed = volume.close().await.map(Some);
            }
            let reported = held.turn.release(held.closed.clone().unwrap_or(None)).await;
            let own = held.closed.clone().and(reported);
            outcome = outcome.and(own.map_err(|e| {
                conclusive(e).context(format!("volume {} was not closed cleanly", held.turn.volume()))
            }));
        }
        outcome
    }

    pub fn require_open(&self) -> Result<()> {
        require!(!self.is_closed, OutOfOrder, "the sandbox has closed its volumes; start another VM");
        Ok(())
    }

    pub fn require_mounted(&self, plan: &Plan) -> Result<()> {
        plan.persistent().values().try_for_each(|mount| self.mounted(&mount.volume).map(drop))
    }

    /// A replica knows which it is by its host name.
    pub fn require_replica(&self, hostname: &str) -> Result<()> {
        let named = hostname.split('.').next().and_then(replica_of);
        require!(
            self.replica.is_none() || self.replica == named,
            NotGranted,
            "the pod's host name is not that of the replica whose volumes it has; leave `hostname` to the StatefulSet"
        );
        Ok(())
    }

    /// A tar archive of the volume, or for it.
    pub fn archive(&mut self, _: Allowed, volume: &str, is_import: bool) -> Result<Endpoint> {
        let (job, endpoint) = Job::start(self.mounted(&volume.parse()?)?.directory(), is_import)?;
        self.job = Some(job);
        Ok(endpoint)
    }

    /// How the last archive ended.
    pub fn archived(&self, _: Allowed) -> Result<impl Future<Output = Result<()>> + use<>> {
        Ok(self.job.clone().ok_or_else(|| refusal!(OutOfOrder, "no archive has been begun"))?.outcome())
    }

    fn mounted(&self, name: &Name) -> Result<&Arc<dyn Volume>> {
        self.held.get(name).and_then(|held| held.mounted.as_ref()).ok_or_else(|| absent(name))
    }
}

impl Held {
    async fn open(
        &mut self,
        machine: &dyn Machine,
        (name, slot): (&Name, usize),
        open: &OpenVolume,
    ) -> Result<()> {
        if self.mounted.is_some() {
            return Ok(());
        }
        let Turn { note, key, .. } = &self.turn;
        let disks = VolumeDisks {
            name: name.clone(),
            slot,
            luns: [open.tags_lun, open.data_lun],
            key: key.clone(),
            bytes: note.bytes,
            expected: note.expected,
        };
        let volume: Arc<dyn Volume> = machine.check_volume(disks).await?.into();
        // The order may be carried out although its answer is lost.
        self.closed = Ok(if let State::Clean(closed) = note.expected { Some(closed) } else { None });
        self.turn.send(Step::Begin { turn: note.turn, bytes: note.bytes }).await?;
        self.closed = Ok(None);
        volume.mount().await?;
        self.turn.guard(&volume);
        self.mounted = Some(volume);
        Ok(())
    }
}

/// The caller would take these for trouble between it and the VM, and call again for ever.
fn conclusive(refusal: Refusal) -> Refusal {
    match refusal.code {
        Code::Unavailable | Code::ExpiredCertificate => Refusal { code: Code::GuestFailed, ..refusal },
        _ => refusal,
    }
}

fn absent(name: &Name) -> Refusal {
    refusal!(OutOfOrder, "the VM does not have volume {name} open; the host's shim must be upgraded")
}

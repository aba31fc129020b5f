//! The VM's turn at a volume, which the Deploy Service gives through a host that may replay or swap its answers.

use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use tcx_guest::Guest;
use tcx_pki::{
    Code, Digest, Document, Name, Result, Secret, random, require,
    volume::{Closed, LEASE, Step, VolumeNote, VolumeOrder},
};
use tcx_proto::deploy::{Delivery, DeliveryRequest};
use tcx_transport::ask;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{Volume, bind::Binding};

/// How long a close waits for a Deploy Service that is away.
const PATIENCE: Duration = Duration::from_secs(45);
const RETRY_PAUSE: Duration = Duration::from_secs(1);

pub struct Turn {
    pub note: VolumeNote,
    pub key: Secret,
    line: Arc<Line>,
    renewals: JoinSet<()>,
}

struct Line {
    guest: Arc<Guest>,
    volume: Name,
    mounted: OnceLock<Weak<dyn Volume>>,
}

impl Turn {
    pub async fn take(guest: &Arc<Guest>, binding: &Binding, volume: Name) -> Result<Self> {
        let line = Arc::new(Line { guest: guest.clone(), volume, mounted: OnceLock::new() });
        let (note, key) = line.send(Step::Take, binding.one_off.clone()).await?;
        let key = Secret::from_slice(&guest.encryption.open(VolumeNote::CONTEXT, &key)?)?;
        let mut renewals = JoinSet::new();
        renewals.spawn(line.clone().renew(note.turn));
        Ok(Self { note, key, line, renewals })
    }

    /// As its owner names it.
    pub fn volume(&self) -> &Name {
        &self.line.volume
    }

    /// It is cut off if the turn is lost.
    pub fn guard(&self, volume: &Arc<dyn Volume>) {
        self.line.mounted.get_or_init(|| Arc::downgrade(volume));
    }

    pub async fn send(&self, step: Step) -> Result<()> {
        self.line.send(step, Vec::new()).await.map(drop)
    }

    pub async fn release(&mut self, closed: Option<Closed>) -> Result<()> {
        self.renewals.abort_all();
        let began = Instant::now();
        loop {
            match self.send(Step::Release { turn: self.note.turn, closed }).await {
                Err(refusal) if refusal.code == Code::Unavailable && began.elapsed() < PATIENCE => {
                    sleep(RETRY_PAUSE).await
                }
                result => return result,
            }
        }
    }
}

impl Line {
    async fn send(&self, step: Step, grant: Vec<u8>) -> Result<(VolumeNote, Vec<u8>)> {
        let Self { guest, volume, .. } = self;
        let order =
            VolumeOrder { version: VolumeOrder::VERSION, nonce: random(), volume: volume.clone(), step };
        let request = DeliveryRequest { order: guest.certified()?.0.sign(&order)?, grant };
        let Delivery { note, parcel } =
            ask("the Host Service", guest.directory().await?.use_volume(request)).await?;
        let note = guest.domain.open::<VolumeNote>(&note, guest.clock.now())?.document;
        require!(
            (note.vm, note.nonce) == (guest.key().signing.id(), order.nonce),
            ReplayedEvidence,
            "the host delivered the answer to another order for a volume"
        );
        // Anyone can encrypt to this VM.
        require!(
            note.key == Digest::of(&parcel),
            SwappedPolicy,
            "the host delivered another key than the volume's"
        );
        Ok((note, parcel))
    }

    /// An outage costs nothing, unless another VM takes the volume meanwhile.
    async fn renew(self: Arc<Self>, turn: u64) {
        loop {
            sleep(LEASE / 4).await;
            let renewed = self.send(Step::Renew { turn }, Vec::new()).await;
            if renewed.is_err_and(|refusal| matches!(refusal.code, Code::VolumeInUse | Code::NotFound))
                && let Some(volume) = self.mounted.get().and_then(Weak::upgrade)
            {
                return volume.cut_off().await;
            }
        }
    }
}

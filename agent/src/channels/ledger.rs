//! What the owner sees with `tcx channels`. A program at a wrapped port sees only a reset.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Mutex, MutexGuard, PoisonError},
};

use tcx_pki::{Refusal, Time, Workload};
use tcx_proto::agent::{ChannelList, channel_list::Entry};

const MAX_FAILED: usize = 32;

#[derive(Default)]
pub struct Ledger(Mutex<Pages>);

#[derive(Default)]
struct Pages {
    open: BTreeMap<u64, Entry>,
    opened: u64,
    failed: VecDeque<Entry>,
}

/// A channel is listed for as long as this lasts.
pub struct Listed<'a>(&'a Ledger, u64);

impl Ledger {
    pub fn open(&self, time: Time, place: &str, peer: &Workload) -> Listed<'_> {
        let mut pages = self.pages();
        pages.opened += 1;
        let number = pages.opened;
        pages.open.insert(
            number,
            Entry { time: time.0, place: place.into(), peer: peer.to_string(), refusal: None },
        );
        Listed(self, number)
    }

    /// One that repeats replaces the earlier, so that it crowds out no other.
    pub fn fail(&self, time: Time, place: &str, peer: String, reason: &Refusal) {
        let new = Entry { time: time.0, place: place.into(), peer, refusal: Some(reason.clone().into()) };
        let failed = &mut self.pages().failed;
        failed.retain(|old| (&old.place, &old.peer, &old.refusal) != (&new.place, &new.peer, &new.refusal));
        failed.push_back(new);
        failed.drain(..failed.len().saturating_sub(MAX_FAILED));
    }

    pub fn list(&self) -> ChannelList {
        let pages = self.pages();
        ChannelList { open: pages.open.values().cloned().collect(), failed: pages.failed.clone().into() }
    }

    fn pages(&self) -> MutexGuard<'_, Pages> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.0.pages().open.remove(&self.1);
    }
}

//! Which peers are still to be believed: the Deploy Service's list of valid Root VMs, kept fresh.

use std::{convert::Infallible, time::Duration};

use tcx_guest::Guest;
use tcx_pki::{Refusal, Result, Workload, refusal, statements::RootVmList};
use tcx_proto::common::Empty;
use tcx_transport::ask;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

const POLL: Duration = Duration::from_secs(10);
/// Between the fetches that peers of unknown Root VMs cause.
const LEAST_GAP: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Standing {
    list: watch::Sender<Option<RootVmList>>,
    /// When the last fetch began, and how it ended.
    last: Mutex<Option<(Instant, Result<()>)>>,
}

impl Standing {
    pub async fn keep_fresh(&self, guest: &Guest) -> Infallible {
        loop {
            // Without them, the list runs out, and every channel with it.
            let _ = tokio::join!(guest.sync_time(), self.refresh(guest));
            sleep(POLL).await;
        }
    }

    /// The peer's Root VM may be newer than the list.
    pub async fn require(&self, guest: &Guest, peer: &Workload) -> Result<()> {
        if self.check(guest, peer).is_err() {
            let fetched = self.refresh(guest).await;
            fetched.map_err(|e| {
                e.context("cannot learn from the Deploy Service whether the peer's host is valid")
            })?;
        }
        self.check(guest, peer)
    }

    /// Returns when the list no longer vouches for `peer`.
    pub async fn lapse(&self, guest: &Guest, peer: &Workload) -> Refusal {
        let mut changes = self.list.subscribe();
        loop {
            if let Err(reason) = self.check(guest, peer) {
                return reason;
            }
            // A list also expires.
            let _ = timeout(POLL, changes.changed()).await;
        }
    }

    pub fn check(&self, guest: &Guest, peer: &Workload) -> Result<()> {
        let list = self.list.borrow();
        let list =
            list.as_ref().ok_or_else(|| refusal!(Unavailable, "the VM has no list of valid Root VMs"))?;
        peer.require_standing(list, guest.clock.now())
    }

    async fn refresh(&self, guest: &Guest) -> Result<()> {
        let asked = Instant::now();
        let mut last = self.last.lock().await;
        match &*last {
            Some((began, outcome)) if *began >= asked => return outcome.clone(),
            Some((began, _)) => sleep_until(*began + LEAST_GAP).await,
            None => {}
        }
        let began = Instant::now();
        let fetch = async {
            let signed = ask("the Host Service", guest.directory().await?.root_vms(Empty {})).await?;
            self.take(guest.domain.open(&signed.envelope, guest.clock.now())?.document);
            Ok(())
        };
        last.insert((began, fetch.await)).1.clone()
    }

    /// The host could play back a list from before a revocation.
    fn take(&self, new: RootVmList) {
        self.list.send_if_modified(|list| {
            let is_later =
                list.as_ref().is_none_or(|old| (new.number, new.expires) > (old.number, old.expires));
            is_later.then(|| *list = Some(new)).is_some()
        });
    }
}

#[cfg(test)]
mod tests {
    use tcx_pki::Time;

    use super::*;

    #[test]
    fn an_earlier_list_never_replaces_a_later() {
        let standing = Standing::default();
        for (given, kept) in
            [((5, 100), (5, 100)), ((4, 200), (5, 100)), ((5, 99), (5, 100)), ((6, 100), (6, 100))]
        {
            standing.take(RootVmList {
                version: 1,
                number: given.0,
                expires: Time(given.1),
                keys: Vec::new(),
            });
            assert_eq!(standing.list.borrow().as_ref().map(|list| (list.number, list.expires.0)), Some(kept));
        }
    }
}

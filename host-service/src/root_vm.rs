//! Keeping a Root VM alive for each domain.

use std::{sync::Arc, time::Duration};

use tcx_pki::{Digest, Refusal, Result, require};
use tokio::{sync::watch, time::Instant};

use crate::{
    domains::Membership,
    host::Host,
    vm::{Guest, Phase, Record, Size, Vm},
    vsock::Vsock,
    watchdog,
};

const SIZE: Size = Size { memory_mib: 192, vcpus: 1 };
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
/// A Root VM that lived this long was not part of a crash loop.
const STABLE: Duration = Duration::from_secs(30);

/// What the container VMs may expect of their Root VM just now.
#[derive(Default)]
pub struct RootVm {
    state: watch::Sender<State>,
    /// The id of the key that the host last vouched for.
    key: watch::Sender<Option<Digest>>,
}

#[derive(Clone, Default)]
enum State {
    #[default]
    Starting,
    Ready(Vsock),
    /// It runs, and may still hold a certificate, but its latest attempt to get one failed.
    Refused(Vsock, Refusal),
    Failed(Refusal),
}

impl State {
    fn failure(&self) -> Option<Refusal> {
        match self {
            Self::Refused(_, refusal) => Some(refusal.clone().context("this host's Root VM is not attested")),
            Self::Failed(refusal) => Some(refusal.clone().context("this host's Root VM did not start")),
            Self::Starting | Self::Ready(_) => None,
        }
    }
}

impl RootVm {
    /// Returns as soon as it is known that no VM can be attested, with the reason.
    pub async fn failure(&self) -> Refusal {
        self.when(State::failure).await
    }

    pub fn readiness(&self) -> Result<()> {
        let state = self.state.borrow();
        require!(!matches!(*state, State::Starting), Unavailable, "this host's Root VM is starting");
        state.failure().map_or(Ok(()), Err)
    }

    /// Waits for a Root VM that is starting.
    pub async fn vsock(&self) -> Result<Vsock> {
        self.when(|state| match state {
            State::Ready(vsock) | State::Refused(vsock, _) => Some(Ok(vsock.clone())),
            State::Failed(refusal) => Some(Err(refusal.clone())),
            State::Starting => None,
        })
        .await
    }

    pub fn note_key(&self, key: Digest) {
        self.key.send_replace(Some(key));
    }

    /// Waits for a Root VM that is attested, and gives the id of its key.
    pub async fn attested(&self) -> Digest {
        self.when(|state| self.key.borrow().filter(|_| matches!(state, State::Ready(_)))).await
    }

    /// Returns when that Root VM has ended or been refused.
    pub async fn lapsed(&self, key: Digest) {
        let is_standing = |state: &State| matches!(state, State::Ready(_)) && *self.key.borrow() == Some(key);
        self.when(|state| (!is_standing(state)).then_some(())).await;
    }

    async fn when<T>(&self, test: impl Fn(&State) -> Option<T>) -> T {
        let mut states = self.state.subscribe();
        loop {
            if let Some(found) = test(&states.borrow_and_update()) {
                return found;
            }
            // `self` holds the sender, so the channel is open.
            let _ = states.changed().await;
        }
    }
}

/// Starts a Root VM, and another whenever it ends, until `shutdown`. A Root VM holds nothing that
/// it cannot lose and is of no use without the Host Service, so each Host Service has its own.
pub async fn keep_alive(host: &Arc<Host>, domain: &Membership, shutdown: impl Future<Output = ()>) {
    let dir = domain.dir.join("root-vm");
    Vm::remove(&dir).await;
    let mut shutdown = std::pin::pin!(shutdown);
    let mut pause = SHORTEST_PAUSE;
    loop {
        domain.root_vm.state.send_replace(State::Starting);
        let started = Instant::now();
        let record = Record::new(host, &domain.root_vm_name(), Guest::RootVm, SIZE, None);
        let vm = Vm::launch(host.clone(), dir.clone(), Record { domain: domain.further, ..record });
        tokio::select! {
            () = follow(host, domain, &vm) => {}
            never = watchdog::guard(&vm, &host.config.run_dir) => match never {},
            () = &mut shutdown => {
                vm.end().await;
                return;
            }
        }
        pause = if started.elapsed() >= STABLE { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(pause * 2) };
        tokio::select! { () = tokio::time::sleep(pause) => {}, () = &mut shutdown => return }
    }
}

/// Publishes the VM's phases until it ends.
async fn follow(host: &Host, domain: &Membership, vm: &Vm) {
    let mut seen = Phase::Booting;
    while !matches!(seen, Phase::Ended(_)) {
        let phase = vm.when(|phase| (*phase != seen).then(|| phase.clone())).await;
        if let Phase::Refused(refusal) = &phase {
            crate::failures::keep(&host.config.state_dir, &vm.record(), refusal);
        }
        domain.root_vm.state.send_replace(match &phase {
            Phase::Ready => State::Ready(vm.vsock()),
            Phase::Refused(refusal) => State::Refused(vm.vsock(), refusal.clone()),
            Phase::Ended(reason) if seen == Phase::Booting => State::Failed(reason.clone()),
            // It did boot, so its successor is worth waiting for.
            Phase::Ended(_) | Phase::Booting => State::Starting,
        });
        seen = phase;
    }
}

//! How often each caller may call.

use std::{
    net::{IpAddr, Ipv6Addr},
    num::NonZeroU32,
    sync::atomic::{AtomicU32, Ordering},
};

use governor::{Quota, RateLimiter, clock::DefaultClock, state::keyed::HashMapStateStore};
use tcx_pki::{Name, Peer, Result, refusal};

/// A caller that has been quiet may use this many seconds' calls at once.
const BURST_SECONDS: NonZeroU32 = NonZeroU32::new(10).expect("it is not zero");
const SWEEP_EVERY: u32 = 4096;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Caller {
    Member(&'static str, Name),
    /// With no certificate, or not yet.
    Address(IpAddr),
}

impl Caller {
    pub fn new(peer: Option<&Peer>, address: IpAddr) -> Self {
        match (peer, address.to_canonical()) {
            // A Root VM chooses its VMs' names, so they count as it does.
            (Some(peer), _) if peer.subject.role == tcx_pki::Role::Vm => {
                Self::new(peer.issuer.as_deref(), address)
            }
            (Some(peer), _) => Self::Member(peer.subject.role.label(), peer.subject.name.clone()),
            // One party has a whole /64.
            (None, IpAddr::V6(address)) => {
                Self::Address(Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into())
            }
            (None, address) => Self::Address(address),
        }
    }
}

pub struct Pace {
    limiter: RateLimiter<Caller, HashMapStateStore<Caller>, DefaultClock>,
    per_second: NonZeroU32,
    calls: AtomicU32,
}

impl Pace {
    pub fn new(per_second: NonZeroU32) -> Self {
        let quota = Quota::per_second(per_second).allow_burst(per_second.saturating_mul(BURST_SECONDS));
        Self { limiter: RateLimiter::hashmap(quota), per_second, calls: AtomicU32::new(0) }
    }

    pub fn admit(&self, caller: &Caller) -> Result<()> {
        if self.calls.fetch_add(1, Ordering::Relaxed).is_multiple_of(SWEEP_EVERY) {
            self.limiter.retain_recent();
        }
        self.limiter.check_key(caller).map_err(|_| {
            refusal!(
                OverQuota,
                "the Deploy Service takes {} calls a second from each caller; slow down, or have its operator raise calls_per_second",
                self.per_second
            )
        })
    }
}

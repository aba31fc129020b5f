//! Names, which the Deploy Service keeps. They only say where to try: the greeting says who is there.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tcx_pki::{Document, Name, Registration, Result, Workload, random, refusal, require};
use tcx_policy::network::Peers;
use tcx_proto::{common::Signed, deploy::NameQuery};
use tcx_transport::{ask, deadline};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{Channels, Link, broken, tuned};

const HOST: &str = "the Host Service";
/// How long an answer is used before the Deploy Service is asked again.
const FRESH: Duration = Duration::from_secs(10);
const MAX_KNOWN: usize = 64;
const MAX_HOLDERS: usize = 16;
/// Between the tries of a name's addresses, some of which may lead nowhere from here.
const STAGGER: Duration = Duration::from_millis(250);
const TRY_TIMEOUT: Duration = Duration::from_secs(15);

pub type Holders = Arc<[(Workload, Vec<SocketAddr>)]>;

pub struct Names {
    held: Mutex<BTreeSet<Name>>,
    known: Mutex<BTreeMap<(Name, Name), (Instant, Holders)>>,
    /// The host takes few connections from a guest.
    calls: Semaphore,
}

/// No other listener of this VM has the name while this lasts.
pub struct Held<'a>(&'a Names, &'a Name);

impl Default for Names {
    fn default() -> Self {
        Self { held: Mutex::default(), known: Mutex::default(), calls: Semaphore::new(3) }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.held.lock().unwrap_or_else(PoisonError::into_inner).remove(self.1);
    }
}

pub fn wanted(name: &Name) -> String {
    format!("name/{name}")
}

impl Channels {
    pub(super) fn hold<'a>(&'a self, name: &'a Name) -> Result<Held<'a>> {
        require!(
            self.network.names.contains(name),
            NotGranted,
            "this workload is not called {name}; it needs `tcx grant --name {name}`, or the annotation io.tcx.name={name}"
        );
        let is_free = self.names.held.lock().unwrap_or_else(PoisonError::into_inner).insert(name.clone());
        require!(is_free, NameTaken, "another listener in this VM has the name {name}; close it first");
        Ok(Held(&self.names, name))
    }

    /// With no address, it withdraws the name.
    pub(super) async fn register(&self, name: &Name, mut addresses: Vec<SocketAddr>) -> Result<()> {
        let _turn = self.names.calls.acquire().await;
        addresses.truncate(Registration::MAX_ADDRESSES);
        let unix_millis = self.guest.clock.since_epoch().as_millis().try_into().unwrap_or(u64::MAX);
        let registration =
            Registration { version: Registration::VERSION, name: name.clone(), addresses, unix_millis };
        let envelope = self.guest.certified()?.0.sign(&registration)?;
        ask(HOST, self.guest.directory().await?.register(Signed { envelope })).await.map(drop)
    }

    pub(super) async fn look_up(&self, owner: &Name, name: &Name) -> Result<Holders> {
        let answer = {
            let _turn = self.names.calls.acquire().await;
            let query = NameQuery { owner: owner.to_string(), name: name.to_string() };
            ask(HOST, self.guest.directory().await?.look_up(query)).await?
        };
        let (mut holders, mut reason) = (
            Vec::new(),
            refusal!(
                NotFound,
                "nobody listens under the name {owner}/{name}; its owner can check with `tcx names`"
            ),
        );
        for holder in answer.holders.into_iter().take(MAX_HOLDERS) {
            let verify = async {
                let (peer, registration) = self.guest.domain.registered(
                    &holder.registration,
                    &holder.receipt,
                    self.guest.clock.now(),
                )?;
                require!(
                    (&peer.receipt.owner, &registration.name) == (owner, name),
                    WrongOwner,
                    "the host answered with {peer}, and not with {owner}/{name}"
                );
                self.standing.require(&self.guest, &peer).await.map(|()| (peer, registration.addresses))
            };
            match verify.await {
                Ok(holder) => holders.push(holder),
                Err(refusal) => reason = refusal,
            }
        }
        if holders.is_empty() { Err(reason) } else { Ok(holders.into()) }
    }

    /// To any VM that listens under the name, and is also `expected`.
    pub(super) async fn dial(&self, owner: &Name, name: &Name, expected: Option<&Peers>) -> Result<Link> {
        let is_expected = |peer: &Workload| {
            let receipt = &peer.receipt;
            require!(
                receipt.owner == *owner && receipt.names.contains(name),
                WrongOwner,
                "{peer} answers at the address of {owner}/{name}"
            );
            require!(
                expected.is_none_or(|expected| expected.has(&self.owner, receipt)),
                NotGranted,
                "{peer}, of grant {}, has the name and is not what was expected",
                receipt.grant.short()
            );
            Ok(())
        };
        let key = (owner.clone(), name.clone());
        let known = || self.names.known.lock().unwrap_or_else(PoisonError::into_inner);
        let mut earlier = known().get(&key).cloned();
        if let Some((_, holders)) = earlier.take_if(|(at, _)| at.elapsed() < FRESH)
            && let Ok(link) = self.try_each(&holders, name, &is_expected).await
        {
            return Ok(link);
        }
        let holders = match (self.look_up(owner, name).await, earlier) {
            (Err(refusal), Some((_, earlier))) if refusal.code == tcx_pki::Code::Unavailable => earlier,
            (found, _) => found?,
        };
        {
            let mut known = known();
            if known.len() >= MAX_KNOWN {
                known.pop_first();
            }
            known.insert(key, (Instant::now(), holders.clone()));
        }
        self.try_each(&holders, name, &is_expected).await
    }

    async fn try_each(
        &self,
        holders: &Holders,
        name: &Name,
        check: &impl Fn(&Workload) -> Result<()>,
    ) -> Result<Link> {
        let start = usize::from(u16::from_be_bytes(random())) % holders.len().max(1);
        let (mut reason, mut addresses) = (None, Vec::new());
        for (peer, own) in holders[start..].iter().chain(&holders[..start]) {
            match check(peer) {
                // Another owner's word must not lead to what this VM keeps to itself.
                Ok(()) => addresses.extend(own.iter().copied().filter(is_elsewhere)),
                Err(refusal) => reason = Some(refusal),
            }
        }
        let mut tries = FuturesUnordered::new();
        for (turn, address) in (0..).zip(addresses) {
            tries.push(async move {
                if turn > 0 {
                    sleep(STAGGER * turn).await;
                }
                let connect = async { self.machine.dial(address).await.map_err(broken) };
                deadline(TRY_TIMEOUT, "a connection", connect).await.map_err(|e| e.context(address))
            });
        }
        while let Some(connected) = tries.next().await {
            match connected {
                Ok(stream) => {
                    match deadline(TRY_TIMEOUT, "the peer", self.call(tuned(stream), &wanted(name), check))
                        .await
                    {
                        Ok(link) => return Ok(link),
                        Err(refusal) => reason = Some(refusal),
                    }
                }
                // What a peer has said tells more.
                Err(refusal) => drop(reason.get_or_insert(refusal)),
            }
        }
        Err(reason
            .unwrap_or_else(|| refusal!(Unavailable, "{name} has no address that another VM can reach")))
    }
}

pub fn is_elsewhere(address: &SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    !ip.is_loopback() && !ip.is_unspecified()
}

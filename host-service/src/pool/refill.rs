//! Filling the pool, one VM at a time, and emptying it when the domain would refuse its VMs.

use std::{convert::Infallible, future::pending, time::Duration};

use tcx_pki::{Digest, Envelope, Result, refusal, statements::RootVmList};
use tcx_proto::{
    agent::{Frame, Open, Request, agent_client::AgentClient, frame::Kind, request::Call},
    common::Empty,
    ports,
};
use tcx_transport::{ask, channel};
use tokio::time::{sleep, timeout};

use super::Pool;
use crate::{fleet::Fleet, host::Host, vm::Size};

const AGENT: &str = "the VM's agent";
/// Between two looks at the domain, and at the guests' files.
const REVIEW: Duration = Duration::from_secs(5);
/// A start that has just taken a VM needs the processors, and its Root VM.
const AFTER_A_START: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub async fn keep_full(fleet: &Fleet) -> Infallible {
    let (pool, host) = (&fleet.pool, &fleet.pool.host);
    if host.config.pool_mib(0) == 0 {
        return pending().await;
    }
    loop {
        pool.note(Err(refusal!(Unavailable, "this host's Root VM is not attested")));
        let root_vm = host.domains.first().root_vm.attested().await;
        tokio::select! {
            () = host.domains.first().root_vm.lapsed(root_vm) => pool.drop_all().await,
            never = under(fleet, root_vm) => match never {},
        }
    }
}

/// For as long as this Root VM lasts.
async fn under(fleet: &Fleet, root_vm: Digest) -> Infallible {
    let (pool, host) = (&fleet.pool, &fleet.pool.host);
    loop {
        match standing(host, root_vm).await {
            Ok(Some(references)) => {
                tokio::select! {
                    () = change(host, root_vm, references) => pool.drop_all().await,
                    never = fill(fleet) => match never {},
                }
                continue;
            }
            Ok(None) => {
                pool.note(Err(refusal!(InvalidRootVm, "the domain no longer accepts this host's Root VM")))
            }
            Err(refusal) => pool.note(Err(refusal)),
        }
        sleep(REVIEW).await;
    }
}

/// The VMs stay while the Deploy Service is away.
async fn change(host: &Host, root_vm: Digest, references: Digest) {
    loop {
        sleep(REVIEW).await;
        if standing(host, root_vm).await.is_ok_and(|now| now != Some(references)) {
            return;
        }
    }
}

/// The digest of the domain's reference values, if it still accepts this Root VM.
async fn standing(host: &Host, root_vm: Digest) -> Result<Option<Digest>> {
    let list = host
        .domains
        .first()
        .deploy
        .relay(Empty {}, |mut deploy, empty| async move { deploy.directory.root_vms(empty).await });
    if !Envelope::parse(&list.await?.envelope)?.unverified::<RootVmList>()?.keys.contains(&root_vm) {
        return Ok(None);
    }
    let values = host
        .domains
        .first()
        .deploy
        .relay(Empty {}, |mut deploy, empty| async move { deploy.directory.references(empty).await });
    Ok(Some(Envelope::parse(&values.await?.envelope)?.digest()))
}

async fn fill(fleet: &Fleet) -> Infallible {
    let (pool, mut pause) = (&fleet.pool, AFTER_A_START);
    pool.note(Ok(()));
    loop {
        pool.drop_stale().await;
        // The emptiest class first.
        let short = pool.host.config.pool_sizes().filter(|(size, wanted)| pool.ready(*size) < *wanted);
        let Some((size, _)) = short.min_by_key(|(size, _)| pool.ready(*size)) else {
            if timeout(REVIEW, pool.changed.notified()).await.is_ok() {
                sleep(AFTER_A_START).await;
            }
            continue;
        };
        pool.cold_starts.closed().await;
        let outcome = boot(fleet, size).await;
        pool.note(outcome.clone());
        if let Err(refusal) = outcome {
            tracing::warn!("cannot fill the pool: {refusal}");
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        } else {
            pause = AFTER_A_START;
        }
    }
}

async fn boot(fleet: &Fleet, size: Size) -> Result<()> {
    let vm = fleet.launch_for_pool(size)?;
    vm.booted().await?;
    // The guest cannot rehearse being called. It refuses these, and has then read the code that answers.
    let knock = async {
        let mut agent = AgentClient::new(channel(vm.vsock().connect(ports::AGENT_HOST).await?).await?);
        let _ = ask(AGENT, agent.call(Request { call: Some(Call::Wait(Default::default())) })).await;
        ask(
            AGENT,
            agent.stream(futures_util::stream::iter([Frame { kind: Some(Kind::Open(Open::default())) }])),
        )
        .await
    };
    let _ = knock.await;
    // One that has ended by now is a failure, unless a start had taken it.
    if vm.record().is_in_pool() { vm.booted().await } else { Ok(()) }
}

impl Pool {
    fn note(&self, outcome: Result<()>) {
        self.lock().obstacle = outcome.err().map(|refusal| refusal.to_string()).unwrap_or_default();
    }
}

//! The container's host-side network.
//!
//! Docker or a CNI plug-in puts veths in the holder's namespace, at any time. The guest takes their
//! place: it gets their addresses, and their frames are redirected before the namespace's own stack
//! can see them and answer. The tap that they go to is the VM's own, or in remote mode the shim's, whose
//! frames travel inside the owner's TLS.

mod files;
mod forward;
mod netlink;
mod resolver;
mod wiring;

use std::{
    collections::BTreeSet,
    convert::Infallible,
    future::pending,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tcx_proto::agent::{Configure, Open, request::Call};
use tcx_transport::stream::Endpoint;
use tokio::sync::{Mutex, watch};

use self::netlink::{Card, Namespace};
use crate::{
    process::when,
    spec::{EtcFiles, Plan},
    vm::Vm,
};

const OWN_TAP: &str = "tcx0";
/// Docker makes a change in several steps.
const SETTLE: Duration = Duration::from_millis(20);

pub struct Network {
    path: PathBuf,
    namespace: Arc<Namespace>,
    hostname: String,
    has_host_address: bool,
    files: watch::Sender<EtcFiles>,
    applied: Mutex<Applied>,
    has_resolver: watch::Sender<bool>,
    /// In remote mode, once the guest is ready for them.
    frames: watch::Sender<Option<Endpoint>>,
}

#[derive(Default)]
struct Applied {
    tap: Option<u32>,
    frames: Option<Endpoint>,
    cards: Vec<Card>,
    /// The indices of those through which Docker's DNS server can ask others.
    resolver_cards: BTreeSet<u32>,
    configure: Option<Configure>,
}

impl Network {
    pub fn open(path: &Path, plan: &Plan) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            namespace: Arc::new(Namespace::open(path)?),
            hostname: plan.hostname.clone(),
            has_host_address: plan.has_host_address,
            files: watch::Sender::new(plan.etc.clone()),
            applied: Mutex::default(),
            has_resolver: watch::Sender::new(false),
            frames: watch::Sender::new(None),
        })
    }

    /// A pod's come with its containers.
    pub fn add_files(&self, more: &EtcFiles) {
        self.files.send_modify(|EtcFiles { resolv_conf, hosts, hostname }| {
            for (file, more) in
                [(resolv_conf, &more.resolv_conf), (hosts, &more.hosts), (hostname, &more.hostname)]
            {
                *file = more.clone().or(file.take());
            }
        });
    }

    /// Relays `kubectl port-forward`, for as long as it is polled.
    pub async fn forward(&self, vm: &Arc<Vm>) -> Infallible {
        warn_at_end("forwarding ports", forward::relay(vm, &self.namespace)).await;
        pending().await
    }

    /// Joins the VM to the veths that are there already. If that fails, the first update tries again, and says why.
    pub async fn wire_early(&self, vm: &Vm) {
        if let Ok(cards) = self.namespace.cards().await {
            let _ = self.wire(vm, &mut *self.applied.lock().await, cards, false).await;
        }
    }

    /// Brings the guest up to date with the namespace and the files.
    pub async fn update(&self, vm: &Vm) -> Result<()> {
        let mut applied = self.applied.lock().await;
        let etc = self.files.borrow().clone();
        let resolv_conf = files::read(&etc.resolv_conf)?;
        let host_address = match &applied.configure {
            Some(last) => last.host_address.clone(),
            None if self.has_host_address => vm.expose().await?,
            None => Vec::new(),
        };
        let mut configure = Configure {
            host_address,
            hostname: self.hostname.clone(),
            interfaces: Vec::new(),
            resolver: resolver::is_named_in(&resolv_conf),
            tunnelled: vm.is_remote(),
            resolv_conf,
            hosts: files::read(&etc.hosts)?,
            etc_hostname: files::read(&etc.hostname)?,
        };
        let cards = self.namespace.cards().await?;
        ensure!(
            cards.iter().map(|card| card.mac).collect::<BTreeSet<_>>().len() == cards.len(),
            "a VM needs another MAC address on each of its networks; leave out --mac-address"
        );
        for card in &cards {
            let interface = self.namespace.describe(card).await;
            configure.interfaces.push(interface.context("cannot read the container's addresses and routes")?);
        }
        self.wire(vm, &mut applied, cards, configure.resolver)
            .await
            .context("cannot join the VM to the container's network")?;
        if applied.configure.as_ref() != Some(&configure) {
            vm.call_patiently(Call::Configure(configure.clone())).await?;
            self.has_resolver.send_modify(|has| *has |= configure.resolver);
            self.frames.send_replace(applied.frames.clone());
            applied.configure = Some(configure);
        }
        Ok(())
    }

    /// Passes on changes, DNS queries and any frames, for as long as it is polled. It does nothing before the first update.
    pub async fn follow(&self, vm: &Vm) -> Infallible {
        let changes = async {
            let mut links = self.namespace.changes()?;
            // A host has few watchers to give. Docker changes the files just before or after a link.
            let files = files::Changes::of(&self.files.borrow())
                .inspect_err(|e| tracing::warn!("cannot watch /etc/hosts: {e}"))
                .ok();
            loop {
                let file = async {
                    match &files {
                        Some(files) => files.next().await,
                        None => pending().await,
                    }
                };
                tokio::select! { changed = links.next() => changed?, changed = file => changed? }
                tokio::time::sleep(SETTLE).await;
                if self.applied.lock().await.configure.is_some()
                    && let Err(error) = self.update(vm).await
                {
                    tracing::warn!("{error:#}");
                }
            }
        };
        let queries = async {
            when(&self.has_resolver, |has| has.then_some(())).await;
            resolver::relay(vm, &self.namespace).await
        };
        let frames = async {
            let endpoint = when(&self.frames, Clone::clone).await;
            vm.join(Open { frames: true, ..Open::default() }, &endpoint).await
        };
        tokio::join!(
            warn_at_end("following the network", changes),
            warn_at_end("relaying DNS", queries),
            warn_at_end("carrying frames", frames)
        );
        pending().await
    }

    /// Gives a namespace that outlives the container its traffic back.
    pub async fn leave(&self) {
        for card in &self.applied.lock().await.cards {
            self.namespace.unwire(card.index).await;
        }
    }

    async fn wire(&self, vm: &Vm, applied: &mut Applied, cards: Vec<Card>, has_resolver: bool) -> Result<()> {
        let tap = match applied.tap {
            Some(tap) => tap,
            None if cards.is_empty() => return Ok(()),
            None if vm.is_remote() => {
                let tap = self.namespace.inside(|| tcx_tap::create(OWN_TAP, false))?;
                let (outward, inward) = tokio::io::split(tcx_tap::carry(tap)?);
                applied.frames = Some(Endpoint::new(outward, inward));
                *applied.tap.insert(self.namespace.adopt_tap(OWN_TAP).await?)
            }
            None => {
                *applied.tap.insert(self.namespace.adopt_tap(&vm.attach_network(&self.path).await?).await?)
            }
        };
        if applied.cards != cards {
            self.namespace.wire_tap(tap, &cards).await?;
            for card in cards.iter().filter(|card| !applied.cards.contains(card)) {
                applied.resolver_cards.remove(&card.index);
                self.namespace.wire_card(card, tap).await?;
            }
            applied.cards = cards;
        }
        for card in
            applied.cards.iter().filter(|card| has_resolver && applied.resolver_cards.insert(card.index))
        {
            self.namespace.let_resolver_out(card, tap).await?;
        }
        Ok(())
    }
}

async fn warn_at_end(what: &str, work: impl Future<Output = Result<()>>) {
    if let Err(error) = work.await {
        tracing::warn!("{what} has stopped: {error:#}");
    }
}

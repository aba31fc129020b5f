//! The key of the TLS ports, and its certificate, kept fresh.

use std::{convert::Infallible, time::Duration};

use tcx_pki::{
    Digest, Document, Result, Time, refusal, require,
    served::{self, ServedKey},
    warrants::CertificateOrder,
};
use tcx_proto::{common::Signed, deploy::ServedName};
use tcx_transport::{ask, deadline, tls::public::Shown};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::Channels;

const HOST: &str = "the Host Service";
const POLL: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(300);
/// From a probe that passes until a Service leads to the pod.
const ROUTING: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_secs(15);
/// Public authorities allow a few failures an hour.
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

pub struct Certificate {
    pub key: ServedKey,
    /// With its expiry.
    current: watch::Sender<Option<(Shown, Time)>>,
    /// The host takes few connections from a guest, so what strangers cause takes turns.
    pub turn: tokio::sync::Mutex<()>,
    pub passed_probe: Notify,
}

impl Certificate {
    pub fn new() -> Result<Self> {
        Ok(Self {
            key: ServedKey::generate()?,
            current: Default::default(),
            turn: Default::default(),
            passed_probe: Notify::new(),
        })
    }

    pub fn is_ready(&self) -> bool {
        self.current.borrow().is_some()
    }

    /// Waits for the first.
    pub async fn shown(&self) -> Result<Shown> {
        let first =
            self.current.subscribe().wait_for(Option::is_some).await.ok().and_then(|found| found.clone());
        first.map(|(shown, _)| shown).ok_or_else(|| refusal!(Unavailable, "the port has no certificate"))
    }
}

impl Channels {
    /// Until ACME has given one, the domain's stands in: its validation may need a pod that is ready.
    pub(super) async fn keep_certified(&self, own: &Certificate) -> Infallible {
        let (by_acme, mut pause) = (self.network.tls.acme, FIRST_PAUSE);
        if by_acme && self.network.tls.ports.iter().any(|port| self.network.probes.contains_key(port)) {
            let _ = timeout(PATIENCE, self.become_ready(own)).await;
        }
        loop {
            if let Ok(until) = self.certify(own, by_acme).await {
                pause = FIRST_PAUSE;
                sleep(FIRST_PAUSE.max(self.guest.clock.now().until(until) / 3 * 2)).await;
                continue;
            }
            let soon = self.guest.clock.now().plus(LONGEST_PAUSE);
            let mut is_usable = own.current.borrow().as_ref().is_some_and(|(_, until)| *until > soon);
            if by_acme && !is_usable {
                is_usable = self.certify(own, false).await.is_ok();
            }
            sleep(if is_usable { pause } else { FIRST_PAUSE }).await;
            pause = LONGEST_PAUSE.min(pause * 4);
        }
    }

    /// An order before that could only fail, and a failure counts against the name.
    async fn become_ready(&self, own: &Certificate) {
        while self.certify(own, false).await.is_err() {
            sleep(FIRST_PAUSE).await;
        }
        own.passed_probe.notified().await;
        sleep(ROUTING).await;
    }

    /// Gives its expiry. A false one from the host would only make clients refuse the port.
    async fn certify(&self, own: &Certificate, by_acme: bool) -> Result<Time> {
        let obtain = async {
            let request = own.key.request(self.network.tls.names.iter().cloned().collect())?;
            let order = CertificateOrder { version: CertificateOrder::VERSION, request, by_acme };
            let order = Signed { envelope: self.guest.certified()?.0.sign(&order)? };
            loop {
                let chain =
                    ask(HOST, self.guest.warrants().await?.certify(order.clone())).await?.certificates;
                if let Some(first) = chain.first() {
                    let (key, validity) = served::describe(first)?;
                    require!(key == own.key.id(), BadCertificate, "the certificate is for another key");
                    own.current.send_replace(Some((Shown::new(&own.key, chain)?, validity.until)));
                    return Ok(validity.until);
                }
                sleep(POLL).await;
            }
        };
        let place = if by_acme { "ACME" } else { "certificate" };
        deadline(PATIENCE, "a certificate", obtain)
            .await
            .inspect_err(|e| self.note(place, "the Deploy Service", e))
    }

    /// What proves `name` to the ACME server. The order may be another VM's.
    pub(super) async fn challenge(&self, own: &Certificate, name: Option<String>) -> Result<Shown> {
        let tls = &self.network.tls;
        let name = name.filter(|name| tls.acme && tls.names.contains(name));
        let name = name.ok_or_else(|| refusal!(NotGranted, "the grant has no such name for ACME"))?;
        let _turn = own.turn.lock().await;
        let found =
            ask(HOST, self.guest.warrants().await?.challenge(ServedName { name: name.clone() })).await?;
        Shown::new(&own.key, vec![own.key.challenge(&name, Digest::from_slice(&found.digest)?)?])
    }
}

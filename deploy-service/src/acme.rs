//! Ordering certificates from an ACME server (RFC 8555), by TLS-ALPN-01 at the VMs' own ports.
//!
//! Each owner has an account of its own, as a server remembers which names an account has proved. A
//! challenge is kept in the store, since the validator may reach any VM of the name, and that any replica.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use instant_acme::{
    Account, AuthorizationStatus, ChallengeType, Identifier, Key, NewOrder, Order, OrderStatus, RetryPolicy,
};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject};
use serde::Deserialize;
use tcx_pki::{Chain, Digest, Name, Refusal, Result, refusal, require};
use tcx_transport::deadline;

use crate::{
    Service,
    store::{ServedNameRow, Tables},
};

/// Less than a VM waits.
const PATIENCE: Duration = Duration::from_secs(280);
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.3).timeout(Duration::from_secs(120));
const REMEMBER: Duration = Duration::from_secs(600);
const MAX_ORDERS: usize = 4096;

/// `[acme]` in the configuration. Setting it agrees to the server's terms of service.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AcmeServer {
    pub directory: String,
    /// Of the server's own certificate, in place of the machine's authorities.
    pub ca: Option<PathBuf>,
}

pub(crate) struct Acme {
    server: AcmeServer,
    /// By the digest of the VM's order: when it came, and its answer. An empty chain is not yet one.
    orders: Mutex<BTreeMap<Digest, (Instant, Result<Chain>)>>,
    /// An owner's orders take turns, so that none replaces another's challenge.
    turns: Mutex<BTreeMap<Name, Arc<tokio::sync::Mutex<()>>>>,
}

pub(crate) struct Wanted {
    pub owner: Name,
    pub names: Vec<String>,
    pub request: Vec<u8>,
}

impl Service {
    pub fn use_acme(&mut self, server: AcmeServer) -> Result<()> {
        #[allow(deprecated, reason = "ring is the workspace's one provider")]
        // An error means that there is one already.
        let _ = rustls::crypto::ring::default_provider().install_default();
        server.client()?;
        self.acme = Some(Arc::new(Acme { server, orders: Mutex::default(), turns: Mutex::default() }));
        Ok(())
    }

    async fn change<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self, &dyn Tables) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let service = self.clone();
        tokio::task::spawn_blocking(move || service.transact(|tables| work(&service, tables)))
            .await
            .map_err(failed)?
    }

    async fn acme_key(&self, owner: Name) -> Result<PrivatePkcs8KeyDer<'static>> {
        self.change(move |service, tables| {
            let place = format!("ACME key of owner {owner}");
            if let Some(sealed) = tables.acme_key(&owner)? {
                return Ok(service.master.open(&place, &sealed)?.to_vec().into());
            }
            let (_, key) = Key::generate_pkcs8().map_err(failed)?;
            tables.put_acme_key(&owner, &service.master.seal(&place, key.secret_pkcs8_der())).map(|()| key)
        })
        .await
    }

    async fn set_challenge(&self, name: String, challenge: Option<Digest>) -> Result<()> {
        self.change(move |_, tables| {
            let row = tables.served_name(&name)?.ok_or_else(|| failed(format!("it asks about {name}")))?;
            tables.put_served_name(&name, &ServedNameRow { challenge, ..row })
        })
        .await
    }
}

impl AcmeServer {
    fn client(&self) -> Result<instant_acme::AccountBuilder> {
        let client = self.ca.as_ref().map_or_else(Account::builder, Account::builder_with_root);
        client.map_err(|e| refusal!(Malformed, "cannot read the ACME server's authority: {e}; check acme.ca"))
    }
}

impl Acme {
    pub fn answer(&self, order: Digest) -> Option<Result<Chain>> {
        self.orders().get(&order).map(|(_, answer)| answer.clone())
    }

    pub fn begin(self: &Arc<Self>, service: Service, id: Digest, wanted: Wanted) -> Result<()> {
        let mut orders = self.orders();
        orders.retain(|_, (began, _)| began.elapsed() < REMEMBER);
        require!(orders.len() < MAX_ORDERS, OverQuota, "there are too many ACME orders; try again later");
        if orders.insert(id, (Instant::now(), Ok(Chain::new()))).is_none() {
            let own = self.clone();
            tokio::spawn(async move {
                let answer = deadline(PATIENCE, "the ACME server", own.obtain(&service, &wanted)).await;
                if let Err(refusal) = &answer {
                    tracing::warn!("no certificate for {}: {refusal}", wanted.names.join(", "));
                }
                own.orders().insert(id, (Instant::now(), answer));
            });
        }
        Ok(())
    }

    async fn obtain(&self, service: &Service, Wanted { owner, names, request }: &Wanted) -> Result<Chain> {
        let turn = self
            .turns
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(owner.clone())
            .or_default()
            .clone();
        let _turn = turn.lock().await;
        let pkcs8 = service.acme_key(owner.clone()).await?;
        let key = (Key::from_pkcs8_der(pkcs8.clone_key()).map_err(failed)?, pkcs8.into());
        let (account, _) = self
            .server
            .client()?
            .create_from_key(key, self.server.directory.clone())
            .await
            .map_err(failed)?;
        tracing::info!(
            event = "acme-order",
            "ordering {} with the account {}",
            names.join(", "),
            account.id()
        );
        let identifiers: Vec<_> = names.iter().cloned().map(Identifier::Dns).collect();
        let mut order = account.new_order(&NewOrder::new(&identifiers)).await.map_err(failed)?;
        let proved = prove(service, &mut order, names).await;
        for name in names {
            service.set_challenge(name.clone(), None).await?;
        }
        proved?;
        order.finalize_csr(request).await.map_err(failed)?;
        let pem = order.poll_certificate(&POLLING).await.map_err(failed)?;
        let chain = CertificateDer::pem_slice_iter(pem.as_bytes()).map(|der| der.map(|der| der.to_vec()));
        let chain = chain.collect::<Result<Chain, _>>().map_err(failed)?;
        if chain.is_empty() { Err(failed("it sent no certificate")) } else { Ok(chain) }
    }

    fn orders(&self) -> MutexGuard<'_, BTreeMap<Digest, (Instant, Result<Chain>)>> {
        self.orders.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn prove(service: &Service, order: &mut Order, names: &[String]) -> Result<()> {
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization.map_err(failed)?;
        if authorization.status == AuthorizationStatus::Valid {
            continue;
        }
        let challenge = authorization.challenge(ChallengeType::TlsAlpn01);
        let mut challenge = challenge.ok_or_else(|| failed("it does not offer tls-alpn-01"))?;
        let name = challenge.identifier().to_string();
        require!(
            names.contains(&name),
            BadCertificate,
            "the ACME server asks about a name that was not ordered"
        );
        let digest = Digest::of(challenge.key_authorization().as_str().as_bytes());
        service.set_challenge(name, Some(digest)).await?;
        challenge.set_ready().await.map_err(failed)?;
    }
    let cure =
        |why: String| failed(format!("{why}; each name must lead, at port 443, to a TLS port of the grant"));
    match order.poll_ready(&POLLING).await {
        Ok(OrderStatus::Ready) => Ok(()),
        Ok(_) => Err(cure("it could not validate a name".into())),
        Err(error) => Err(cure(error.to_string())),
    }
}

/// Not `unavailable`, for which a host would make the call again.
fn failed(why: impl std::fmt::Display) -> Refusal {
    refusal!(BadCertificate, "the ACME server gave no certificate: {why}")
}

//! What a grant gives applications besides their images: secrets, evidence and keys.

mod delivery;
mod http;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use tcx_evidence::{Purpose, Statement};
use tcx_pki::{Digest, Result, refusal};
use tcx_policy::Allowed;
use tcx_proto::{common::Empty, required};
use tcx_transport::ask;

use self::delivery::{Delivered, HOST};
use crate::{Agent, bind::Binding};

const POLL: Duration = Duration::from_secs(15);

/// What is behind the socket.
struct Application {
    agent: Agent,
    keys: Option<Mutex<tcx_keys::Service>>,
    /// The host takes few connections from a guest, and the agent has its own need of them.
    attesting: tokio::sync::Mutex<()>,
}

impl Agent {
    /// Before the first container. It is tried again for the next, if it fails.
    pub(crate) async fn serve_applications(&self, _: &Allowed, binding: &Binding) -> Result<()> {
        self.0.applications.get_or_try_init(|| self.start_serving(binding)).await.copied()
    }

    async fn start_serving(&self, binding: &Binding) -> Result<()> {
        let terms = binding.bound.policy.terms();
        let (api, has_secrets) = (&terms.network.api, !terms.secret_names().is_empty());
        let (mut keys, mut state) = (None, None);
        if has_secrets || api.has_key_service() {
            let first = required(delivery::fetch(&self.0.guest, binding, None).await?, "parcel")?;
            let Delivered { state: known, secrets, sealing_keys } = first;
            if api.has_key_service() {
                let mut service = tcx_keys::Service::new(sealing_keys);
                for (name, secret) in &api.keys {
                    service.grant(name, secret.as_ref().map(|secret| secrets.bytes(secret)).transpose()?)?;
                }
                keys = Some(service.into());
            }
            self.0.sandbox.set_secrets(secrets).await?;
            state = Some(known);
        }
        if api.is_offered() {
            let application = Application { agent: self.clone(), keys, attesting: Default::default() };
            tokio::spawn(Arc::new(application).serve(self.0.sandbox.machine.api_socket()?));
        }
        if has_secrets {
            tokio::spawn(self.clone().follow_secrets(state));
        }
        Ok(())
    }

    /// After any failure the containers keep what they have.
    async fn follow_secrets(self, mut known: Option<Digest>) -> Infallible {
        loop {
            tokio::time::sleep(POLL).await;
            if let Some(binding) = self.0.bind.get()
                && let Ok(Some(new)) = delivery::fetch(&self.0.guest, binding, known).await
                && self.0.sandbox.set_secrets(new.secrets).await.is_ok()
            {
                known = Some(new.state);
            }
        }
    }
}

impl Application {
    async fn attest(&self, given: &[u8]) -> Result<Statement> {
        let crate::Inner { guest, bind, sandbox, .. } = &*self.agent.0;
        let binding = required(bind.get(), "binding")?;
        if !binding.bound.policy.terms().network.api.attestation {
            return Err(not_granted("attestation"));
        }
        let mut data = [0; 64];
        let long =
            || refusal!(Malformed, "the body has {} bytes, and the limit is 64; send a digest", given.len());
        data.get_mut(..given.len()).ok_or_else(long)?.copy_from_slice(given);

        let _turn = self.attesting.lock().await;
        let (receipt, images) = (binding.receipt.clone(), sandbox.images());
        let attestation =
            guest.attest(Purpose::Application { data: &data, receipt: &receipt, images: &images }).await?;
        let (evidence, mut directory) = (attestation.evidence, guest.directory().await?);
        let credential = guest.certified()?.0;
        let unsigned = Statement {
            version: Statement::VERSION,
            made: guest.clock.now().to_string(),
            data,
            images,
            key: attestation.key,
            pinned_grant: attestation.pinned_grant,
            format: evidence.format,
            report: evidence.report,
            certificates: evidence.certificates,
            collateral: evidence.collateral,
            chain: credential.chain,
            root: guest.domain.der().into(),
            receipt,
            references: ask(HOST, directory.references(Empty {})).await?.envelope,
            root_vms: ask(HOST, directory.root_vms(Empty {})).await?.envelope,
            signature: Vec::new(),
        };
        unsigned.signed(&credential.key)
    }
}

fn not_granted(option: &str) -> tcx_pki::Refusal {
    refusal!(
        NotGranted,
        "the grant does not give this; add `--{option}`, or the annotation io.tcx.{option}=true"
    )
}

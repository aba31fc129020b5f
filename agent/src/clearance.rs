//! Before each call of an owner's credential, the Deploy Service is asked whether it has been revoked.

use std::collections::VecDeque;

use tcx_pki::{
    Document, Envelope, Result, random, require,
    warrants::{Clearance, Inquiry},
};
use tcx_proto::common::Signed;
use tcx_transport::{Session, ask};
use tokio::sync::Mutex;

use crate::Agent;

const MAX_REMEMBERED: usize = 64;

/// The latest connections that have been audited. The host takes few of a guest's, so inquiries take turns.
#[derive(Default)]
pub(crate) struct Cleared(Mutex<VecDeque<[u8; 32]>>);

impl Agent {
    pub(crate) async fn clear(&self, session: Option<&Session>) -> Result<()> {
        let Some(Session { peer: Some(peer), binding, .. }) = session else { return Ok(()) };
        if peer.scope.is_none() {
            return Ok(());
        }
        let (guest, mut cleared) = (&self.0.guest, self.0.cleared.0.lock().await);
        let is_first = !cleared.contains(binding);
        let inquiry = Inquiry { version: Inquiry::VERSION, nonce: random(), key: peer.key.id(), is_first };
        let envelope = guest.certified()?.0.sign(&inquiry)?;
        let asked = Envelope::parse(&envelope)?.digest();
        let answer = ask("the Host Service", guest.warrants().await?.clear(Signed { envelope })).await?;
        require!(
            guest.domain.open::<Clearance>(&answer.envelope, guest.clock.now())?.inquiry == asked,
            ReplayedEvidence,
            "the host delivered the answer to another inquiry about a credential"
        );
        if is_first {
            cleared.truncate(MAX_REMEMBERED - 1);
            cleared.push_front(*binding);
        }
        Ok(())
    }
}

//! The VM's certificate, and its answers to challenges.

use std::time::Duration;

use tcx_evidence::Purpose;
use tcx_guest::Guest;
use tcx_pki::{Code, Peer, Result, Role, require};
use tcx_policy::Allowed;
use tcx_proto::{
    agent::Proof,
    common::Version,
    root_vm::{CertifyRequest, root_vm_client::RootVmClient},
};
use tcx_transport::{Session, ask, greet};
use tonic::transport::Channel;

use crate::Agent;

pub(crate) const ROOT_VM: &str = "the Root VM";
const RETRY_PAUSE: Duration = Duration::from_secs(1);

impl Agent {
    /// Gets or renews the VM's certificate, from whichever Root VM the host has now.
    pub async fn certify(&self) -> Result<Peer> {
        let guest = &self.0.guest;
        guest.sync_time().await?;
        self.0.sandbox.machine.set_time(guest.clock.since_epoch())?;
        // A bind at the same moment would leave the certificate without its owner.
        let _still = self.0.bind.hold().await;
        let chain = again_if_cut_off(|| async {
            let (mut root_vm, session) = connect(guest).await?;
            let attestation = guest.attest(Purpose::Certify { session: &session.binding }).await?;
            let request = CertifyRequest { attestation: Some(attestation.into()), receipt: self.receipt() };
            ask(ROOT_VM, root_vm.certify(request)).await
        });
        guest.adopt(chain.await?.certificates, Role::Vm)
    }

    pub(crate) async fn prove(&self, _: Allowed, nonce: &[u8], session: &Session) -> Result<Proof> {
        require!((16..=64).contains(&nonce.len()), Malformed, "a nonce has from 16 to 64 bytes");
        let (receipt, images) = (self.receipt(), self.0.sandbox.images());
        let attestation = self
            .0
            .guest
            .attest(Purpose::Prove { nonce, session: &session.binding, receipt: &receipt, images: &images })
            .await?;
        Ok(Proof {
            attestation: Some(attestation.into()),
            receipt,
            images: images.iter().map(|id| id.0.into()).collect(),
        })
    }

    fn receipt(&self) -> Vec<u8> {
        self.0.bind.get().map(|binding| binding.receipt.clone()).unwrap_or_default()
    }
}

/// A Root VM that has just ended is soon replaced, and the host holds the next connection until then.
pub(crate) async fn root_vm(guest: &Guest) -> Result<(RootVmClient<Channel>, Session)> {
    again_if_cut_off(|| connect(guest)).await
}

async fn again_if_cut_off<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    match attempt().await {
        Err(refusal) if refusal.code == Code::Unavailable => {
            tokio::time::sleep(RETRY_PAUSE).await;
            attempt().await
        }
        outcome => outcome,
    }
}

async fn connect(guest: &Guest) -> Result<(RootVmClient<Channel>, Session)> {
    let (channel, session) = guest.upstream(Role::RootVm, None).await?;
    let mut client = RootVmClient::new(channel);
    greet(ROOT_VM, client.hello(Version::ours())).await?;
    Ok((client, session))
}

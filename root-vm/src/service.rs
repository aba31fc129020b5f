//! The calls that container VMs make.

use std::time::Duration;

use tcx_evidence::{Attested, Purpose};
use tcx_pki::{Code, Result, Role, Subject, encoding::fixed, require, statements::Receipt};
use tcx_proto::{
    Reply,
    common::{BindRequest, Binding, Chain, Version},
    reply, required,
    root_vm::{CertifyRequest, Injection, root_vm_server},
};
use tcx_transport::{Session, ask};
use tonic::Request;

use crate::{DEPLOY, RootVm};

const PAUSES: [Duration; 2] = [Duration::ZERO, Duration::from_millis(500)];

#[tonic::async_trait]
impl root_vm_server::RootVm for RootVm {
    async fn hello(&self, request: Request<Version>) -> Reply<Version> {
        reply(request.get_ref().agree())
    }

    async fn certify(&self, request: Request<CertifyRequest>) -> Reply<Chain> {
        let certify = async {
            let session = Session::of(&request)?;
            let CertifyRequest { attestation, receipt } = request.into_inner();
            let attestation = required(attestation, "evidence")?.try_into()?;
            self.issue(
                &self.verify(&attestation, Purpose::Certify { session: &session.binding }).await?,
                &receipt,
            )
        };
        reply(certify.await)
    }

    async fn bind(&self, request: Request<BindRequest>) -> Reply<Injection> {
        let request = request.into_inner();
        let bind = async {
            let attestation = required(request.attestation.clone(), "evidence")?.try_into()?;
            let purpose =
                Purpose::Bind { nonce: &fixed(&request.nonce, "the nonce")?, selector: &request.selector };
            let attested = self.verify(&attestation, purpose).await?;
            let binding = self.pass_on(request).await?;
            Ok(Injection { chain: Some(self.issue(&attested, &binding.receipt)?), binding: Some(binding) })
        };
        reply(bind.await)
    }
}

impl RootVm {
    /// Asks again if no answer comes, as when a replica ends: the VM is spent, and has no other chance.
    async fn pass_on(&self, request: BindRequest) -> Result<Binding> {
        let connect = async || self.deploy(Some(&self.guest.certified()?.0)).await.map(|(deploy, _)| deploy);
        let mut answer = async { ask(DEPLOY, connect().await?.bind(request.clone())).await }.await;
        for pause in PAUSES {
            if !answer.as_ref().is_err_and(|refusal| refusal.code == Code::Unavailable) {
                break;
            }
            tokio::time::sleep(pause).await;
            match async { ask(DEPLOY, connect().await?.bind_again(request.clone())).await }.await {
                // An older service has no such call, and the first failure says more.
                Err(refusal) if refusal.code == Code::UnsupportedVersion => break,
                later => answer = later,
            }
        }
        answer
    }

    /// Certifies an attested VM for as long as the Root VM itself is certified. With the VM's
    /// receipt, the certificate names its owner.
    fn issue(&self, vm: &Attested, receipt: &[u8]) -> Result<Chain> {
        let (credential, own) = self.guest.certified()?;
        let mut subject = Subject::new(Role::Vm, vm.key.signing.id().to_string().parse()?);
        if !receipt.is_empty() {
            let receipt = self.guest.domain.open_undated::<Receipt>(receipt)?.document;
            require!(
                receipt.vm == vm.key,
                BadEvidence,
                "the Root VM refused the VM: it shows another VM's receipt"
            );
            subject.owner = Some(receipt.owner);
        }

        Ok(Chain { certificates: credential.issue(&subject, vm.key.signing, own.validity)? })
    }
}

//! Evidence from the host's simulated processor. Only the `-sim` executables use this.

use std::sync::Arc;

use async_trait::async_trait;
use tcx_evidence::{Evidence, snp::Report};
use tcx_pki::{Result, refusal, require};
use tcx_proto::{Message, common, ports::HostPort};
use tcx_transport::{CALL_TIMEOUT, deadline};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{Host, Processor};

const MAX_EVIDENCE: u32 = 64 * 1024;

pub struct Simulated(pub Arc<dyn Host>);

#[async_trait]
impl Processor for Simulated {
    async fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence> {
        let failed = |e| refusal!(Unavailable, "the simulated processor did not answer: {e}");
        let exchange = async {
            let mut io = self.0.dial(HostPort::Simulator).await?;
            io.write_all(report_data).await.map_err(failed)?;
            let length = io.read_u32().await.map_err(failed)?;
            require!(length <= MAX_EVIDENCE, BadEvidence, "the simulated processor's answer is too long");
            let mut answer = vec![0; length as usize];
            io.read_exact(&mut answer).await.map_err(failed)?;
            common::Evidence::decode(&answer[..])
                .map_err(|e| refusal!(BadEvidence, "the simulated processor's answer is malformed: {e}"))?
                .try_into()
        };
        deadline(CALL_TIMEOUT, "the simulated processor", exchange).await
    }

    async fn launch_data(&self) -> Result<Vec<u8>> {
        Ok(Report::parse(&self.evidence(&[0; 64]).await?.report)?.host_data().into())
    }

    fn spend(&self) -> Result<()> {
        Ok(())
    }
}

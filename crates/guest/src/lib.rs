//! PID 1 start-up and the evidence source, for the agent and the Root VM.
//!
//! A [`Guest`] reaches the world through two seams, [`Host`] and [`Processor`], so the services
//! built on it run unchanged in a VM and in a test.

mod guest;
pub mod hardware;
mod host_link;
pub mod pid1;
pub mod simulated;
pub mod vsock;

use async_trait::async_trait;
use tcx_evidence::Evidence;
use tcx_pki::Result;
use tcx_proto::ports::HostPort;
use tcx_transport::Io;

pub use guest::{Guest, renewal_pause};

/// The untrusted host.
#[async_trait]
pub trait Host: Send + Sync {
    async fn dial(&self, port: HostPort) -> Result<Box<dyn Io>>;
}

/// The security processor.
#[async_trait]
pub trait Processor: Send + Sync {
    async fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence>;

    /// HOST_DATA, or MRCONFIGID.
    async fn launch_data(&self) -> Result<Vec<u8>>;

    /// Marks all later evidence as a spent VM's, on a platform whose evidence does not name the launch.
    fn spend(&self) -> Result<()>;
}

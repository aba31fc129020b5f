//! The agent's privileged effects. Nothing behind this seam decides what is allowed.

use std::time::Duration;

use async_trait::async_trait;
use tcx_layer::Layer;
use tcx_pki::{Result, Secret};
use tcx_policy::Plan;
use tcx_proto::agent::Configure;
use tokio::io::{AsyncRead, AsyncWrite};

/// The sandbox makes one call to its machine or to a process's `start`, `exec` or `delete` at a time.
#[async_trait]
pub trait Machine: Send + Sync {
    /// Sets the clock that containers see.
    fn set_time(&self, since_epoch: Duration) -> Result<()>;

    async fn attach_writable(&self, lun: u32, size_mib: u32) -> Result<()>;

    async fn configure(&self, configure: &Configure) -> Result<()>;

    /// Makes a container that is ready to start. Unless `confide`, an error does not quote the plan.
    async fn create(&self, image: Image<'_>, plan: &Plan, confide: bool)
    -> Result<(Box<dyn Process>, Pipes)>;
}

/// An image's layers, lowest first, with their keys and the LUNs where the host says they are.
pub struct Image<'a> {
    pub layers: &'a [Layer],
    pub keys: &'a [Option<Secret<96>>],
    pub luns: &'a [u32],
}

#[async_trait]
pub trait Process: Send + Sync {
    async fn start(&self) -> Result<()>;

    /// The exit code, or 128 and the signal.
    async fn wait(&self) -> u32;

    /// Does nothing once the process has ended.
    fn kill(&self, signal: u32, all: bool) -> Result<()>;

    fn resize(&self, rows: u16, columns: u16) -> Result<()>;

    /// Starts another process in this one's container.
    async fn exec(&self, plan: &Plan) -> Result<(Box<dyn Process>, Pipes)>;

    /// Stops every process of its container, or lets them go on.
    async fn freeze(&self, frozen: bool) -> Result<()>;

    /// Ends the process if need be. With the first, the container is removed.
    async fn delete(&self) -> Result<()>;
}

pub struct Pipes {
    pub stdin: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    pub stdout: Box<dyn AsyncRead + Send + Unpin>,
    pub stderr: Box<dyn AsyncRead + Send + Unpin>,
}

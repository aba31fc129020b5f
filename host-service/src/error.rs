//! Failures of the machine, as refusals that say what was being done.

use std::fmt::Display;

use tcx_pki::{Result, refusal};

pub trait During<T> {
    /// `action` completes "the Host Service cannot …".
    fn during(self, action: impl Display) -> Result<T>;
}

impl<T, E: Display> During<T> for Result<T, E> {
    fn during(self, action: impl Display) -> Result<T> {
        self.map_err(|cause| refusal!(Internal, "the Host Service cannot {action}: {cause}"))
    }
}

/// Runs `work` on a thread that may block, and makes its panic a refusal.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.during("finish the call")?
}

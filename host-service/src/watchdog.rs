//! Ending a Root VM that hangs, so that it is replaced like one that died.

use std::{convert::Infallible, fs, path::Path, time::Duration};

use tcx_transport::health;
use tokio::io::AsyncReadExt;

use crate::{
    vm::{Phase, Vm},
    vsock::Vsock,
};

const INTERVAL: Duration = Duration::from_secs(5);
/// Less than the deadline of a connection, and of the container VMs' calls, which are then made again.
const PATIENCE: Duration = Duration::from_secs(45);

/// Its latest answer is `ID.health` in `run_dir`.
pub async fn guard(vm: &Vm, run_dir: &Path) -> Infallible {
    vm.when(|phase| (*phase != Phase::Booting).then_some(())).await;
    let [path, draft] =
        ["health", "health.new"].map(|ending| run_dir.join(vm.record().id).with_extension(ending));
    while let Ok(answer) = tokio::time::timeout(PATIENCE, probe(vm.vsock())).await {
        // The figures are only for whoever looks.
        let _ = answer.map(|line| fs::write(&draft, line).and_then(|()| fs::rename(&draft, &path)));
        tokio::time::sleep(INTERVAL).await;
    }
    tracing::warn!("the Root VM has not answered for {} s, and will be replaced", PATIENCE.as_secs());
    vm.stop();
    std::future::pending().await
}

/// A refusal is a sign of life too: an older release does not listen on this port.
async fn probe(vsock: Vsock) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    vsock.connect(health::PORT).await.ok()?.take(health::MAX_LINE).read_to_end(&mut line).await.ok()?;
    Some(line)
}

//! The size of a lone container's VM, once its image is known.

use std::{path::Path, time::Duration};

use anyhow::Result;
use tcx_client::{Deploy, HostIdentity};
use tcx_proto::common::selector::Stored;
use tcx_transport::ask;

use crate::{
    config::Config,
    image::{self, Sealed},
    spec::{Plan, Sizes},
};

/// If the Deploy Service does not say, as an older one cannot.
const LIKELY_VOLUMES: usize = 3;
const PATIENCE: Duration = Duration::from_secs(5);

/// `stored` is its grant, in granted mode. Only a memory limit makes a VM's size depend on its disks.
pub async fn of(
    config: &Config,
    plan: &Plan,
    root: &Path,
    sealed: Option<&Sealed>,
    stored: Option<Stored>,
) -> Result<Sizes> {
    if plan.limits.memory_bytes == 0 {
        return Ok(plan.sizes);
    }
    let layers = sealed.map_or_else(|| image::count_layers(root), |sealed| Ok(sealed.disks().len()))?;
    let volumes = match stored {
        // If there is no such grant, the bind says so.
        Some(stored) => match tokio::time::timeout(PATIENCE, granted_volumes(config, stored)).await {
            Ok(Ok(volumes)) => volumes,
            _ => LIKELY_VOLUMES,
        },
        None => plan.request.persistent.len(),
    };
    Ok(plan.sizes.with_disks(layers, volumes).holding(&plan.limits))
}

async fn granted_volumes(config: &Config, stored: Stored) -> Result<usize> {
    let host = HostIdentity::load(&config.identity_dir())?;
    let mut deploy = Deploy::connect(&host.owner.deploy_address, &host.credential).await?;
    Ok(ask("the Deploy Service", deploy.rpc.foresee(stored)).await?.volumes.try_into()?)
}

//! The image that a remote host gets: sealed layers, and a manifest and a grant for this one run.

use std::path::Path;

use anyhow::Result;
use tcx_proto::common::Selector;

use super::Remote;
use crate::{
    config::Config,
    image::{self, Sealed},
    sandbox::Workload,
    spec::Plan,
};

impl Remote {
    /// Returns when the host has every layer. An image that is sealed already must be this owner's.
    pub async fn workload(
        &self,
        config: &Config,
        (bundle, root): (&Path, &Path),
        sealed: Option<&Sealed>,
        plan: &Plan,
    ) -> Result<(Selector, Workload)> {
        let (image, disks) = match sealed {
            Some(sealed) => (self.owner.open_own(&sealed.manifest)?, sealed.disks()),
            None => {
                let secret = Some(self.owner.secret.clone());
                let converted =
                    image::convert(config.layer_cache(), bundle.into(), root.into(), secret).await?;
                let disks = converted.iter().map(image::disk_of).collect();
                (converted.into_iter().map(|one| (one.layer, one.key)).collect(), disks)
            }
        };
        let one_off = self.owner.one_off_on(
            Some(&self.name),
            &plan.network,
            image,
            plan.request.clone(),
            plan.seccomp.clone(),
        )?;
        let disks = self.upload(disks).await?;
        let workload =
            Workload { manifest: one_off.manifest, key: Some(one_off.key), request: one_off.request, disks };
        Ok((one_off.selector, workload))
    }
}

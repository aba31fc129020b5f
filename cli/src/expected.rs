//! What a VM must be bound to, and attesting one against that.

use tcx_client::{
    Deploy, Identity,
    attest::{Expectation, Report, attest},
};
use tcx_pki::{Digest, Name, Result, require, statements::Mode};
use tcx_policy::check_id_prefix;

use crate::target::{Claim, Place};

#[derive(clap::Args)]
pub struct Expected {
    /// The grant that it must be bound to [default: the one that a pod names; else any of that owner's]
    #[arg(long, value_name = "ID")]
    pub grant: Option<String>,
    /// The sealed image that it must run, as `tcx image seal` printed it
    #[arg(long, value_name = "ID")]
    pub image: Option<Digest>,
}

impl Expected {
    pub fn check(&self) -> Result<()> {
        self.grant.as_deref().map_or(Ok(()), check_id_prefix)
    }

    pub async fn attest(
        &self,
        place: &Place,
        identity: &Identity,
        deploy: &Deploy,
        owner: &Name,
    ) -> Result<Report> {
        let grant = match (&self.grant, &place.claim) {
            (Some(grant), _) => Some(grant.clone()),
            (None, Claim::Pod(Some(grant))) => {
                check_id_prefix(grant).map_err(|e| e.context("the pod's annotation io.tcx.grant"))?;
                Some(grant.clone())
            }
            (None, _) => None,
        };
        let expected = Expectation { owner: owner.clone(), grant, image: self.image };
        let report = place
            .reach(async || attest(place.route.dial(true).await?, identity, deploy, &expected).await)
            .await?;
        if let (true, Claim::Pod(_), None, Some(grant)) =
            (report.ok, &place.claim, &expected.grant, report.grant)
        {
            require!(
                report.mode == Some(Mode::Local),
                NoGrant,
                "the pod names no grant, yet leads to a VM of grant {0}; if you expect that one, give `--grant {0}`",
                grant.short()
            );
        }
        Ok(report)
    }
}

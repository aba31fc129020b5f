//! Handing a writable disk from one VM to the next, once.
//!
//! A VM that stops cleanly seals its disk's key and the digest of its tags under a secret of its
//! own, which this service can derive again. It gives that secret to one later VM, and so an older
//! copy of the disk, or a second one, opens nowhere. A stop needs no call to the service.

use tcx_pki::{
    Digest, Result, Secret, refusal, require,
    statements::{Mode, Receipt},
};
use tcx_policy::Policy;
use tcx_proto::common::selector::KeptDisk;

use crate::{Service, store::Tables};

impl Service {
    /// The secret of `vm`, then that of the VM that it takes over from, if there is one.
    pub(crate) fn disk_secrets(
        &self,
        tables: &dyn Tables,
        vm: Digest,
        (policy, mode): (&Policy, Mode),
        disk: &KeptDisk,
    ) -> Result<Vec<Secret>> {
        let mut secrets = vec![self.master.disk_secret(vm)];
        if disk.closed_by.is_empty() {
            return Ok(secrets);
        }
        let earlier = Digest::from_slice(&disk.closed_by)?;
        let receipt = tables
            .receipt(earlier)?
            .ok_or_else(|| refusal!(BadDisk, "the container's disk was not closed by a VM of this domain"))?;
        let receipt = self.domain().open_undated::<Receipt>(&receipt)?.document;
        require!(
            receipt.owner == policy.terms().owner && receipt.mode == mode,
            BadDisk,
            "the container's disk is another owner's, or was written in another mode"
        );
        // Another grant might show the host what this one kept from it.
        require!(
            mode != Mode::Granted || receipt.grant == policy.id(),
            BadDisk,
            "the container's disk was written under grant {}, and opens under no other; to keep its files, grant those terms again",
            receipt.grant.short()
        );
        require!(
            tables.resume_disk(earlier, vm)?,
            BadDisk,
            "this is an older copy of the container's disk, which has been opened since, or a start was cut off as it opened it"
        );
        secrets.push(self.master.disk_secret(earlier));
        Ok(secrets)
    }
}

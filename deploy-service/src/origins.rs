//! What an owner's granted images were made from. It is kept for `tcx grant export`, and decides nothing.

use tcx_pki::{Digest, Power, Result, require};
use tcx_proto::deploy::{ImageId, Origin, Origins};
use tcx_transport::Session;

use crate::{Service, store::GrantFilter};

const MAX_BYTES: usize = 32 << 10;
/// Of one image. Each credential that seals it gives it another digest.
const MAX_DIGESTS: usize = 64;

impl Service {
    pub(crate) fn put_origin(
        &self,
        session: &Session,
        Origin { image, digest, origin }: Origin,
    ) -> Result<()> {
        let (owner, image) =
            (&self.owner_with(session, Power::Grant)?.subject.name, Digest::from_slice(&image)?);
        require!(
            digest.len() <= 128
                && origin.len() <= MAX_BYTES
                && !digest.contains('\0')
                && !origin.contains('\0'),
            Malformed,
            "an image's origin is text of at most {MAX_BYTES} bytes"
        );
        self.transact(|tables| {
            let filter = GrantFilter { owner: Some(owner), image: Some(image), ..GrantFilter::default() };
            require!(
                !tables.grants(filter, 1)?.is_empty(),
                NoGrant,
                "you have no grant of image {}",
                image.short()
            );
            tables.put_origin(owner, image, &digest, &origin)?;
            require!(
                tables.origins(owner, image)?.len() <= MAX_DIGESTS,
                OverQuota,
                "image {} has been granted under {MAX_DIGESTS} digests; use one of those",
                image.short()
            );
            Ok(())
        })
    }

    pub(crate) fn get_origins(&self, session: &Session, ImageId { id }: ImageId) -> Result<Origins> {
        let (owner, image) =
            (&self.owner_with(session, Power::Grant)?.subject.name, Digest::from_slice(&id)?);
        let rows = self.transact(|tables| tables.origins(owner, image))?.into_iter();
        Ok(Origins {
            origins: rows.map(|(digest, origin)| Origin { image: id.clone(), digest, origin }).collect(),
        })
    }
}

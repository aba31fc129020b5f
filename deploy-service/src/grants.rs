//! An owner's grants, and their images' keys.

use std::collections::BTreeSet;

use tcx_layer::Manifest;
use tcx_pki::{Digest, Name, Peer, Power, Result, Secret, refusal, require};
use tcx_policy::{Policy, check_id_prefix};
use tcx_proto::{
    deploy::{GrantList, ListGrantsRequest, PutGrantRequest, grant_list, put_grant_request},
    optional_digest, required,
};
use tcx_transport::Session;

use crate::{
    Service,
    credentials::require_unrevoked,
    store::{GrantFilter, GrantRow, GrantedImage, Tables},
};

/// A page of the largest grants stays under gRPC's usual 4 MiB.
const PAGE: u32 = 12;
const MAX_REFERENCE: usize = 1024;

impl Service {
    /// Granting the same terms again reinstates them.
    pub(crate) fn put_grant(&self, session: &Session, request: PutGrantRequest) -> Result<Digest> {
        let (caller, policy) = self.own_policy(session, &request.grant)?;
        let owner = &caller.subject.name;
        require!(
            !policy.is_open(),
            Malformed,
            "an open grant is for one VM of its owner's, and is never kept"
        );
        let id = policy.id();
        let (mut images, sealers): (Vec<_>, Vec<_>) = request
            .images
            .into_iter()
            .map(|image| self.admit_image(id, owner, image))
            .collect::<Result<_>>()?;
        images.sort_by_key(|image| image.id);
        require!(
            images.iter().map(|image| image.id).eq(policy.images()),
            WrongImage,
            "the images that came with the grant are not those that it names"
        );

        self.transact(|tables| {
            for sealer in &sealers {
                require_unrevoked(tables, sealer)
                    .map_err(|e| e.context("seal the image again, as its sealer is not trusted"))?;
            }
            self.claim_names(tables, policy.terms())?;
            // A restored database lacks those who enrolled after its backup.
            if !tables.has_owner(owner)? {
                tables.put_owner(owner, caller.key.id())?;
            }
            if !request.replaces.is_empty() {
                let old = own_grant(tables, owner, &request.replaces)?;
                if old.id != id {
                    self.revoke(tables, old, caller)?;
                }
            }
            let envelope = self.master.seal(&grant_place(id), &request.grant);
            let (named, expires, via) = (list(&policy.images()), expiry(&policy), caller.via());
            let sealed = sealed_by(&sealers);
            self.audit(
                tables,
                "grant",
                owner,
                format!("grant={id} images={named} expires={expires}{via}{sealed}"),
            )?;
            tables.put_grant(&GrantRow {
                id,
                owner: owner.clone(),
                envelope,
                images,
                revoked: false,
                changed: self.now(),
                binds: 0,
            })?;
            Ok(id)
        })
    }

    pub(crate) fn renew_grant(&self, session: &Session, envelope: &[u8]) -> Result<Digest> {
        let (caller, policy) = self.own_policy(session, envelope)?;
        let (owner, id) = (&caller.subject.name, policy.id());
        self.transact(|tables| {
            let row = own_grant(tables, owner, &id.to_string())?;
            require!(
                !row.revoked,
                RevokedGrant,
                "grant {} was revoked, and its keys are gone; make it again with `tcx grant`",
                id.short()
            );
            tables.put_grant(&GrantRow {
                envelope: self.master.seal(&grant_place(id), envelope),
                changed: self.now(),
                ..row
            })?;
            self.audit(
                tables,
                "renew",
                owner,
                format!("grant={id} expires={}{}", expiry(&policy), caller.via()),
            )?;
            Ok(id)
        })
    }

    pub(crate) fn revoke_grant(&self, session: &Session, id: &str) -> Result<Digest> {
        let caller = self.owner_with(session, Power::Grant)?;
        self.transact(|tables| self.revoke(tables, own_grant(tables, &caller.subject.name, id)?, caller))
    }

    pub(crate) fn list_grants(&self, session: &Session, request: &ListGrantsRequest) -> Result<GrantList> {
        let owner = Some(&self.owner_with(session, Power::Grant)?.subject.name);
        let filter = GrantFilter {
            owner,
            id_prefix: &request.id,
            id_after: &request.after,
            image: optional_digest(&request.image)?,
        };
        let entry = |row: GrantRow| {
            let grant = self.envelope(&row)?;
            Ok(grant_list::Entry {
                grant,
                revoked: row.revoked,
                binds: row.binds,
                references: row.images.into_iter().map(|image| image.reference).collect(),
            })
        };
        Ok(GrantList {
            grants: self
                .transact(|tables| tables.grants(filter, PAGE))?
                .into_iter()
                .map(entry)
                .collect::<Result<_>>()?,
        })
    }

    /// The grant as its owner signed it.
    pub(crate) fn envelope(&self, row: &GrantRow) -> Result<Vec<u8>> {
        Ok(self.master.open(&grant_place(row.id), &row.envelope)?.to_vec())
    }

    pub(crate) fn image_key(&self, row: &GrantRow, image: Digest) -> Result<Secret> {
        let sealed =
            row.images.iter().find(|granted| granted.id == image).and_then(|granted| granted.key.as_ref());
        let sealed = sealed
            .ok_or_else(|| refusal!(Internal, "grant {} has lost a key; make it again", row.id.short()))?;
        Secret::from_slice(&self.master.open(&key_place(row.id, image), sealed)?)
    }

    fn own_policy<'a>(&self, session: &'a Session, envelope: &[u8]) -> Result<(&'a Peer, Policy)> {
        let caller = self.owner_with(session, Power::Grant)?;
        let (owner, policy) = (&caller.subject.name, Policy::open(self.domain(), envelope)?);
        require!(
            policy.terms().owner == *owner,
            WrongOwner,
            "the grant was signed by owner {}, and you are {owner}",
            policy.terms().owner
        );
        require!(
            !policy.is_expired(self.now()),
            ExpiredGrant,
            "the grant would have expired already, at {}; give a later expiry",
            expiry(&policy)
        );
        Ok((caller, policy))
    }

    fn admit_image(
        &self,
        grant: Digest,
        owner: &Name,
        image: put_grant_request::Image,
    ) -> Result<(GrantedImage, Peer)> {
        let key: Secret = required(image.key, "image key")?.try_into()?;
        let manifest = self.domain().open_undated::<Manifest>(&image.manifest)?;
        let sealer = &manifest.signer.subject.name;
        require!(
            sealer == owner,
            WrongOwner,
            "the image was sealed by owner {sealer}, and you are {owner}; only its owner can grant it"
        );
        manifest.signer.require(Power::Seal)?;
        manifest.open(&key)?;
        require!(
            image.reference.len() <= MAX_REFERENCE,
            Malformed,
            "an image's name may have {MAX_REFERENCE} bytes"
        );
        let key = self.master.seal(&key_place(grant, manifest.digest), key.expose());
        Ok((
            GrantedImage { id: manifest.digest, reference: image.reference, key: Some(key) },
            manifest.signer,
        ))
    }

    fn revoke(&self, tables: &dyn Tables, mut row: GrantRow, caller: &Peer) -> Result<Digest> {
        if !row.revoked {
            (row.revoked, row.changed) = (true, self.now());
            row.images.iter_mut().for_each(|image| image.key = None);
            tables.put_grant(&row)?;
            self.audit(tables, "revoke", &row.owner, format!("grant={}{}", row.id, caller.via()))?;
        }
        Ok(row.id)
    }
}

/// The one grant, of `owner` or of anyone, whose id begins with `id`.
pub(crate) fn named_grant(tables: &dyn Tables, owner: Option<&Name>, id: &str) -> Result<Option<GrantRow>> {
    check_id_prefix(id)?;
    let mut found = tables.grants(GrantFilter { owner, id_prefix: id, ..GrantFilter::default() }, 2)?;
    require!(found.len() < 2, AmbiguousGrant, "the ids of several grants begin with {id}; give the whole id");
    Ok(found.pop())
}

fn own_grant(tables: &dyn Tables, owner: &Name, id: &str) -> Result<GrantRow> {
    named_grant(tables, Some(owner), id)?
        .ok_or_else(|| refusal!(NoGrant, "you have no grant {id}; `tcx grant ls` shows yours"))
}

pub(crate) fn list(ids: &[Digest]) -> String {
    ids.iter().map(Digest::to_string).collect::<Vec<_>>().join(",")
}

pub(crate) fn expiry(policy: &Policy) -> String {
    policy.expires().map_or_else(|| "never".into(), |time| time.to_string())
}

/// For the end of an audit event.
fn sealed_by(sealers: &[Peer]) -> String {
    let names: BTreeSet<_> =
        sealers.iter().flat_map(|sealer| &sealer.scope).map(|scope| scope.name.as_str()).collect();
    if names.is_empty() { String::new() } else { format!(" sealed-by={}", Vec::from_iter(names).join(",")) }
}

fn grant_place(grant: Digest) -> String {
    format!("grant {grant}")
}

fn key_place(grant: Digest, image: Digest) -> String {
    format!("key of image {image} in grant {grant}")
}

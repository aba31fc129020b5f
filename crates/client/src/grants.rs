//! An owner's grants at the Deploy Service.

use tcx_layer::Manifest;
use tcx_pki::{Digest, Peer, Power, Result, Secret, Time, refusal, require};
use tcx_policy::{Grant, Policy, Terms};
use tcx_proto::{
    common::Signed,
    deploy::{GrantId, ListGrantsRequest, PutGrantRequest, put_grant_request},
};
use tcx_transport::ask;

use crate::{Deploy, Identity, deploy::WHO};

/// An image that this owner sealed, with its key.
pub struct SealedImage {
    pub id: Digest,
    pub config: tcx_layer::ImageConfig,
    manifest: Vec<u8>,
    sealer: Peer,
    key: Secret,
    reference: String,
}

/// A grant, verified, and what the Deploy Service says of it.
pub struct GrantRecord {
    pub policy: Policy,
    pub revoked: bool,
    pub binds: u64,
    /// Where its images were found.
    pub references: Vec<String>,
}

impl SealedImage {
    /// Every use is a place to audit.
    pub fn key(&self) -> &Secret {
        &self.key
    }
}

impl Identity {
    pub async fn deploy(&self) -> Result<Deploy> {
        Deploy::connect(&self.deploy_address, &self.credential).await
    }

    /// Checks that `manifest`, which came from an untrusted registry, is this owner's own.
    pub fn own_image(&self, manifest: Vec<u8>, reference: String) -> Result<SealedImage> {
        let verified =
            self.credential.domain.open_undated::<Manifest>(&manifest).map_err(|e| e.context(&reference))?;
        let signer = &verified.signer.subject.name;
        require!(
            *signer == self.name,
            WrongOwner,
            "{reference} was sealed by owner {signer}, and you are {}; only its owner can grant it",
            self.name
        );
        verified.signer.require(Power::Seal).map_err(|e| e.context(&reference))?;
        let key = self.image_key(&verified)?;
        let config = verified.open(&key)?.config.clone();
        Ok(SealedImage { id: verified.digest, config, manifest, sealer: verified.signer, key, reference })
    }

    /// The same, to be mounted in a new image, which then vouches for it. If another credential sealed it,
    /// the Deploy Service is asked whether that has been revoked.
    pub async fn own_directory(&self, manifest: Vec<u8>, reference: String) -> Result<SealedImage> {
        let own = self.own_image(manifest, reference)?;
        if own.sealer.scope.is_some() && own.sealer.key != self.credential.key.public() {
            let envelope = own.manifest.clone();
            let asked = async { ask(WHO, self.deploy().await?.rpc.check_sealer(Signed { envelope })).await };
            let doubt =
                format!("the sealer of {} may not be trusted; run `tcx image seal-dir` again", own.reference);
            asked.await.map_err(|e| e.context(doubt))?;
        }
        Ok(own)
    }

    /// Signs `terms`, and leaves them and the images' keys with the Deploy Service.
    pub async fn put_grant(
        &self,
        deploy: &Deploy,
        terms: &Terms,
        expires: Option<Time>,
        images: &[SealedImage],
        replaces: Option<&str>,
    ) -> Result<Digest> {
        let grant = Grant::new(terms, expires)?;
        let image = |image: &SealedImage| put_grant_request::Image {
            manifest: image.manifest.clone(),
            key: Some((&image.key).into()),
            reference: image.reference.clone(),
        };
        let request = PutGrantRequest {
            grant: self.credential.sign(&grant)?,
            images: images.iter().map(image).collect(),
            replaces: replaces.unwrap_or_default().into(),
        };
        ask(WHO, deploy.rpc.clone().put_grant(request)).await?;
        Ok(grant.id())
    }

    pub async fn renew_grant(&self, deploy: &Deploy, id: &str, expires: Option<Time>) -> Result<Digest> {
        let grant = deploy.grant(id).await?.policy.renewed(expires);
        ask(WHO, deploy.rpc.clone().renew_grant(Signed { envelope: self.credential.sign(&grant)? })).await?;
        Ok(grant.id())
    }
}

impl Deploy {
    pub async fn revoke_grant(&self, id: &str) -> Result<Digest> {
        ask(WHO, self.rpc.clone().revoke_grant(GrantId { id: id.into() })).await?.id.parse()
    }

    /// The caller's grant whose id begins with `id`.
    pub async fn grant(&self, id: &str) -> Result<GrantRecord> {
        tcx_policy::check_id_prefix(id)?;
        let page = self.page(ListGrantsRequest { id: id.into(), ..Default::default() }).await?;
        let found = page.into_iter().find(|record| record.policy.id().to_string().starts_with(id));
        found.ok_or_else(|| refusal!(NoGrant, "you have no grant {id}; `tcx grant ls` shows yours"))
    }

    /// All of the caller's grants.
    pub async fn grants(&self) -> Result<Vec<GrantRecord>> {
        self.pages(&[]).await
    }

    /// Those that name this image.
    pub async fn grants_of(&self, image: Digest) -> Result<Vec<GrantRecord>> {
        self.pages(&image.0).await
    }

    async fn pages(&self, image: &[u8]) -> Result<Vec<GrantRecord>> {
        let mut all: Vec<GrantRecord> = Vec::new();
        loop {
            let after = all.last().map(|last| last.policy.id().to_string()).unwrap_or_default();
            let page = self.page(ListGrantsRequest { id: String::new(), after, image: image.into() }).await?;
            if page.is_empty() {
                return Ok(all);
            }
            all.extend(page);
        }
    }

    async fn page(&self, request: ListGrantsRequest) -> Result<Vec<GrantRecord>> {
        let entries = ask(WHO, self.rpc.clone().list_grants(request)).await?.grants;
        entries
            .into_iter()
            .map(|entry| {
                Ok(GrantRecord {
                    policy: Policy::open(&self.domain, &entry.grant)?,
                    revoked: entry.revoked,
                    binds: entry.binds,
                    references: entry.references,
                })
            })
            .collect()
    }
}

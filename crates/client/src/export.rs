//! What an owner tells those who are in no domain: its grants' terms, its images' origins and its guests.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tcx_evidence::{GuestRole, References};
use tcx_layer::Origin;
use tcx_pki::{
    Digest, Domain, Result,
    encoding::{base64, from_versioned, to_json},
    require,
};
use tcx_policy::{Grant, Terms};
use tcx_proto::deploy::{self, ImageId};
use tcx_transport::ask;

use crate::{Deploy, GrantRecord, deploy::WHO};

const VERSION: u32 = 1;

/// It is not signed: its reader is to judge it, and the hardware then vouches that a VM is as it says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Export {
    version: u32,
    pub domain: Digest,
    pub grants: Vec<ExportedGrant>,
    pub references: References,
    #[serde(with = "base64")]
    root: Vec<u8>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportedGrant {
    pub id: Digest,
    pub images: Vec<ExportedImage>,
    pub terms: Terms,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExportedImage {
    pub id: Digest,
    pub name: String,
    pub copies: Vec<ImageCopy>,
}

/// Each digest is `sha256:HEX`, and on the owner's word.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImageCopy {
    /// By which a registry has the sealed image.
    pub digest: Option<String>,
    pub source: Option<String>,
    pub directories: BTreeMap<String, String>,
}

impl Export {
    /// Each id is checked to be that of its terms.
    pub fn parse(json: &[u8]) -> Result<Self> {
        let json = json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json);
        let export: Self = from_versioned(json, "the output of `tcx grant export`", VERSION)?;
        let cure = "it was changed, so get it from the grant's owner again";
        require!(
            export.domain()?.id() == export.domain,
            Malformed,
            "the file's root is not its domain's: {cure}"
        );
        for ExportedGrant { id, terms, images } in &export.grants {
            let named: BTreeSet<_> = terms.containers.iter().map(|container| container.image).collect();
            require!(
                images.iter().map(|image| image.id).eq(named),
                Malformed,
                "the file's images are not those of grant {}: {cure}",
                id.short()
            );
            require!(
                Grant::new(terms, None)?.id() == *id && terms.domain == export.domain,
                Malformed,
                "the file's terms are not those of grant {}: {cure}",
                id.short()
            );
        }
        Ok(export)
    }

    pub fn domain(&self) -> Result<Domain> {
        Domain::from_der(&self.root)
    }
}

impl Deploy {
    pub async fn export(&self, ids: &[String]) -> Result<Export> {
        let mut references = self.references(self.now().await?).await?;
        references.values.retain(|value| value.role == GuestRole::Agent);
        let mut grants = Vec::new();
        for id in ids {
            let GrantRecord { policy, references, .. } = self.grant(id).await?;
            let mut images = Vec::new();
            for (id, name) in policy.images().into_iter().zip(references) {
                let origins =
                    ask(WHO, self.rpc.clone().get_origins(ImageId { id: id.0.into() })).await?.origins;
                images.push(ExportedImage { id, name, copies: origins.into_iter().map(copy).collect() });
            }
            grants.push(ExportedGrant { id: policy.id(), images, terms: policy.terms().clone() });
        }
        Ok(Export {
            version: VERSION,
            domain: self.domain.id(),
            grants,
            references,
            root: self.domain.der().into(),
        })
    }

    /// For an image that is in one of the caller's grants. `digest` is `sha256:HEX`.
    pub async fn put_origin(
        &self,
        image: Digest,
        digest: Option<&str>,
        origin: Option<&Origin>,
    ) -> Result<()> {
        let origin = String::from_utf8_lossy(&origin.map(to_json).transpose()?.unwrap_or_default()).into();
        let request =
            deploy::Origin { image: image.0.into(), digest: digest.unwrap_or_default().into(), origin };
        ask(WHO, self.rpc.clone().put_origin(request)).await.map(drop)
    }
}

fn copy(deploy::Origin { digest, origin, .. }: deploy::Origin) -> ImageCopy {
    let (origin, written) =
        (serde_json::from_str::<Origin>(&origin).ok(), |digest| format!("sha256:{digest}"));
    ImageCopy {
        digest: Some(digest).filter(|digest| !digest.is_empty()),
        source: origin.as_ref().map(|origin| written(origin.source)),
        directories: origin
            .into_iter()
            .flat_map(|origin| origin.directories)
            .map(|(path, own)| (path, written(own)))
            .collect(),
    }
}

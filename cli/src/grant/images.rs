//! The images that pods name: looked up, then converted if they are public, and only at last pushed.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use tcx_client::{Deploy, Identity, SealedImage};
use tcx_image::{Converted, Found, Pulled};
use tcx_kube::Pinned;
use tcx_layer::{ImageConfig, Origin};
use tcx_pki::Digest;

use super::export::keep_origin;
use crate::image::with_sealer;

const LOOK_UPS_AT_ONCE: usize = 4;

/// Where images are, and where converted ones go.
pub struct Registries<'a> {
    pub plain_http: &'a [String],
    pub repository: Option<Pulled>,
}

/// By name as it is written: each image, or why it cannot be used.
pub struct LookedUp(BTreeMap<String, Result<Image>>);

struct Image {
    name: Pulled,
    config: ImageConfig,
    form: Form,
}

enum Form {
    /// With its signed manifest.
    Sealed(Vec<u8>),
    /// It is to be converted for this one's repository.
    Public(Box<Pulled>),
}

/// Images that all have ids.
#[derive(Default)]
pub struct Ready {
    pub pinned: BTreeMap<String, Pinned>,
    /// By id: the signed manifest, and the name that `tcx grant ls` shows.
    manifests: BTreeMap<Digest, (Vec<u8>, String)>,
    /// Each with its original.
    unpushed: Vec<(Pulled, Converted)>,
    /// Each with its image's id.
    origins: Vec<(Digest, Result<Provenance>)>,
}

/// What [`keep_origin`] takes: an image's origin, and its digest in the registry.
type Provenance = (Option<Origin>, Option<String>);

impl Registries<'_> {
    pub async fn look_up(&self, names: BTreeSet<String>, identity: &Identity) -> LookedUp {
        let images = stream::iter(names).map(async |name| {
            let image = self.image(&name, identity).await;
            (name, image)
        });
        LookedUp(images.buffered(LOOK_UPS_AT_ONCE).collect().await)
    }

    async fn image(&self, text: &str, identity: &Identity) -> Result<Image> {
        let (name, found) = Pulled::parse(text, self.plain_http)?.look_up().await?;
        match found {
            Found::Sealed(manifest) => {
                let config = identity.own_image(manifest.clone(), text.into())?.config;
                Ok(Image { name, config, form: Form::Sealed(manifest) })
            }
            Found::Public(config) => {
                let beside = self.repository.as_ref().unwrap_or(&name).clone();
                beside.check_writable().await.with_context(|| {
                    format!("{text} is not sealed, so it needs a --repository that you can push its converted copy to")
                })?;
                Ok(Image { name, config, form: Form::Public(Box::new(beside)) })
            }
        }
    }
}

impl LookedUp {
    pub fn configs(&self) -> BTreeMap<String, Result<ImageConfig, String>> {
        let config = |image: &Result<Image>| match image {
            Ok(image) => Ok(image.config.clone()),
            Err(error) => Err(format!("{error:#}")),
        };
        self.0.iter().map(|(name, image)| (name.clone(), config(image))).collect()
    }

    pub async fn convert(self, identity: &Identity) -> Result<Ready> {
        let mut ready = Ready::default();
        for (written, image) in self.0 {
            let Image { name, form, .. } = image?;
            let (manifest, reference, origin) = match form {
                Form::Sealed(manifest) => {
                    let own = identity.own_image(manifest.clone(), name.to_string())?;
                    let origin = tcx_image::read_origin(&name.location(), own.key()).await;
                    (manifest, name.to_string(), origin.map(|(origin, _)| origin))
                }
                Form::Public(beside) => {
                    let converted =
                        with_sealer(identity, async |sealer| sealer.convert(&name, &beside).await).await?;
                    let result = (
                        converted.manifest.clone(),
                        converted.name.to_string(),
                        Ok(Some(converted.origin.clone())),
                    );
                    ready.unpushed.push((name, converted));
                    result
                }
            };
            let id = identity.own_image(manifest.clone(), reference.clone())?.id;
            let (name, digest) = reference.split_once('@').unwrap_or((&reference, ""));
            ready.origins.push((id, origin.map(|origin| (origin, Some(digest.into())))));
            ready.manifests.insert(id, (manifest, name.into()));
            ready.pinned.insert(written, Pinned { id, reference });
        }
        Ok(ready)
    }
}

impl Ready {
    pub async fn push(&mut self, identity: &Identity) -> Result<()> {
        for (original, converted) in self.unpushed.drain(..) {
            let name = converted.name.to_string();
            with_sealer(identity, async |sealer| sealer.push(converted).await).await?;
            eprintln!("Converted {original}, which is not sealed and which the host can read, to {name}");
        }
        Ok(())
    }

    /// Once they have been granted.
    pub async fn keep_origins(&mut self, deploy: &Deploy) {
        for (id, found) in self.origins.drain(..) {
            keep_origin(id, found, deploy).await;
        }
    }

    /// Those that have these ids, with their keys.
    pub fn sealed(&self, ids: &[Digest], identity: &Identity) -> tcx_pki::Result<Vec<SealedImage>> {
        let wanted = self.manifests.iter().filter(|(id, _)| ids.contains(id));
        wanted.map(|(_, (manifest, name))| identity.own_image(manifest.clone(), name.clone())).collect()
    }
}

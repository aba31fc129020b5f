//! Images as Kubernetes names them: in a registry, and pinned by digest. One that is not sealed is
//! converted, with every layer public.

use std::fmt;

use anyhow::{Context, Result, ensure};
use oci_client::Reference;
use tcx_layer::{ImageConfig, Origin};
use tcx_pki::Digest;
use tokio::task::spawn_blocking;

use crate::{
    Location, Public, Sealer, Stage,
    erofs::Mkfs,
    location::repository_and_tag,
    oci::BlobId,
    outer::{self, Outer},
    progress::Meter,
    store::{self, Destination},
};

/// An image's name as a node pulls it, and as it was spelt.
#[derive(Clone, Debug)]
pub struct Pulled {
    /// Without a digest.
    name: String,
    reference: Reference,
    plain_http: bool,
}

pub enum Found {
    /// Its signed manifest, not yet verified.
    Sealed(Vec<u8>),
    Public(ImageConfig),
}

/// A converted image that is not yet in its repository.
pub struct Converted {
    /// Its signed manifest.
    pub manifest: Vec<u8>,
    /// Where it will be.
    pub name: Pulled,
    pub origin: Origin,
    tagged: Location,
    outer: Outer,
}

impl Pulled {
    /// The registries in `plain_http` have no TLS.
    pub fn parse(text: &str, plain_http: &[String]) -> Result<Self> {
        let reference: Reference = (text.parse().ok())
            .with_context(|| format!("{text:?} is not an image; write [REGISTRY/]NAME[:TAG][@DIGEST]"))?;
        let plain_http = plain_http.iter().any(|host| host == reference.registry());
        // Or else a slip would send the password of Docker Hub in the clear.
        ensure!(
            !plain_http || reference.registry() != "docker.io",
            "Docker Hub has TLS; use plain HTTP only for a registry of your own"
        );
        Ok(Self { name: text.split_once('@').map_or(text, |(name, _)| name).into(), reference, plain_http })
    }

    /// As [`Self::parse`], for a name with no tag or digest.
    pub fn repository(text: &str, plain_http: &[String]) -> Result<Self> {
        let repository = Self::parse(text, plain_http)?;
        ensure!(
            repository_and_tag(&repository.name)?.0 == text,
            "{text:?} is not a repository; leave out its tag and its digest"
        );
        Ok(repository)
    }

    /// What is there, and this name pinned to it. Of a public image, no layer is fetched.
    pub async fn look_up(&self) -> Result<(Self, Found)> {
        let own = self.clone();
        let found = spawn_blocking(move || {
            let (image, digest) = store::pull(&own.reference, own.plain_http)?;
            let sealed = outer::signed_manifest(&image)?;
            anyhow::Ok((
                own.pinned(digest),
                sealed.map_or_else(|| Found::Public(image.process.hidden()), Found::Sealed),
            ))
        });
        found.await?.with_context(|| format!("cannot read {self}"))
    }

    /// Fails if its repository looks unable to take an image. It changes nothing.
    pub async fn check_writable(&self) -> Result<()> {
        let location = self.with_tag("tcx")?.location();
        spawn_blocking(move || {
            Destination::open(&location).map(drop).with_context(|| format!("cannot write {location}"))
        })
        .await?
    }

    fn pinned(self, digest: BlobId) -> Self {
        Self { reference: self.reference.clone_with_digest(digest.to_string()), ..self }
    }

    fn with_tag(&self, tag: &str) -> Result<Self> {
        let name = format!("{}:{tag}", repository_and_tag(&self.name)?.0);
        Ok(Self { plain_http: self.plain_http, ..Self::parse(&name, &[])? })
    }

    pub fn location(&self) -> Location {
        Location::Registry { reference: self.reference.clone(), plain_http: self.plain_http }
    }
}

impl fmt::Display for Pulled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.reference.digest().iter().try_for_each(|digest| write!(f, "@{digest}"))
    }
}

impl Sealer {
    /// Converts `source` for the repository of `beside`, where its tag will be made of its id. Equal images
    /// give equal results.
    pub async fn convert(&self, source: &Pulled, beside: &Pulled) -> Result<Converted> {
        let (sealer, location, beside) = (self.clone(), source.location(), beside.clone());
        let converted = spawn_blocking(move || {
            sealer.progress.begin(Stage::Reading, 0);
            let image = store::read(&location)?;
            let parts = sealer.parts_of(&Mkfs::find()?, &image, &Public::Layers(image.layers.len()))?;
            let signed = sealer.sign(parts, &image.process, false)?;
            let tagged = beside.with_tag(&tag(signed.id))?;
            anyhow::Ok(Converted {
                manifest: signed.envelope,
                tagged: tagged.location(),
                name: tagged.pinned(signed.image.manifest.id()),
                outer: signed.image,
                origin: signed.origin,
            })
        });
        converted.await?.with_context(|| format!("cannot convert {source}"))
    }

    pub async fn push(&self, Converted { tagged, outer, .. }: Converted) -> Result<()> {
        let progress = self.progress.clone();
        spawn_blocking(move || {
            progress.begin(Stage::Writing, outer.size());
            Destination::open(&tagged)
                .and_then(|target| target.write(&outer, &Meter::new(progress, outer.size())).map(drop))
                .with_context(|| format!("cannot write {tagged}"))
        })
        .await?
    }
}

/// It keeps the registry from collecting the image, and is no tag of the original's.
fn tag(id: Digest) -> String {
    format!("tcx-{}", id.short())
}

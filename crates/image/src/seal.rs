//! Sealing an image from one place to another.
//!
//! Nothing reaches the destination until every layer has been checked and sealed.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use anyhow::{Context, Result, ensure};
use tcx_layer::{Contents, Kind, Layer, MAX_LAYERS, Manifest, OwnerSecret};
use tcx_pki::{Credential, Digest, Envelope, Name, Secret};

use crate::{
    Location, Progress, Stage, disk,
    erofs::Mkfs,
    outer::{Blob, Outer},
    progress::Meter,
    region::{Region, scratch},
    source::{Image, SourceLayer},
    store::{self, Destination},
    tree::Tree,
};

/// Each layer in flight has its own `mkfs.erofs` and list of files, so this bounds the memory.
/// Encryption uses all cores whatever the number of layers.
const MAX_LAYERS_AT_ONCE: usize = 4;

/// A layer is read, made into a file system, encrypted, and hashed.
const PASSES: u64 = 4;

/// An owner who seals images.
#[derive(Clone)]
pub struct Sealer {
    pub owner: Name,
    pub credential: Credential,
    pub secret: OwnerSecret,
    pub progress: Arc<dyn Progress>,
}

/// The lowest layers, which need no secrecy. They are authenticated, and anyone can read them.
#[derive(Clone, Debug)]
pub enum Public {
    Layers(usize),
    /// Those of this image, on which the source must be built.
    Base(Location),
}

/// What a seal made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sealed {
    /// The image's id, which grants name: the digest of its signed manifest's payload.
    pub id: Digest,
    /// The digest of the outer OCI manifest, by which a registry knows the image.
    pub outer: Digest,
    /// How many distinct layers it has.
    pub layers: usize,
    /// How many of those are not encrypted.
    pub public: usize,
    /// How many of those the destination had already.
    pub skipped: usize,
}

/// A layer to make. With no source, it is empty.
#[derive(Clone, Copy)]
struct Job<'a> {
    source: Option<&'a SourceLayer>,
    kind: Kind,
}

struct Built {
    layer: Layer,
    key: Option<Secret<96>>,
    blob: Blob,
}

impl Sealer {
    /// Equal images give equal results, whatever their compression and wherever they are.
    pub async fn seal(&self, source: &Location, destination: &Location, public: Public) -> Result<Sealed> {
        let (sealer, source, destination) = (self.clone(), source.clone(), destination.clone());
        tokio::task::spawn_blocking(move || sealer.run(&source, &destination, &public)).await?
    }

    fn run(&self, source: &Location, destination: &Location, public: &Public) -> Result<Sealed> {
        let mkfs = Mkfs::find()?;
        let unwritable = || format!("cannot write {destination}");
        self.progress.begin(Stage::Reading, 0);
        let target = Destination::open(destination).with_context(unwritable)?;
        let image = store::read(source).with_context(|| format!("cannot read {source}"))?;
        let (manifest, outer) =
            self.seal_image(&mkfs, &image, public).with_context(|| format!("cannot seal {source}"))?;
        drop(image);

        self.progress.begin(Stage::Writing, outer.image.size());
        let present = target
            .write(&outer.image, &Meter::new(self.progress.clone(), outer.image.size()))
            .with_context(unwritable)?;
        let distinct_public: HashSet<Digest> =
            manifest.layers.iter().filter(|layer| !layer.is_sealed()).map(|layer| layer.digest).collect();
        Ok(Sealed {
            id: outer.id,
            outer: outer.image.manifest.id().0,
            layers: outer.image.disks().len(),
            public: distinct_public.len(),
            skipped: outer.image.disks().iter().filter(|blob| present.contains(&blob.id())).count(),
        })
    }

    pub(crate) fn seal_image(
        &self,
        mkfs: &Mkfs,
        image: &Image,
        public: &Public,
    ) -> Result<(Manifest, Signed)> {
        ensure!(
            !image.process.is_sealed(),
            "it is already sealed; seal the original image, or copy this one with `docker push` or skopeo"
        );
        ensure!(
            image.layers.len() <= MAX_LAYERS,
            "it has {} layers, and the limit is {MAX_LAYERS}; merge some",
            image.layers.len()
        );
        let (jobs, stack) = plan(image, public.count(image)?);
        let built = self.build_all(mkfs, &jobs, &stack)?;

        let layers = stack.iter().map(|&job| built[job].layer.clone()).collect();
        let contents = Contents {
            config: image.process.hidden(),
            layer_keys: stack.iter().map(|&job| built[job].key.clone()).collect(),
        };
        let manifest =
            Manifest::seal(self.credential.domain.id(), self.owner.clone(), &self.secret, layers, &contents)?;
        let signed = self.credential.sign(&manifest)?;

        // Different tar files can hold the same files.
        let mut seen = HashSet::new();
        let blobs = built.into_iter().map(|built| built.blob).filter(|blob| seen.insert(blob.id())).collect();
        Ok((
            manifest,
            Signed {
                id: Envelope::parse(&signed)?.digest(),
                image: Outer::new(blobs, signed.clone(), &image.process)?,
                envelope: signed,
            },
        ))
    }

    /// Runs the jobs, the largest first. No more begin once one has failed.
    fn build_all(&self, mkfs: &Mkfs, jobs: &[Job<'_>], stack: &[usize]) -> Result<Vec<Built>> {
        self.progress.begin(Stage::Sealing, jobs.iter().map(Job::size).fold(0, u64::saturating_add));
        let mut order: Vec<usize> = (0..jobs.len()).collect();
        order.sort_by_key(|&job| std::cmp::Reverse(jobs[job].size()));

        let next = AtomicUsize::new(0);
        let work = || {
            let claimed = std::iter::from_fn(|| order.get(next.fetch_add(1, Ordering::Relaxed)));
            let results = claimed.map(|&job| {
                let position = stack.iter().take_while(|&&other| other != job).count() + 1;
                let built = self
                    .build(mkfs, jobs[job])
                    .with_context(|| format!("layer {position} of {}", stack.len()));
                built.map(|built| (job, built)).inspect_err(|_| next.store(jobs.len(), Ordering::Relaxed))
            });
            results.collect::<Result<Vec<_>>>()
        };
        let mut built = Vec::new();
        thread::scope(|scope| {
            let workers: Vec<_> = (0..rayon::current_num_threads().min(MAX_LAYERS_AT_ONCE))
                .map(|_| scope.spawn(work))
                .collect();
            for worker in workers {
                built.extend(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
            }
            anyhow::Ok(())
        })?;
        built.sort_by_key(|&(job, _)| job);
        Ok(built.into_iter().map(|(_, built)| built).collect())
    }

    fn build(&self, mkfs: &Mkfs, job: Job<'_>) -> Result<Built> {
        let meter = Meter::new(self.progress.clone(), job.size() / PASSES);
        let file = scratch()?;
        let make = |tree: Tree| mkfs.build(&file, |out| tree.write(out, &meter));
        match job.source {
            Some(source) => source.with_tar(&meter, |tar| make(Tree::read(tar)?))?,
            None => make(Tree::empty())?,
        }
        let (layer, key) = match job.kind {
            Kind::Sealed => disk::seal(&file, &self.secret, &meter).map(|(layer, key)| (layer, Some(key)))?,
            Kind::Public => (disk::publish(&file, &meter)?, None),
        };
        Ok(Built { blob: Blob::layer(&layer.path(), Region::whole(file)?.into(), &meter)?, layer, key })
    }
}

pub(crate) struct Signed {
    pub id: Digest,
    pub envelope: Vec<u8>,
    pub image: Outer,
}

impl Public {
    fn count(&self, image: &Image) -> Result<usize> {
        match self {
            Self::Layers(count) => {
                ensure!(
                    *count <= image.layers.len(),
                    "{count} layers are to be public, and it has only {}",
                    image.layers.len()
                );
                Ok(*count)
            }
            Self::Base(location) => {
                let base = store::read(location)
                    .with_context(|| format!("cannot read the public base {location}"))?;
                let diff_ids =
                    |image: &Image| image.layers.iter().map(|layer| layer.diff_id).collect::<Vec<_>>();
                ensure!(
                    diff_ids(image).starts_with(&diff_ids(&base)),
                    "it is not built on {location}; name the very version that it was built on"
                );
                Ok(base.layers.len())
            }
        }
    }
}

impl Job<'_> {
    fn size(&self) -> u64 {
        self.source.map_or(0, |source| source.blob.size)
    }

    fn is_same(&self, other: &Self) -> bool {
        let key = |job: &Self| (job.kind, job.source.map(|source| (source.diff_id, source.blob.id)));
        key(self) == key(other)
    }
}

/// The distinct layers, and which of them lies at each height. overlayfs needs at least one.
fn plan(image: &Image, public: usize) -> (Vec<Job<'_>>, Vec<usize>) {
    if image.layers.is_empty() {
        return (vec![Job { source: None, kind: Kind::Sealed }], vec![0]);
    }
    let (mut jobs, mut stack) = (Vec::<Job<'_>>::new(), Vec::new());
    for (height, source) in image.layers.iter().enumerate() {
        let job =
            Job { source: Some(source), kind: if height < public { Kind::Public } else { Kind::Sealed } };
        stack.push(jobs.iter().position(|other| other.is_same(&job)).unwrap_or_else(|| {
            jobs.push(job);
            jobs.len() - 1
        }));
    }
    (jobs, stack)
}

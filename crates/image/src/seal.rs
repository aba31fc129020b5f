//! Sealing an image from one place to another.
//!
//! Nothing reaches the destination until every layer has been checked and sealed.

mod parts;

use std::{
    collections::HashSet,
    fs::File,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
};

use anyhow::{Context, Result, ensure};
use tcx_layer::{ImageConfig, Kind, MAX_LAYERS, Manifest, Origin, OwnerSecret};
use tcx_pki::{Credential, Digest, Envelope, Name};

use self::parts::{Built, Parts};
use crate::{
    Location, Mounted, Progress, Stage,
    directory::Listing,
    disk,
    erofs::Mkfs,
    oci::Process,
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

impl Sealer {
    /// Equal images give equal results, whatever their compression and wherever they are.
    pub async fn seal(&self, source: &Location, destination: &Location, public: Public) -> Result<Sealed> {
        self.seal_mounting(source, destination, public, Vec::new()).await
    }

    /// The same, with sealed directories that its containers will find mounted.
    pub async fn seal_mounting(
        &self,
        source: &Location,
        destination: &Location,
        public: Public,
        mounts: Vec<Mounted>,
    ) -> Result<Sealed> {
        let source = source.clone();
        self.run(destination, move |sealer, mkfs| {
            let image = store::read(&source).with_context(|| format!("cannot read {source}"))?;
            let parts = sealer.parts_of(mkfs, &image, &public).and_then(|parts| parts.mounting(mounts));
            parts
                .and_then(|parts| sealer.sign(parts, &image.process, true))
                .with_context(|| format!("cannot seal {source}"))
        })
        .await
    }

    /// As an image that only others can mount. Equal names and contents give equal results.
    pub async fn seal_directory(&self, directory: &Path, destination: &Location) -> Result<Sealed> {
        let directory = directory.to_owned();
        self.run(destination, move |sealer, mkfs| {
            let parts = sealer.parts_of_directory(mkfs, &directory);
            let signed = parts.and_then(|parts| sealer.sign(parts, &Process::default(), true));
            signed.with_context(|| format!("cannot seal {}", directory.display()))
        })
        .await
    }

    async fn run(
        &self,
        destination: &Location,
        make: impl FnOnce(&Self, &Mkfs) -> Result<Signed> + Send + 'static,
    ) -> Result<Sealed> {
        let (sealer, destination) = (self.clone(), destination.clone());
        tokio::task::spawn_blocking(move || {
            let mkfs = Mkfs::find()?;
            let unwritable = || format!("cannot write {destination}");
            sealer.progress.begin(Stage::Reading, 0);
            let target = Destination::open(&destination).with_context(unwritable)?;
            let Signed { id, image, public, .. } = make(&sealer, &mkfs)?;
            sealer.progress.begin(Stage::Writing, image.size());
            let present = target
                .write(&image, &Meter::new(sealer.progress.clone(), image.size()))
                .with_context(unwritable)?;
            Ok(Sealed {
                id,
                outer: image.manifest.id().0,
                layers: image.disks().len(),
                public,
                skipped: image.disks().iter().filter(|blob| present.contains(&blob.id())).count(),
            })
        })
        .await?
    }

    pub(crate) fn parts_of(&self, mkfs: &Mkfs, image: &Image, public: &Public) -> Result<Parts> {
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
        Ok(Parts::new(self.build_all(mkfs, &jobs, &stack)?, &stack, image.process.hidden(), image.id))
    }

    fn parts_of_directory(&self, mkfs: &Mkfs, directory: &Path) -> Result<Parts> {
        let (listing, file, mut source) = (Listing::of(directory)?, scratch()?, Digest([0; 32]));
        self.progress.begin(Stage::Sealing, listing.size());
        let meter = Meter::new(self.progress.clone(), listing.size() / (PASSES - 1));
        mkfs.build(&file, |out| listing.write(out, &meter).map(|digest| source = digest))?;
        Ok(Parts::new(vec![self.finish(file, Kind::Sealed, &meter)?], &[0], ImageConfig::default(), source))
    }

    pub(crate) fn sign(&self, parts: Parts, process: &Process, with_origin: bool) -> Result<Signed> {
        let Parts { layers, contents, mut blobs, origin } = parts;
        let manifest =
            Manifest::seal(self.credential.domain.id(), self.owner.clone(), &self.secret, layers, &contents)?;
        let envelope = self.credential.sign(&manifest)?;
        let sealed = with_origin.then(|| origin.seal(&manifest.key(&self.secret)?)).transpose()?;
        // Different tar files can hold the same files.
        let mut seen = HashSet::new();
        blobs.retain(|blob| seen.insert(blob.id()));
        let public = manifest.layers.iter().filter(|layer| !layer.is_sealed()).map(|layer| layer.digest);
        Ok(Signed {
            id: Envelope::parse(&envelope)?.digest(),
            image: Outer::new(blobs, envelope.clone(), sealed, process)?,
            public: public.collect::<HashSet<_>>().len(),
            envelope,
            origin,
        })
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
        self.finish(file, job.kind, &meter)
    }

    /// From a file system to a layer.
    fn finish(&self, file: File, kind: Kind, meter: &Meter) -> Result<Built> {
        let (layer, key) = match kind {
            Kind::Sealed => disk::seal(&file, &self.secret, meter).map(|(layer, key)| (layer, Some(key)))?,
            Kind::Public => (disk::publish(&file, meter)?, None),
        };
        Ok(Built { blob: Blob::layer(&layer.path(), Region::whole(file)?.into(), meter)?, layer, key })
    }
}

pub(crate) struct Signed {
    pub id: Digest,
    pub envelope: Vec<u8>,
    pub image: Outer,
    pub origin: Origin,
    /// How many distinct layers are not encrypted.
    public: usize,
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

//! `tcx image`: sealing.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tcx_client::Identity;
use tcx_image::{Location, Progress, Public, Sealed, SealedDirectory, Sealer, Stage};

const LOCATIONS: &str = "\
Images are named as in skopeo:
  [docker://][REGISTRY/]NAME[:TAG]    in a registry
  http://REGISTRY/NAME[:TAG]          in a registry that has no TLS
  docker-daemon:NAME[:TAG]            in the local Docker
  oci:DIRECTORY[:TAG]                 in an OCI layout
  docker-archive:FILE[:NAME[:TAG]]    in an archive of `docker save`";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Encrypt and sign an image, and print the sealed image's id
    #[command(after_help = LOCATIONS)]
    Seal(Box<Seal>),
    /// Encrypt and sign a directory, such as a model, for `tcx image seal --mount`
    #[command(after_help = LOCATIONS)]
    SealDir {
        /// Links in it are followed. Its files become root's, and readable by all in the container
        directory: PathBuf,
        /// Where to put it
        #[arg(value_name = "DEST")]
        destination: Location,
    },
}

#[derive(clap::Args)]
pub struct Seal {
    /// The image to seal
    #[arg(value_name = "SRC")]
    source: Location,
    /// Where to put the sealed image
    #[arg(value_name = "DEST")]
    destination: Location,
    /// Leave the layers of IMAGE, on which SRC is built, readable by the host
    #[arg(long, value_name = "IMAGE")]
    public_base: Option<Location>,
    /// Leave the lowest N layers readable by the host
    #[arg(long, value_name = "N", conflicts_with = "public_base")]
    public_layers: Option<usize>,
    /// Mount a directory from `tcx image seal-dir` read-only at PATH. It is not sealed or pushed again
    #[arg(long, value_name = "PATH=SEALED", value_parser = mount)]
    mount: Vec<(String, Location)>,
}

fn mount(text: &str) -> Result<(String, Location)> {
    let (path, location) =
        text.split_once('=').context("write PATH=SEALED, as in /model=registry.example/model")?;
    let path = path.trim_end_matches('/');
    tcx_policy::check_mount_point("a directory", path)?;
    ensure!(
        !location.starts_with(['/', '.']) && !Path::new(location).is_dir(),
        "seal {location} with `tcx image seal-dir` first, and name the result"
    );
    Ok((path.into(), location.parse()?))
}

impl Seal {
    async fn run(self, identity: &Identity) -> Result<(Location, Sealed)> {
        let Self { source, destination, public_base, public_layers, mount } = self;
        let public = public_base.map_or(Public::Layers(public_layers.unwrap_or(0)), Public::Base);
        let mut mounts = Vec::new();
        for (path, location) in mount {
            let directory = SealedDirectory::find(&location).await?;
            let own = identity.own_directory(directory.manifest.clone(), location.to_string()).await?;
            mounts.push(directory.at(&path, own.key())?);
        }
        let seal = async |sealer: Sealer| sealer.seal_mounting(&source, &destination, public, mounts).await;
        with_sealer(identity, seal).await.map(|sealed| (destination, sealed))
    }
}

pub async fn run(command: Command, identity: &Identity) -> Result<()> {
    let (destination, Sealed { id, outer, layers, public, skipped }) = match command {
        Command::Seal(seal) => seal.run(identity).await?,
        Command::SealDir { directory, destination } => {
            let sealed =
                with_sealer(identity, async |sealer| sealer.seal_directory(&directory, &destination).await)
                    .await?;
            (destination, sealed)
        }
    };
    eprintln!("Sealed {destination} (sha256:{outer})");
    eprintln!(
        "Layers: {} encrypted, {public} public; {} written, {skipped} already there",
        layers - public,
        layers - skipped
    );
    println!("{id}");
    Ok(())
}

/// Does `work` under a progress bar, which draws on standard error, and only if that is a terminal.
pub async fn with_sealer<T>(identity: &Identity, work: impl AsyncFnOnce(Sealer) -> T) -> T {
    let bar = ProgressBar::no_length();
    let sealer = Sealer {
        owner: identity.name.clone(),
        credential: identity.credential.clone(),
        secret: identity.secret.clone(),
        progress: Arc::new(Bar(bar.clone())),
    };
    let result = work(sealer).await;
    bar.finish_and_clear();
    result
}

struct Bar(ProgressBar);

impl Progress for Bar {
    fn begin(&self, stage: Stage, total: u64) {
        let template = match stage {
            Stage::Reading => "Reading {spinner} {elapsed}",
            Stage::Sealing => "Sealing {wide_bar} {percent:>3}% of {total_bytes}, {eta} left",
            Stage::Writing => "Writing {wide_bar} {bytes}/{total_bytes}, {eta} left",
        };
        self.0.reset();
        self.0.set_length(total);
        self.0.set_style(
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()),
        );
        if !self.0.is_hidden() {
            self.0.enable_steady_tick(Duration::from_millis(100));
        }
    }

    fn advance(&self, units: u64) {
        self.0.inc(units);
    }
}

//! `tcx image`: sealing.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use tcx_client::Identity;
use tcx_image::{Location, Progress, Public, Sealed, Sealer, Stage};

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
    Seal(Seal),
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
}

pub async fn run(command: Command, identity: &Identity) -> Result<()> {
    let Command::Seal(Seal { source, destination, public_base, public_layers }) = command;
    let public = public_base.map_or(Public::Layers(public_layers.unwrap_or(0)), Public::Base);

    let Sealed { id, outer, layers, public, skipped } =
        with_sealer(identity, async |sealer| sealer.seal(&source, &destination, public).await).await?;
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

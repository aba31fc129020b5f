//! `tcx cp`.

use std::{
    io::{self, BufReader, BufWriter},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tcx_client::Identity;
use tokio::{
    io::{Empty, sink},
    net::unix::pipe::{Receiver, Sender},
    task::spawn_blocking,
};

use crate::{
    console::{Choice, Console},
    table::printable,
    terminal,
};

/// A tar archive on standard input or output.
const ARCHIVE: &str = "-";

#[derive(clap::Args)]
pub struct Command {
    /// CONTAINER:PATH, NAMESPACE/POD:PATH, a path here, or - for a tar archive. DIRECTORY/. is its contents alone
    source: String,
    /// Likewise. Exactly one of the two is in a container
    destination: String,
    #[command(flatten)]
    choice: Choice,
}

pub async fn run(
    Command { source, destination, choice }: Command,
    identity: tcx_pki::Result<Identity>,
) -> Result<()> {
    match (in_container(&source), in_container(&destination)) {
        (Some((container, path)), None) => {
            copy_out(&Console::open(&container.parse()?, identity, &choice).await?, &path, destination).await
        }
        (None, Some((container, path))) => {
            copy_in(&Console::open(&container.parse()?, identity, &choice).await?, source, &path).await
        }
        _ => bail!(
            "exactly one side must be CONTAINER:PATH or NAMESPACE/POD:PATH; write a path here that holds ':' as ./PATH"
        ),
    }
}

/// A path in a container begins at its root.
fn in_container(place: &str) -> Option<(&str, String)> {
    let (container, path) = place.split_once(':').filter(|_| !place.starts_with(['/', '.']))?;
    Some((container, format!("/{}", path.trim_start_matches('/'))))
}

async fn copy_out(console: &Console, source: &str, destination: String) -> Result<()> {
    let (mut archive, writer) = io::pipe()?;
    let name = tcx_copy::name_of(source.as_ref()).to_owned();
    let unpacked = spawn_blocking(move || match destination.as_str() {
        ARCHIVE => io::copy(&mut archive, &mut io::stdout()).map(drop),
        path => tcx_copy::unpack(BufReader::new(archive), &name, path.as_ref()),
    });
    let packed = console.run(&["pack", source], None::<Empty>, Sender::from_owned_fd(writer.into())?).await;
    let unpacked = unpacked.await?;
    // Its words may quote a name that the container chose.
    packed.and(unpacked.map_err(|error| io::Error::new(error.kind(), printable(&error.to_string())).into()))
}

async fn copy_in(console: &Console, source: String, destination: &str) -> Result<()> {
    if source == ARCHIVE {
        return console
            .run(&["unpack", tcx_copy::CONTENTS, destination], Some(terminal::stdin()), sink())
            .await;
    }
    let name = tcx_copy::name_of(Path::new(&source)).to_str().context("the name is not UTF-8")?.to_owned();
    let (archive, writer) = io::pipe()?;
    let packed = spawn_blocking(move || {
        tcx_copy::pack(&PathBuf::from(source), BufWriter::with_capacity(1 << 16, writer))
    });
    let unpacked = console
        .run(&["unpack", &name, destination], Some(Receiver::from_owned_fd(archive.into())?), sink())
        .await;
    match packed.await? {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => unpacked,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_in_a_container_as_for_docker() {
        assert_eq!(in_container("web:etc/a:b"), Some(("web", "/etc/a:b".into())));
        assert_eq!(in_container("shop/web:/a"), Some(("shop/web", "/a".into())));
        assert_eq!(["./a:b", "/a:b", "plain", "-"].map(in_container), [None, None, None, None]);
    }
}

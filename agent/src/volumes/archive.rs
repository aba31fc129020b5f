//! A whole volume as a tar archive, for its owner.

use std::{
    io::{self, BufReader, BufWriter},
    path::PathBuf,
};

use tcx_pki::{Result, refusal};
use tcx_transport::stream::Endpoint;
use tokio::{
    net::unix::pipe::{Receiver, Sender},
    sync::watch,
};

const BUFFER: usize = 1 << 16;

#[derive(Clone)]
pub struct Job(watch::Receiver<Option<Result<()>>>);

impl Job {
    /// It ends when the archive does, or when the endpoint is dropped.
    pub fn start(directory: PathBuf, is_import: bool) -> Result<(Self, Endpoint)> {
        let failed = |e: io::Error| refusal!(GuestFailed, "{e}");
        let ((reader, writer), (announce, outcome)) = (io::pipe().map_err(failed)?, watch::channel(None));
        let finish = move |result: io::Result<()>| drop(announce.send_replace(Some(result.map_err(failed))));
        let endpoint = if is_import {
            std::thread::spawn(move || {
                finish(tcx_copy::restore(BufReader::with_capacity(BUFFER, reader), &directory))
            });
            Sender::from_owned_fd(writer.into()).map(Endpoint::sink)
        } else {
            let contents = directory.join(tcx_copy::CONTENTS);
            std::thread::spawn(move || {
                finish(tcx_copy::pack(&contents, BufWriter::with_capacity(BUFFER, writer)))
            });
            Receiver::from_owned_fd(reader.into()).map(Endpoint::source)
        };
        Ok((Self(outcome), endpoint.map_err(failed)?))
    }

    pub async fn outcome(mut self) -> Result<()> {
        let ended = self.0.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        ended.unwrap_or_else(|| Err(refusal!(Internal, "the archive was lost")))
    }
}

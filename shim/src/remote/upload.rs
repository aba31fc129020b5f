//! Sending a host the layers that it lacks, each from where it left off.

use std::{fs::File, os::unix::fs::FileExt, sync::Arc};

use anyhow::{Context, Result, ensure};
use futures_util::stream;
use tcx_proto::host::{Piece, attach_disks_request::Layer, tenancy_client::TenancyClient};

use super::{Remote, call};

const PIECE: u64 = 256 << 10;
/// The bytes of one call.
const STRETCH: u64 = 16 << 20;

impl Remote {
    /// Gives the layers as the host knows them.
    pub async fn upload(&self, layers: Vec<Layer>) -> Result<Vec<Layer>> {
        for layer in &layers {
            self.send(layer)
                .await
                .with_context(|| format!("cannot send layer {:.12} to host {}", layer.digest, self.name))?;
        }
        Ok(layers.into_iter().map(|layer| Layer { path: String::new(), ..layer }).collect())
    }

    async fn send(&self, Layer { digest, path }: &Layer) -> Result<()> {
        let file = Arc::new(File::open(path)?);
        let (size, mut reached) = (file.metadata()?.len(), None);
        while reached != Some(size) {
            let stretch = |channel| {
                let mut client = TenancyClient::new(channel);
                let (file, question) =
                    (file.clone(), Piece { digest: digest.clone(), size, ..Piece::default() });
                async move {
                    let stored = client.upload(stream::iter([question.clone()])).await?;
                    let from = stored.get_ref().bytes;
                    // Progress renews the patience, so a slow upload survives any number of breaks.
                    if Some(from) != reached {
                        return Ok(stored);
                    }
                    let offsets = (from..size.min(from + STRETCH)).step_by(PIECE as usize);
                    let read = move |offset: u64| {
                        let mut data = vec![0; PIECE.min(size - offset) as usize];
                        let piece = file.read_exact_at(&mut data, offset).ok();
                        piece.map(|()| Piece { offset, data, ..question.clone() })
                    };
                    client.upload(stream::iter(offsets.map_while(read))).await
                }
            };
            let stored = call(&self.host, stretch).await?.bytes.min(size);
            ensure!(Some(stored) != reached, "the host keeps none of it, or it cannot be read here");
            reached = Some(stored);
        }
        Ok(())
    }
}

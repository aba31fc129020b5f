//! A connection to an agent, carried inside the Host Service's `Connect` call.

use std::{pin::Pin, time::Duration};

use bytes::BytesMut;
use futures_util::{Stream, StreamExt};
use tcx_pki::Result;
use tcx_proto::host::{
    Tunnel,
    host_client::HostClient,
    tunnel::{Open, Part},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream},
    sync::mpsc,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming, transport::Channel};

use crate::{CALL_TIMEOUT, Io, ask};

const CHUNK: usize = 64 * 1024;

/// The replies of a `Connect` call.
pub type Replies = Pin<Box<dyn Stream<Item = Result<Tunnel, Status>> + Send>>;

/// The caller's side.
pub async fn open(host: &mut HostClient<Channel>, open: Open) -> Result<DuplexStream> {
    let (outgoing, queue) = mpsc::channel(4);
    let first = futures_util::stream::iter([Tunnel { part: Some(Part::Open(open)) }]);
    let incoming = ask("the Host Service", host.connect(first.chain(ReceiverStream::new(queue)))).await?;
    let (near, far) = tokio::io::duplex(2 * CHUNK);
    tokio::spawn(pump(incoming, outgoing, far, CALL_TIMEOUT));
    Ok(near)
}

/// The Host Service's side, once it has read `open` and dialled `io`.
pub fn relay(incoming: Streaming<Tunnel>, io: impl Io) -> Replies {
    let (outgoing, queue) = mpsc::channel(4);
    tokio::spawn(pump(incoming, outgoing, io, CALL_TIMEOUT));
    Box::pin(ReceiverStream::new(queue).map(Ok))
}

/// Once the peer has gone, `io` has `grace` to take what is left.
async fn pump(
    mut incoming: impl Stream<Item = Result<Tunnel, Status>> + Unpin,
    outgoing: mpsc::Sender<Tunnel>,
    io: impl Io,
    grace: Duration,
) {
    let (mut reader, mut writer) = tokio::io::split(io);
    let inward = async {
        while let Some(Ok(Tunnel { part: Some(Part::Data(data)) })) = incoming.next().await {
            if writer.write_all(&data).await.is_err() {
                // What the other side wrote before it closed is still to be passed on.
                outgoing.closed().await;
                break;
            }
        }
    };
    let outward = async {
        let mut buffer = BytesMut::with_capacity(CHUNK);
        while matches!(reader.read_buf(&mut buffer).await, Ok(1..)) {
            if outgoing.send(Tunnel { part: Some(Part::Data(buffer.split().freeze())) }).await.is_err() {
                break;
            }
            buffer.reserve(CHUNK);
        }
    };
    // If `io` neither reads nor writes, as when a guest hangs, those two never see the peer go.
    let forsaken = async {
        outgoing.closed().await;
        tokio::time::sleep(grace).await;
    };
    tokio::select! { () = inward => {}, () = outward => {}, () = forsaken => {} }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_tunnel_to_a_guest_that_hangs_ends_after_its_caller() {
        let ((io, _hung), (outgoing, _)) = (tokio::io::duplex(1), mpsc::channel(1));
        let incoming = futures_util::stream::iter([Ok(Tunnel { part: Some(Part::Data("too much".into())) })]);
        tokio::time::timeout(CALL_TIMEOUT, pump(incoming, outgoing, io, Duration::ZERO)).await.unwrap();
    }
}

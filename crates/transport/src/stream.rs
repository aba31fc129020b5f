//! Byte streams that outlive their connections.
//!
//! An [`Endpoint`] joins a local reader, a local writer or both to its peer. It keeps what it
//! has sent until the peer acknowledges having passed it on, which is also the flow control: at
//! most [`WINDOW`] bytes are on their way. On each new connection, both sides say where to resume.

use std::{collections::VecDeque, sync::Arc};

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt};
use tcx_pki::{Result, refusal, require};
use tcx_proto::agent::{Data, Frame, frame::Kind};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{mpsc, watch},
    task::JoinSet,
};

pub const WINDOW: u64 = 512 * 1024;
const CHUNK: usize = 64 * 1024;

/// One end of a stream. Its reader and writer are dropped with its last clone.
#[derive(Clone)]
pub struct Endpoint {
    state: watch::Sender<State>,
    _pumps: Arc<JoinSet<()>>,
}

/// Positions count bytes, and the end of the data as one more. Data is kept as plain bytes, so that
/// its cost does not depend on the pieces that it came in.
#[derive(Default)]
struct State {
    /// Read locally and not yet acknowledged: the bytes from `acknowledged` to `read`.
    unacknowledged: VecDeque<u8>,
    acknowledged: u64,
    read: u64,
    read_ended: bool,

    /// Received and not yet written locally: the bytes from `delivered` to `received`.
    undelivered: VecDeque<u8>,
    delivered: u64,
    received: u64,
    receive_ended: bool,

    /// Whether the local reader and writer are one socket, and whether it has refused a write.
    is_socket: bool,
    write_failed: bool,

    /// Counts connections. A newer one ends the older.
    connection: u64,
}

impl Endpoint {
    /// Sends what `reader` gives, and takes nothing.
    pub fn source(reader: impl AsyncRead + Send + Unpin + 'static) -> Self {
        Self::new(reader, tokio::io::sink())
    }

    /// Writes what arrives to `writer`, then shuts it down and drops it. It sends nothing.
    pub fn sink(writer: impl AsyncWrite + Send + Unpin + 'static) -> Self {
        Self::new(tokio::io::empty(), writer)
    }

    /// A read error ends the data. After a write error the rest is discarded, as nobody reads it.
    pub fn new(
        reader: impl AsyncRead + Send + Unpin + 'static,
        writer: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Self {
        let state = watch::Sender::new(State::default());
        let mut pumps = JoinSet::new();
        pumps.spawn(read_locally(reader, state.clone()));
        pumps.spawn(write_locally(writer, state.clone()));
        Self { state, _pumps: Arc::new(pumps) }
    }

    /// For a TCP connection. Once it takes no more, and what it sent has been passed on, the stream
    /// breaks: the far end would otherwise send for ever.
    pub fn socket(io: impl crate::Io) -> Self {
        let (reader, writer) = tokio::io::split(io);
        let endpoint = Self::new(reader, writer);
        endpoint.state.send_modify(|state| state.is_socket = true);
        endpoint
    }

    /// Waits until both sides have ended, and each has passed on all of the other's data.
    pub async fn finished(&self) {
        when(&self.state, |state| state.is_finished().then_some(())).await;
    }

    /// Waits for the local reader's end, and gives its offset.
    pub async fn length(&self) -> u64 {
        when(&self.state, |state| state.read_ended.then_some(state.read)).await
    }

    /// How many bytes have been written locally.
    pub fn delivered(&self) -> u64 {
        let state = self.state.borrow();
        state.delivered.min(state.received)
    }

    /// Runs the stream over one connection. `Ok` means that it is finished; after
    /// `Unavailable`, run it again over another.
    pub async fn run(
        &self,
        incoming: impl Stream<Item = Frame> + Unpin,
        outgoing: mpsc::Sender<Frame>,
    ) -> Result<()> {
        let (mut connection, mut received) = (0, 0);
        self.state.send_modify(|state| {
            state.connection += 1;
            (connection, received) = (state.connection, state.received);
        });
        let send = async |kind| outgoing.send(Frame { kind: Some(kind) }).await.map_err(|_| broken());
        let mut incoming = incoming.map(|frame| frame.kind);
        let exchange = async {
            send(Kind::Resume(received)).await?;
            let Kind::Resume(from) = incoming.next().await.flatten().ok_or_else(broken)? else {
                return Err(refusal!(Malformed, "the stream did not begin with its offset"));
            };
            let mut cursor = Cursor::at(from, &self.state.borrow())?;
            let sending = async {
                while let Some(kind) = when(&self.state, |state| cursor.next(state)).await {
                    send(kind).await?;
                }
                Ok(())
            };
            let receiving = async {
                while let Some(kind) = incoming.next().await {
                    let mut result = Ok(());
                    self.state.send_modify(|state| result = state.receive(kind));
                    result?;
                }
                // The peer hangs up once it has all that it needs, which may be before we have said so.
                if self.state.borrow().is_finished() { Ok(()) } else { Err(broken()) }
            };
            tokio::select! { result = sending => result, result = receiving => result }
        };
        tokio::select! {
            biased;
            () = when(&self.state, |state| (state.connection != connection).then_some(())) => Err(broken()),
            result = exchange => result,
            () = when(&self.state, |state| state.is_hung_up().then_some(())) => Err(broken()),
        }
    }
}

impl State {
    fn is_finished(&self) -> bool {
        self.acknowledged > self.read && self.delivered > self.received
    }

    fn is_hung_up(&self) -> bool {
        self.is_socket && self.write_failed && self.acknowledged > self.read
    }

    fn receive(&mut self, kind: Option<Kind>) -> Result<()> {
        match kind {
            Some(Kind::Data(Data { offset, data })) => {
                require!(
                    offset == self.received && !self.receive_ended && !data.is_empty(),
                    Malformed,
                    "the stream's data is out of order"
                );
                let received = offset + data.len() as u64;
                require!(
                    received - self.delivered <= WINDOW,
                    Malformed,
                    "the stream's peer sent more than the window allows"
                );
                self.received = received;
                self.undelivered.extend(&data[..]);
            }
            Some(Kind::End(offset)) => {
                require!(offset == self.received, Malformed, "the stream ended at the wrong offset");
                self.receive_ended = true;
            }
            Some(Kind::Ack(position)) => {
                require!(
                    position <= self.read + u64::from(self.read_ended),
                    Malformed,
                    "the stream's peer acknowledged what was never sent"
                );
                let surplus = position.saturating_sub(self.acknowledged) as usize;
                self.acknowledged = self.acknowledged.max(position);
                self.unacknowledged.drain(..surplus.min(self.unacknowledged.len()));
            }
            _ => return Err(refusal!(Malformed, "the stream has a frame that is out of place")),
        }
        Ok(())
    }
}

/// Up to a chunk of `bytes`, after the first `skip`.
fn chunk(bytes: &VecDeque<u8>, skip: usize) -> Bytes {
    let (front, back) = bytes.as_slices();
    let rest = if skip < front.len() { &front[skip..] } else { &back[skip - front.len()..] };
    Bytes::copy_from_slice(&rest[..rest.len().min(CHUNK)])
}

/// What one connection has been told.
struct Cursor {
    sent: u64,
    end_sent: bool,
    ack_sent: u64,
}

impl Cursor {
    fn at(from: u64, state: &State) -> Result<Self> {
        require!(
            (state.acknowledged.min(state.read)..=state.read).contains(&from),
            OutOfOrder,
            "the stream cannot resume at offset {from}: it holds {} to {}",
            state.acknowledged.min(state.read),
            state.read
        );
        Ok(Self { sent: from, end_sent: false, ack_sent: 0 })
    }

    /// `None` to wait, and `Some(None)` when there will be nothing more to send.
    fn next(&mut self, state: &State) -> Option<Option<Kind>> {
        self.sent = self.sent.max(state.acknowledged.min(state.read));
        if state.delivered > self.ack_sent {
            self.ack_sent = state.delivered;
            Some(Some(Kind::Ack(state.delivered)))
        } else if self.sent < state.read {
            let skip = (self.sent - state.acknowledged) as usize;
            let data = Data { offset: self.sent, data: chunk(&state.unacknowledged, skip) };
            self.sent += data.data.len() as u64;
            Some(Some(Kind::Data(data)))
        } else if state.read_ended && !self.end_sent {
            self.end_sent = true;
            Some(Some(Kind::End(state.read)))
        } else {
            state.is_finished().then_some(None)
        }
    }
}

async fn read_locally(mut reader: impl AsyncRead + Unpin, state: watch::Sender<State>) {
    let mut buffer = BytesMut::new();
    loop {
        when(&state, |state| (state.read - state.acknowledged + CHUNK as u64 <= WINDOW).then_some(())).await;
        buffer.clear();
        buffer.reserve(CHUNK);
        let Ok(length @ 1..) = (&mut reader).take(CHUNK as u64).read_buf(&mut buffer).await else { break };
        state.send_modify(|state| {
            state.read += length as u64;
            state.unacknowledged.extend(&buffer[..]);
        });
    }
    state.send_modify(|state| state.read_ended = true);
}

async fn write_locally(mut writer: impl AsyncWrite + Unpin, state: watch::Sender<State>) {
    let mut open = true;
    while let Some(data) = when(&state, |state| match state.undelivered.is_empty() {
        true => state.receive_ended.then_some(None),
        false => Some(Some(chunk(&state.undelivered, 0))),
    })
    .await
    {
        open = open && writer.write_all(&data).await.is_ok() && writer.flush().await.is_ok();
        state.send_modify(|state| {
            state.write_failed = !open;
            state.undelivered.drain(..data.len());
            state.delivered += data.len() as u64;
        });
    }
    let _ = writer.shutdown().await;
    drop(writer);
    state.send_modify(|state| state.delivered += 1);
}

/// Waits until `test` finds something in the state.
async fn when<T>(state: &watch::Sender<State>, mut test: impl FnMut(&State) -> Option<T>) -> T {
    let mut changes = state.subscribe();
    loop {
        if let Some(found) = test(&changes.borrow_and_update()) {
            return found;
        }
        // `state` is the sender, so the channel is open.
        let _ = changes.changed().await;
    }
}

fn broken() -> tcx_pki::Refusal {
    refusal!(Unavailable, "the stream's connection broke")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_socket_that_hangs_up_is_heard_out_and_then_sent_no_more() {
        let ((mut client, near), (far, mut server)) = (tokio::io::duplex(64), tokio::io::duplex(64));
        let ((to_far, from_near), (to_near, from_far)) = (mpsc::channel(4), mpsc::channel(4));
        for (io, incoming, outgoing) in [(near, from_far, to_far), (far, from_near, to_near)] {
            let incoming = tokio_stream::wrappers::ReceiverStream::new(incoming);
            tokio::spawn(async move { Endpoint::socket(io).run(incoming, outgoing).await });
        }
        client.write_all(b"last words").await.unwrap();
        drop(client);
        let endless = async { while server.write_all(&[0; 64]).await.is_ok() {} };
        tokio::time::timeout(crate::CALL_TIMEOUT, endless).await.unwrap();
        let mut heard = String::new();
        server.read_to_string(&mut heard).await.unwrap();
        assert_eq!(heard, "last words");
    }

    #[test]
    fn a_window_of_single_bytes_costs_no_more_than_its_bytes() {
        let mut state = State::default();
        let mut receive =
            |offset| state.receive(Some(Kind::Data(Data { offset, data: Bytes::from_static(b"x") })));
        (0..WINDOW).try_for_each(&mut receive).unwrap();
        assert!(receive(WINDOW).is_err());
        assert!(state.undelivered.capacity() * size_of_val(&state.undelivered[0]) <= 2 * WINDOW as usize);
    }
}

//! Takes messages off the stream, has a few at a time answered on other threads, and sends the replies.

use std::{io, sync::Arc};

use rustix::io::Errno;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::spawn_blocking,
};

use crate::{
    Result,
    reply::{self, DATA_HEADER, HEADER, Reply},
    request::{self, Request},
    session::Session,
};

/// The largest `msize`. A guest that asks for more is given this.
pub const MAX_MESSAGE: u32 = 256 * 1024;
const MIN_MESSAGE: u32 = 4096;
/// A request counts until its reply is written, so a guest that does not read is not read from.
const MAX_IN_FLIGHT: u32 = 8;
const DIALECT: &[u8] = b"9P2000.L";

struct Message {
    kind: u8,
    tag: u16,
    body: Vec<u8>,
}

type Outgoing = (Vec<u8>, OwnedSemaphorePermit);

pub async fn serve(session: Session, io: impl AsyncRead + AsyncWrite) {
    let session = Arc::new(session);
    let turns = Arc::new(Semaphore::new(MAX_IN_FLIGHT as usize));
    let (reader, writer) = tokio::io::split(io);
    let (replies, queue) = mpsc::unbounded_channel();
    let ended = tokio::select! {
        ended = receive(BufReader::new(reader), &session, &turns, replies) => ended,
        ended = send(writer, queue) => ended,
    };
    if let Err(error) = ended
        && error.kind() == io::ErrorKind::InvalidData
    {
        tracing::warn!("stopped serving a share: {error}");
    }
    // Requests that are still running hold the session too. The last to let go closes its files.
    let _ = spawn_blocking(move || drop(session)).await;
    let _ = turns.acquire_many(MAX_IN_FLIGHT).await;
}

async fn receive(
    mut reader: impl AsyncRead + Unpin,
    session: &Arc<Session>,
    turns: &Arc<Semaphore>,
    replies: mpsc::UnboundedSender<Outgoing>,
) -> io::Result<()> {
    let mut agreed = None;
    loop {
        let Message { kind, tag, body } = read_message(&mut reader, agreed.unwrap_or(MIN_MESSAGE)).await?;
        // A system call cannot be called back, so these two wait until all before them is answered.
        let count = if matches!(kind, request::VERSION | request::FLUSH) { MAX_IN_FLIGHT } else { 1 };
        let turn = turns.clone().acquire_many_owned(count).await.map_err(io::Error::other)?;
        let (session, replies) = (session.clone(), replies.clone());
        let respond = move |reply| drop(replies.send((reply::encode(kind, tag, reply), turn)));
        match (kind, agreed) {
            (request::VERSION, _) => {
                spawn_blocking(move || session.clunk_all()).await?;
                respond(negotiate(&body, &mut agreed));
            }
            (_, None) => respond(Err(Errno::PROTO)),
            (request::FLUSH, _) => respond(Ok(Reply::Done)),
            (_, Some(size)) => {
                spawn_blocking(move || {
                    let room = size as usize - DATA_HEADER;
                    let reply = Request::parse(kind, &body).and_then(|request| session.answer(request, room));
                    drop(session);
                    respond(reply);
                });
            }
        }
    }
}

async fn read_message(reader: &mut (impl AsyncRead + Unpin), limit: u32) -> io::Result<Message> {
    let size = reader.read_u32_le().await?;
    if !(HEADER as u32..=limit).contains(&size) {
        let message =
            format!("the guest sent a message of {size} bytes, where {HEADER} to {limit} are allowed");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    let (kind, tag) = (reader.read_u8().await?, reader.read_u16_le().await?);
    let mut body = vec![0; size as usize - HEADER];
    reader.read_exact(&mut body).await?;
    Ok(Message { kind, tag, body })
}

fn negotiate(body: &[u8], agreed: &mut Option<u32>) -> Result<Reply> {
    *agreed = None;
    let (offered, dialect) = request::parse_version(body)?;
    if offered < MIN_MESSAGE {
        return Err(Errno::MSGSIZE);
    }
    let max_message = offered.min(MAX_MESSAGE);
    *agreed = (dialect == DIALECT).then_some(max_message);
    Ok(Reply::Version { max_message, dialect: if agreed.is_some() { DIALECT } else { b"unknown" } })
}

async fn send(
    mut writer: impl AsyncWrite + Unpin,
    mut queue: mpsc::UnboundedReceiver<Outgoing>,
) -> io::Result<()> {
    while let Some((reply, _turn)) = queue.recv().await {
        writer.write_all(&reply).await?;
        writer.flush().await?;
    }
    Ok(())
}

//! A container's latest output, kept for its owner.

use std::{
    collections::VecDeque,
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tcx_proto::{
    Message,
    agent::{Output, Stdio},
};
use tokio::{
    io::{AsyncRead, AsyncWriteExt, DuplexStream, ReadBuf},
    sync::watch,
};

use crate::Pipes;

const KEPT: usize = 256 * 1024;
/// What a piece costs besides its bytes.
const OVERHEAD: usize = 64;

pub(crate) struct History(watch::Receiver<Kept>);

#[derive(Default)]
struct Kept {
    /// Each with the number of bytes before it.
    pieces: VecDeque<(u64, Stdio, Vec<u8>)>,
    cost: usize,
    length: u64,
}

/// The history ends when both of its pipes have.
struct Recorded {
    pipe: Box<dyn AsyncRead + Send + Unpin>,
    stdio: Stdio,
    kept: Option<watch::Sender<Kept>>,
}

impl History {
    /// Of what is read from the pipes that it gives.
    pub fn of(Pipes { stdin, stdout, stderr }: Pipes) -> (Self, Pipes) {
        let (kept, history) = watch::channel(Kept::default());
        let record = |pipe, stdio| Box::new(Recorded { pipe, stdio, kept: Some(kept.clone()) });
        let (stdout, stderr) = (record(stdout, Stdio::Stdout), record(stderr, Stdio::Stderr));
        (Self(history), Pipes { stdin, stdout, stderr })
    }

    /// A slow reader misses some, and never holds the container up.
    pub fn replay(&self, follow: bool) -> DuplexStream {
        let (mut kept, (replay, mut sink)) = (self.0.clone(), tokio::io::duplex(64 * 1024));
        let end = if follow { u64::MAX } else { kept.borrow().length };
        tokio::spawn(async move {
            let mut offset = 0;
            while offset < end {
                let Some(output) =
                    kept.wait_for(|kept| kept.length > offset).await.ok().and_then(|kept| kept.at(offset))
                else {
                    break;
                };
                offset += output.skipped + output.data.len() as u64;
                sink.write_all(&output.encode_length_delimited_to_vec()).await?;
            }
            io::Result::Ok(())
        });
        replay
    }
}

impl Kept {
    fn push(&mut self, stdio: Stdio, data: &[u8]) {
        self.pieces.push_back((self.length, stdio, data.into()));
        self.length += data.len() as u64;
        self.cost += data.len() + OVERHEAD;
        while self.cost > KEPT && self.pieces.len() > 1 {
            self.cost -= self.pieces.pop_front().map_or(0, |(.., data)| data.len() + OVERHEAD);
        }
    }

    fn at(&self, offset: u64) -> Option<Output> {
        let (start, stdio, data) =
            self.pieces.get(self.pieces.partition_point(|(start, ..)| *start < offset))?;
        Some(Output { stdio: (*stdio).into(), data: data.clone(), skipped: start - offset })
    }
}

impl AsyncRead for Recorded {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let outcome = ready!(Pin::new(&mut self.pipe).poll_read(context, buffer));
        match (&buffer.filled()[before..], &self.kept) {
            (data @ [_, ..], Some(kept)) => kept.send_modify(|kept| kept.push(self.stdio, data)),
            _ => self.kept = None,
        }
        Poll::Ready(outcome)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_latest_is_kept_and_the_rest_is_counted() {
        let mut kept = Kept::default();
        (0..100_000).for_each(|_| kept.push(Stdio::Stdout, b"ab"));
        let first = kept.at(0).unwrap();
        assert_eq!(kept.pieces.len(), KEPT / (2 + OVERHEAD));
        assert_eq!(first.skipped, 200_000 - 2 * kept.pieces.len() as u64);
        assert_eq!((kept.at(first.skipped + 2).unwrap().skipped, kept.at(200_000)), (0, None));
    }
}

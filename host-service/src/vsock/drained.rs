//! A connection to the vsock back end, whose end the guest always sees.
//!
//! Closing a Unix socket that has unread data gives its peer an error in place of the end of the file.
//! `vhost-device-vsock` 0.3 passes over that error, and keeps the guest's connection open for ever.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
};

use rustix::net::{Shutdown, shutdown};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::UnixStream,
};

pub struct Drained(pub UnixStream);

impl Drop for Drained {
    fn drop(&mut self) {
        // No more can arrive after this, and the socket does not block.
        if shutdown(&self.0, Shutdown::Both).is_ok() {
            while matches!(rustix::io::read(&self.0, &mut [0; 16 * 1024]), Ok(1..)) {}
        }
    }
}

impl AsyncRead for Drained {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Drained {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn the_peer_sees_a_plain_end_although_its_data_was_not_read() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(&[0; 50_000]).await.unwrap();
        drop(Drained(ours));
        assert_eq!(theirs.read(&mut [0]).await.unwrap(), 0);
    }
}

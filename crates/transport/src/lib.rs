//! Connections, attested TLS and byte streams.
//!
//! Everything here works on any [`Io`], so vsock, Unix sockets, TCP and tunnels share one path.
#![forbid(unsafe_code)]

mod clock;
mod grpc;
pub mod health;
mod session;
pub mod stream;
pub mod tls;
pub mod tunnel;

use std::time::Duration;

use tcx_pki::{Result, refusal};
use tokio::io::{AsyncRead, AsyncWrite};

pub use clock::Clock;
pub use grpc::{CALL_TIMEOUT, Server, ask, channel, either, greet, serve, serve_narrowly};
pub use session::Session;

/// A connection.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// Gives up on `future` after `limit`. `what` completes "timed out waiting for …".
pub async fn deadline<T>(limit: Duration, what: &str, future: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, future).await.unwrap_or_else(|_| {
        Err(refusal!(Unavailable, "timed out after {} s waiting for {what}", limit.as_secs()))
    })
}

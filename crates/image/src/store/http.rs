//! Between asynchronous HTTP bodies and blocking readers.

use std::{
    error::Error,
    io::{self, Read},
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::runtime::Handle;

use crate::region::BUFFER;

/// A client for plain HTTP to this machine, which uses no proxy and trusts no certificate.
pub fn local_client() -> reqwest::ClientBuilder {
    install_tls();
    reqwest::Client::builder().no_proxy().tls_certs_only([])
}

/// reqwest takes its cryptography from the process.
#[allow(deprecated, reason = "ring is the workspace's one provider")]
pub fn install_tls() {
    // An error means that there is a provider already.
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// A request's body.
pub fn upload(reader: impl Read + Send + 'static) -> impl Stream<Item = io::Result<Bytes>> + Send + 'static {
    stream::try_unfold(reader, |mut reader| async {
        let read = move || {
            let mut chunk = Vec::with_capacity(BUFFER);
            reader.by_ref().take(BUFFER as u64).read_to_end(&mut chunk)?;
            Ok((!chunk.is_empty()).then(|| (chunk.into(), reader)))
        };
        tokio::task::spawn_blocking(read).await?
    })
}

/// A response's body.
pub struct Download<S> {
    runtime: Handle,
    stream: stream::Fuse<S>,
    chunk: Bytes,
    /// Once it has failed, every read says why.
    failure: Option<Arc<dyn Error + Send + Sync>>,
}

impl<S: Stream> Download<S> {
    pub fn new(runtime: &Handle, stream: S) -> Self {
        Self { runtime: runtime.clone(), stream: stream.fuse(), chunk: Bytes::new(), failure: None }
    }
}

impl<S: Stream<Item = Result<Bytes, E>> + Unpin, E: Error + Send + Sync + 'static> Read for Download<S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            if let Some(failure) = &self.failure {
                return Err(io::Error::other(failure.clone()));
            }
            match self.runtime.block_on(self.stream.next()) {
                Some(Ok(chunk)) => self.chunk = chunk,
                Some(Err(error)) => self.failure = Some(Arc::new(error)),
                None => return Ok(0),
            }
        }
        (&*self.chunk.split_to(self.chunk.len().min(buffer.len()))).read(buffer)
    }
}

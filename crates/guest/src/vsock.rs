//! The guest's side of vsock.

use std::{io::ErrorKind, sync::Arc};

use async_trait::async_trait;
use tcx_pki::{Result, refusal};
use tcx_proto::ports::HostPort;
use tcx_transport::{CALL_TIMEOUT, Io, deadline};
use tokio::sync::Semaphore;
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener, VsockStream};

use crate::Host;

/// More connections to one port wait their turn.
const MAX_CONNECTIONS: usize = 256;

pub struct Vsock {
    cid: u32,
}

impl Vsock {
    pub fn open() -> Result<Self> {
        Ok(Self {
            cid: vsock::get_local_cid()
                .map_err(|e| refusal!(Unavailable, "the guest has no vsock device: {e}"))?,
        })
    }
}

#[async_trait]
impl Host for Vsock {
    async fn dial(&self, port: HostPort) -> Result<Box<dyn Io>> {
        let connect = async {
            loop {
                match VsockStream::connect(VsockAddr::new(VMADDR_CID_HOST, port.number(self.cid))).await {
                    // The kernel waits two seconds, which a host that is busy or restarting can miss.
                    Err(e) if e.kind() == ErrorKind::TimedOut => {}
                    io => {
                        break io
                            .map_err(|e| refusal!(Unavailable, "the host does not answer on vsock: {e}"));
                    }
                }
            }
        };
        Ok(Box::new(deadline(CALL_TIMEOUT, "the host's vsock", connect).await?))
    }
}

/// Listens on `port` from now on, and runs `serve` on each connection.
pub fn listen<F>(port: u32, serve: impl Fn(VsockStream) -> F + Send + 'static) -> Result<()>
where
    F: Future<Output = ()> + Send + 'static,
{
    let listener = VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, port))
        .map_err(|e| refusal!(Internal, "cannot listen on vsock port {port}: {e}"))?;
    tokio::spawn(async move {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = places.clone().acquire_owned().await {
            if let Ok((io, _)) = listener.accept().await {
                let connection = serve(io);
                tokio::spawn(async move {
                    connection.await;
                    drop(place);
                });
            }
        }
    });
    Ok(())
}

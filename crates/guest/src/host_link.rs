//! A guest's calls to its Host Service. They share a connection, as making one costs more than a call.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tcx_pki::Result;
use tcx_proto::{
    Reply, common::Version, guest_host::guest_host_client::GuestHostClient, is_answer, ports::HostPort,
    refusal_of,
};
use tcx_transport::{CALL_TIMEOUT, Io, channel, deadline, greet};
use tonic::transport::Channel;

use crate::Host;

const WHO: &str = "the Host Service";

pub struct HostLink {
    host: Arc<dyn Host>,
    /// A call takes it, so that none waits behind another.
    idle: Mutex<Option<Channel>>,
}

impl HostLink {
    pub fn new(host: Arc<dyn Host>) -> Self {
        Self { host, idle: Mutex::default() }
    }

    pub async fn dial(&self, port: HostPort) -> Result<Box<dyn Io>> {
        self.host.dial(port).await
    }

    pub async fn connect(&self) -> Result<Channel> {
        let channel = channel(self.dial(HostPort::Service).await?).await?;
        greet(WHO, GuestHostClient::new(channel.clone()).hello(Version::ours())).await?;
        Ok(channel)
    }

    /// Makes the call again on a new connection if the old one has broken, as when the service restarts.
    pub async fn ask<Q: Clone, A, F: Future<Output = Reply<A>>>(
        &self,
        question: Q,
        call: impl Fn(GuestHostClient<Channel>, Q) -> F,
    ) -> Result<A> {
        let mut idle = self.idle().take();
        loop {
            let is_old = idle.is_some();
            let channel = match idle.take() {
                Some(channel) => channel,
                None => self.connect().await?,
            };
            let reply = call(GuestHostClient::new(channel.clone()), question.clone());
            match deadline(CALL_TIMEOUT, WHO, async { Ok(reply.await) }).await? {
                Ok(answer) => {
                    *self.idle() = Some(channel);
                    return Ok(answer.into_inner());
                }
                Err(status) if is_old && !is_answer(&status) => {}
                Err(status) => return Err(refusal_of(status)),
            }
        }
    }

    fn idle(&self) -> MutexGuard<'_, Option<Channel>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

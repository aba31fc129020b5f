//! Task events, delivered to containerd in order.
//!
//! `containerd_shim`'s publisher puts a failed event at the back of its queue, so a restart of
//! containerd could reorder them.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use containerd_shim::{event::Event, util::convert_to_any};
use containerd_shim_protos::{
    protobuf::MessageField,
    shim::{event::Envelope, events::ForwardRequest},
    shim_async::{Client, EventsClient},
    ttrpc::{self, context},
};
use tokio::sync::{mpsc, oneshot};

const TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Events {
    namespace: String,
    queue: mpsc::UnboundedSender<Item>,
}

enum Item {
    Event(ForwardRequest),
    Flush(oneshot::Sender<()>),
}

impl Events {
    pub fn start(address: String, namespace: String) -> Self {
        let (queue, items) = mpsc::unbounded_channel();
        let address = if address.contains("://") { address } else { format!("unix://{address}") };
        tokio::spawn(deliver(address, items));
        Self { namespace, queue }
    }

    pub fn publish(&self, event: impl Event + 'static) {
        let topic = event.topic();
        let queue = || -> Result<()> {
            let envelope = Envelope {
                timestamp: MessageField::some(SystemTime::now().into()),
                namespace: self.namespace.clone(),
                topic: topic.clone(),
                event: MessageField::some(convert_to_any(Box::new(event))?),
                ..Default::default()
            };
            let request = ForwardRequest { envelope: MessageField::some(envelope), ..Default::default() };
            self.queue.send(Item::Event(request)).map_err(|_| anyhow::anyhow!("the queue has closed"))
        };
        if let Err(error) = queue() {
            tracing::error!("cannot publish {topic}: {error:#}");
        }
    }

    /// Waits a little for all that has been published to arrive.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        if self.queue.send(Item::Flush(done)).is_err()
            || tokio::time::timeout(TIMEOUT, flushed).await.is_err()
        {
            tracing::warn!("containerd did not take the last events");
        }
    }
}

async fn deliver(address: String, mut items: mpsc::UnboundedReceiver<Item>) {
    while let Some(item) = items.recv().await {
        match item {
            Item::Flush(done) => drop(done),
            Item::Event(request) => loop {
                match forward(&address, &request).await {
                    Ok(()) => break,
                    Err(ttrpc::Error::RpcStatus(status))
                        if status.code() != ttrpc::Code::DEADLINE_EXCEEDED =>
                    {
                        break tracing::error!(
                            "containerd refused {}: {}",
                            request.envelope.topic,
                            status.message
                        );
                    }
                    Err(_) => tokio::time::sleep(PAUSE).await,
                }
            },
        }
    }
}

async fn forward(address: &str, request: &ForwardRequest) -> ttrpc::Result<()> {
    EventsClient::new(Client::connect(address).await?)
        .forward(context::with_duration(TIMEOUT), request)
        .await
        .map(drop)
}

//! A process that the owner starts in a container.

use anyhow::{Result, bail};
use tcx_client::Agent;
use tcx_pki::random;
use tcx_policy::ContainerRequest;
use tcx_proto::agent::{Exec, ProcessId, Resize, Stdio, request::Call, response::Answer};
use tcx_transport::stream::Endpoint;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::console::Console;

pub struct Process {
    agent: Agent,
    id: ProcessId,
}

impl Process {
    pub fn new(console: &Console) -> Self {
        let id = ProcessId { container: console.container.clone(), process: hex::encode(random::<16>()) };
        Self { agent: console.agent.clone(), id }
    }

    pub async fn start(&self, request: &ContainerRequest, is_tool: bool) -> Result<()> {
        let exec = Exec { id: Some(self.id.clone()), request: serde_json::to_vec(request)?, is_tool };
        self.agent.call(Call::Exec(exec)).await?;
        Ok(())
    }

    /// Gives its exit status, once all of its output has been written.
    pub async fn attach(
        &self,
        stdin: Option<impl AsyncRead + Send + Unpin + 'static>,
        stdout: impl AsyncWrite + Send + Unpin + 'static,
        stderr: impl AsyncWrite + Send + Unpin + 'static,
    ) -> Result<u32> {
        let stream = async |stdio, endpoint| self.agent.stream(self.id.clone(), stdio, &endpoint).await;
        let feed = async {
            if let Some(stdin) = stdin {
                stream(Stdio::Stdin, Endpoint::source(stdin)).await?;
            }
            std::future::pending().await
        };
        let finish = async {
            tokio::try_join!(
                stream(Stdio::Stdout, Endpoint::sink(stdout)),
                stream(Stdio::Stderr, Endpoint::sink(stderr)),
                self.agent.call(Call::Wait(self.id.clone())),
            )
        };
        match tokio::select! { failed = feed => failed, finished = finish => finished }? {
            (.., Some(Answer::Exit(exit))) => Ok(exit.status),
            _ => bail!("the VM gave no exit status"),
        }
    }

    pub async fn resize(&self, rows: u16, columns: u16) -> tcx_pki::Result<()> {
        let resize = Resize { id: Some(self.id.clone()), rows: rows.into(), columns: columns.into() };
        self.agent.call(Call::Resize(resize)).await.map(drop)
    }

    /// Kills it, if it still runs.
    pub async fn delete(&self) -> tcx_pki::Result<()> {
        self.agent.call(Call::Delete(self.id.clone())).await.map(drop)
    }
}

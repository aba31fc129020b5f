//! One container, and the streams of its process.

use tcx_pki::{Digest, Result, records::Writer, refusal};
use tcx_policy::Allowed;
use tcx_proto::agent::Exit;
use tcx_transport::stream::Endpoint;
use tokio::sync::OnceCell;

use crate::{Pipes, Process, output};

pub(crate) struct Container {
    pub granted_as: String,
    pub image: Digest,
    pub stop_signal: u32,
    /// The digest of the call that made it, by which a repeat is known.
    pub made_by: Digest,
    pub started: OnceCell<Result<()>>,
    pub process: Box<dyn Process>,
    pub streams: Streams,
}

pub(crate) struct Streams {
    stdin: Option<Endpoint>,
    stdout: Endpoint,
    stderr: Endpoint,
}

impl Streams {
    /// With `sealing`, no byte of output is ever on a stream in the clear.
    pub fn new(pipes: Pipes, sealing: Option<(Writer, String)>) -> Self {
        let (stdout, stderr) = match sealing {
            Some(sealing) => (
                Endpoint::source(output::seal(sealing, pipes.stdout, pipes.stderr)),
                Endpoint::source(tokio::io::empty()),
            ),
            None => (Endpoint::source(pipes.stdout), Endpoint::source(pipes.stderr)),
        };
        Self { stdin: pipes.stdin.map(Endpoint::sink), stdout, stderr }
    }
}

impl Container {
    pub async fn wait(&self, _: Allowed) -> Exit {
        let status = self.process.wait().await;
        Exit {
            status,
            stdout_length: self.streams.stdout.length().await,
            stderr_length: self.streams.stderr.length().await,
        }
    }

    pub fn kill(&self, _: Allowed, signal: u32, all: bool) -> Result<()> {
        self.process.kill(signal, all)
    }

    pub fn resize(&self, _: Allowed, rows: u32, columns: u32) -> Result<()> {
        let clamp = |size: u32| size.try_into().unwrap_or(u16::MAX);
        self.process.resize(clamp(rows), clamp(columns))
    }

    pub fn stdin(&self, _: Allowed) -> Result<Endpoint> {
        self.streams
            .stdin
            .clone()
            .ok_or_else(|| refusal!(NotFound, "the container was created without stdin"))
    }

    pub fn stdout(&self, _: Allowed) -> Endpoint {
        self.streams.stdout.clone()
    }

    pub fn stderr(&self, _: Allowed) -> Endpoint {
        self.streams.stderr.clone()
    }
}

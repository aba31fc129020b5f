//! One process, and its streams.

use std::sync::Arc;

use tcx_pki::{Digest, Result, records::Writer, refusal};
use tcx_policy::Allowed;
use tcx_proto::agent::Exit;
use tcx_transport::stream::Endpoint;
use tokio::io::{empty, sink};

use crate::{Pipes, Process, output};

pub(crate) struct Task {
    /// The digest of the call that made it, by which a repeat is known.
    pub made_by: Digest,
    /// Whether an owner started it with `Exec`.
    pub is_owners: bool,
    pub process: Arc<dyn Process>,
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
                Endpoint::source(empty()),
            ),
            None => (Endpoint::source(pipes.stdout), Endpoint::source(pipes.stderr)),
        };
        Self { stdin: pipes.stdin.map(Endpoint::sink), stdout, stderr }
    }

    /// The output ends with the process, even if a child of it lives on and holds the pipes.
    pub fn until_exit(pipes: Pipes, process: &Arc<dyn Process>) -> Self {
        let [stdout, stderr] = [pipes.stdout, pipes.stderr]
            .map(|pipe| Endpoint::source(output::until_exit(pipe, process.clone())));
        Self { stdin: pipes.stdin.map(Endpoint::sink), stdout, stderr }
    }

    /// The output is read, and goes nowhere.
    pub fn withheld(pipes: Pipes) -> Self {
        for mut pipe in [pipes.stdout, pipes.stderr] {
            tokio::spawn(async move { tokio::io::copy(&mut pipe, &mut sink()).await });
        }
        Self {
            stdin: pipes.stdin.map(Endpoint::sink),
            stdout: Endpoint::source(empty()),
            stderr: Endpoint::source(empty()),
        }
    }
}

impl Task {
    pub async fn wait(&self, _: Allowed) -> Exit {
        let status = self.process.wait().await;
        Exit {
            status,
            oom_kills: self.process.oom_kills(),
            stdout_length: self.streams.stdout.length().await,
            stderr_length: self.streams.stderr.length().await,
            message: Vec::new(),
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
        self.streams.stdin.clone().ok_or_else(|| refusal!(NotFound, "the process was created without stdin"))
    }

    pub fn stdout(&self, _: Allowed) -> Endpoint {
        self.streams.stdout.clone()
    }

    pub fn stderr(&self, _: Allowed) -> Endpoint {
        self.streams.stderr.clone()
    }
}

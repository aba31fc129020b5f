//! The way to a pod's agent through `kubectl port-forward`, which carries only TLS.

use std::{net::Ipv4Addr, process::Stdio, time::Duration};

use tcx_pki::{Refusal, Result, refusal};
use tcx_proto::ports::POD_CONSOLE;
use tcx_transport::{CALL_TIMEOUT, deadline};
use tokio::{
    io::{self, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream},
    net::TcpStream,
    process::{Child, Command},
    sync::Mutex,
    task::JoinHandle,
};

use crate::kubectl::{PodName, last_words, no_pipes};

/// Runs kubectl until it ends, or until standard input does, as it will however this process ends. The
/// shell leads a process group of its own, so `kill 0` takes only it, kubectl and any wrapper of kubectl.
const TETHER: &str = r#"{ kubectl "$@"; kill -s KILL 0; } </dev/null & read -r _; kill -s KILL 0"#;
const ANNOUNCEMENT: &str = "Forwarding from 127.0.0.1:";
const MAX_ANNOUNCEMENT: u64 = 4096;
const BUFFER: usize = 128 * 1024;
/// How long kubectl may take to end after a connection through it has failed.
const DYING: Duration = Duration::from_secs(2);

/// kubectl ends whenever one of its connections is reset, so it is started as often as it is needed.
pub struct PodRoute {
    pod: PodName,
    kubectl: Mutex<Option<Kubectl>>,
}

struct Kubectl {
    port: u16,
    ended: JoinHandle<Refusal>,
    /// Holds the tether.
    _shell: Child,
}

impl PodRoute {
    pub fn new(pod: PodName) -> Self {
        Self { pod, kubectl: Mutex::default() }
    }

    pub(crate) async fn dial(&self) -> Result<DuplexStream> {
        let mut kubectl = self.kubectl.lock().await;
        kubectl.take_if(|kubectl| kubectl.ended.is_finished());
        let port = match &*kubectl {
            Some(running) => running.port,
            None => kubectl.insert(Kubectl::start(&self.pod).await?).port,
        };
        let (near, far) = io::duplex(BUFFER);
        tokio::spawn(relay(crate::tcp("kubectl", &format!("{}:{port}", Ipv4Addr::LOCALHOST)).await?, far));
        Ok(near)
    }

    /// After a connection has failed: kubectl's reason, if it has ended. The next dial starts another.
    pub async fn failure(&self) -> Option<Refusal> {
        let mut kubectl = self.kubectl.lock().await.take()?;
        tokio::time::timeout(DYING, &mut kubectl.ended).await.ok()?.ok()
    }
}

impl Kubectl {
    async fn start(pod: &PodName) -> Result<Self> {
        let mut shell = Command::new("/bin/sh");
        shell.args([
            "-c",
            TETHER,
            "sh",
            "port-forward",
            "--address=127.0.0.1",
            "--namespace",
            &pod.namespace,
        ]);
        shell.args([format!("pod/{}", pod.name), format!(":{POD_CONSOLE}")]);
        shell.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0);
        let mut shell =
            shell.spawn().map_err(|e| refusal!(Unsupported, "cannot run /bin/sh for kubectl: {e}"))?;
        let (stdout, stderr) = shell.stdout.take().zip(shell.stderr.take()).ok_or_else(no_pipes)?;
        let ended = tokio::spawn(last_words(stderr));

        deadline(CALL_TIMEOUT, "kubectl port-forward", async {
            let mut lines = BufReader::new(stdout.take(MAX_ANNOUNCEMENT)).lines();
            while let Ok(Some(line)) = lines.next_line().await {
                let port =
                    line.strip_prefix(ANNOUNCEMENT).and_then(|rest| rest.split(' ').next()?.parse().ok());
                if let Some(port) = port {
                    // It prints a line for each connection.
                    let mut rest = lines.into_inner().into_inner().into_inner();
                    tokio::spawn(async move { io::copy(&mut rest, &mut io::sink()).await });
                    return Ok(Self { port, ended, _shell: shell });
                }
            }
            Err(ended.await.unwrap_or_else(|_| refusal!(Unavailable, "kubectl port-forward ended")))
        })
        .await
    }
}

/// Reads `kubectl` to its end even after `far` has gone: closing with bytes unread would reset it.
async fn relay(mut kubectl: TcpStream, mut far: DuplexStream) {
    let _ = io::copy_bidirectional_with_sizes(&mut kubectl, &mut far, BUFFER, BUFFER).await;
    drop(far);
    let _ = kubectl.shutdown().await;
    let _ = tokio::time::timeout(CALL_TIMEOUT, io::copy(&mut kubectl, &mut io::sink())).await;
}

//! containerd's FIFOs, or a log, as the local ends of a process's byte streams.

mod log;
mod logger;

use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use tcx_pki::records::LAST_WORD;
use tcx_proto::agent::{Exit, ProcessId, Stdio};
use tcx_transport::stream::Endpoint;
use tokio::{
    io::{AsyncWrite, AsyncWriteExt},
    net::unix::pipe,
};

use self::{log::Log, logger::Logger};
use crate::vm::Vm;

const LAST_WORD_TIMEOUT: Duration = Duration::from_secs(2);

type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// The FIFOs' paths, or for the outputs a log's URI. An empty one is absent.
#[derive(Clone, Default)]
pub struct Paths {
    pub stdin: String,
    pub stdout: String,
    pub stderr: String,
    pub terminal: bool,
}

/// The shim's own hold on the far ends of the FIFOs.
pub struct Holds {
    /// Until it goes, stdin does not end, so a client may come and go.
    stdin: Mutex<Option<File>>,
    /// Output waits in the FIFO while containerd's client is away, and is not lost.
    _outputs: Vec<File>,
}

/// Dropping it ends the output that containerd's client reads.
pub struct Streams {
    stdin: Option<Endpoint>,
    outputs: Vec<(Stdio, Endpoint)>,
    last_word: Mutex<Option<Writer>>,
    logger: Option<Logger>,
}

pub fn open(paths: &Paths) -> Result<(Streams, Holds)> {
    let mut outputs = vec![(Stdio::Stdout, &paths.stdout)];
    outputs.extend((!paths.terminal).then_some((Stdio::Stderr, &paths.stderr)));
    let mut streams = Streams { stdin: None, outputs: Vec::new(), last_word: Mutex::new(None), logger: None };
    // As in runc's shim, a URI for stdout stands for stderr too.
    let log = Log::open(&paths.stdout)?;
    let mut readers = Vec::new();
    for (stdio, path) in outputs {
        if log.is_none() && path.is_empty() {
            streams.outputs.push((stdio, Endpoint::sink(tokio::io::sink())));
            continue;
        }
        if log.is_none() {
            readers.push(hold(path, false)?);
        }
        let writer = || -> Result<Writer> {
            let Some(log) = &log else {
                let fifo = pipe::OpenOptions::new().open_sender(path);
                return Ok(Box::new(fifo.with_context(|| format!("cannot write to {path}"))?));
            };
            log.writer(stdio)
        };
        streams.outputs.push((stdio, Endpoint::sink(writer()?)));
        streams.last_word = Mutex::new(Some(writer()?));
    }
    streams.logger = log.and_then(Log::into_logger);

    let mut stdin = None;
    if !paths.stdin.is_empty() {
        stdin = Some(hold(&paths.stdin, true)?);
        let reader = pipe::OpenOptions::new()
            .open_receiver(&paths.stdin)
            .with_context(|| format!("cannot read {}", paths.stdin))?;
        streams.stdin = Some(Endpoint::source(reader));
    }
    Ok((streams, Holds { stdin: Mutex::new(stdin), _outputs: readers }))
}

fn hold(path: &str, write: bool) -> Result<File> {
    ensure!(path.starts_with('/'), "{path} is not the absolute path of a FIFO");
    File::options()
        .read(true)
        .write(write)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)
        .with_context(|| format!("cannot open {path}"))
}

impl Holds {
    pub fn close_stdin(&self) {
        self.stdin.lock().unwrap_or_else(PoisonError::into_inner).take();
    }
}

impl Streams {
    /// Carries the streams until the outputs have ended, or one is refused. The input may never end.
    pub async fn carry(&self, vm: &Vm, id: &ProcessId) -> Result<()> {
        let input = async {
            if let Some(stdin) = &self.stdin
                && let Err(error) = vm.stream(id, Stdio::Stdin, stdin).await
            {
                tracing::warn!("stdin ended early: {error:#}");
            }
            std::future::pending().await
        };
        let outputs = join_all(self.outputs.iter().map(|(stdio, endpoint)| vm.stream(id, *stdio, endpoint)));
        let results = tokio::select! { never = input => never, results = outputs => results };
        results.into_iter().collect::<Result<()>>()?;
        // The log is whole before anyone hears of the exit.
        if let Some(logger) = &self.logger {
            self.last_word.lock().unwrap_or_else(PoisonError::into_inner).take();
            logger.finish().await;
        }
        Ok(())
    }

    pub fn are_whole(&self, exit: &Exit) -> bool {
        let length = |stdio| if stdio == Stdio::Stdout { exit.stdout_length } else { exit.stderr_length };
        self.outputs.iter().all(|(stdio, endpoint)| endpoint.delivered() >= length(*stdio))
    }

    /// Tells the user something, on stderr if there is one.
    pub async fn close_with(self, message: &str) {
        tracing::warn!("{message}");
        drop((self.stdin, self.outputs));
        if let Some(mut writer) = self.last_word.into_inner().unwrap_or_else(PoisonError::into_inner) {
            let write = async {
                writer.write_all(format!("{LAST_WORD}{message}\n").as_bytes()).await?;
                writer.flush().await
            };
            // The shim's log has it, if nobody is reading.
            let _ = tokio::time::timeout(LAST_WORD_TIMEOUT, write).await;
        }
        if let Some(logger) = self.logger {
            logger.finish().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, Mode, mkfifoat};
    use tokio::io::AsyncReadExt;

    use super::*;

    fn fifos(dir: &tempfile::TempDir) -> Paths {
        let [stdin, stdout, stderr] = ["in", "out", "err"].map(|name| {
            let path = dir.path().join(name);
            mkfifoat(CWD, &path, Mode::RWXU).unwrap();
            path.to_str().unwrap().to_owned()
        });
        Paths { stdin, stdout, stderr, terminal: false }
    }

    #[tokio::test]
    async fn stdin_outlasts_a_client_and_ends_when_it_is_closed() {
        let dir = tempfile::tempdir().unwrap();
        let paths = fifos(&dir);
        let (streams, holds) = open(&paths).unwrap();
        for part in ["one", "two"] {
            std::fs::write(&paths.stdin, part).unwrap();
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        holds.close_stdin();
        assert_eq!(streams.stdin.unwrap().length().await, 6);
    }

    #[tokio::test]
    async fn the_last_word_goes_to_stderr_or_to_the_terminal_and_ends_it() {
        for terminal in [false, true] {
            let dir = tempfile::tempdir().unwrap();
            let paths = Paths { terminal, ..fifos(&dir) };
            let mut reader = pipe::OpenOptions::new()
                .open_receiver(if terminal { &paths.stdout } else { &paths.stderr })
                .unwrap();
            let (streams, _holds) = open(&paths).unwrap();
            streams.close_with("gone").await;
            let mut text = String::new();
            reader.read_to_string(&mut text).await.unwrap();
            assert_eq!(text, "tcx: gone\n");
        }
    }

    fn logged_to(uri: String) -> Result<(Streams, Holds)> {
        open(&Paths { stdout: uri.clone(), stderr: uri, ..Paths::default() })
    }

    /// The URI of a logger that is this script.
    fn logger(scheme: &str, script: &str) -> String {
        url::Url::parse_with_params(&format!("{scheme}:///bin/sh"), [("-c", script)]).unwrap().into()
    }

    #[tokio::test]
    async fn a_log_file_is_made_and_then_added_to() {
        let dir = tempfile::tempdir().unwrap();
        for word in ["one", "two"] {
            let (streams, _) = logged_to(format!("file://{}/new/a%20log", dir.path().display())).unwrap();
            streams.close_with(word).await;
        }
        assert_eq!(std::fs::read_to_string(dir.path().join("new/a log")).unwrap(), "tcx: one\ntcx: two\n");
    }

    #[tokio::test]
    async fn a_logger_is_waited_for_and_is_told_to_stop_if_it_lingers() {
        let dir = tempfile::tempdir().unwrap();
        let script = format!(
            "exec >{}/log; trap 'echo stopped; exit' TERM; echo >&5; cat <&4; while :; do sleep 0.1; done",
            dir.path().display()
        );
        let (streams, _) = logged_to(logger("binary-v2", &script)).unwrap();
        streams.close_with("gone").await;
        assert_eq!(std::fs::read_to_string(dir.path().join("log")).unwrap(), "tcx: gone\nstopped\n");
    }

    #[tokio::test]
    async fn a_log_that_cannot_work_is_refused() {
        for (uri, reason) in [
            ("syslog://here".into(), "use file:///PATH or binary:///PATH"),
            ("file://relative/log".into(), "three slashes"),
            ("file:///dev/null/log".into(), "cannot open the log"),
            ("binary:///absent".into(), "cannot run the logger /absent"),
            (logger("binary-v2", "exit"), "ended before it was ready"),
        ] {
            let error = format!("{:#}", logged_to(uri).err().unwrap());
            assert!(error.contains(reason), "{error}");
        }
    }
}

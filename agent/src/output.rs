//! A process's output, on its way to a stream.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tcx_pki::records::{Output, Writer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};

use crate::Process;

const BUFFER: usize = 32 * 1024;
/// The most that a process can leave in a pipe.
const MOST_LEFT: u64 = 1 << 20;
/// What a process has written is there at once; only its children are waited for.
const LINGER: Duration = Duration::from_secs(1);

/// All that `process` wrote to `pipe`, and little of what its children write after its end.
pub(crate) fn until_exit(
    mut pipe: impl AsyncRead + Send + Unpin + 'static,
    process: Arc<dyn Process>,
) -> DuplexStream {
    let (output, mut sink) = tokio::io::duplex(2 * BUFFER);
    tokio::spawn(async move {
        let mut buffer = vec![0; BUFFER];
        // The end is looked for first, so that a child that never pauses cannot hide it.
        while let Some(read) =
            tokio::select! { biased; _ = process.wait() => None, read = pipe.read(&mut buffer) => Some(read) }
        {
            let Ok(length @ 1..) = read else { return Ok(()) };
            sink.write_all(&buffer[..length]).await?;
        }
        // The time spent waiting for a slow reader does not count.
        let (mut rest, mut patience) = (pipe.take(MOST_LEFT), LINGER);
        loop {
            let began = Instant::now();
            let Ok(Ok(length @ 1..)) = tokio::time::timeout(patience, rest.read(&mut buffer)).await else {
                return Ok::<_, std::io::Error>(());
            };
            patience = patience.saturating_sub(began.elapsed());
            sink.write_all(&buffer[..length]).await?;
        }
    });
    output
}

/// Both streams as one of sealed records, from the header to the closing record.
pub(crate) fn seal(
    (mut writer, header): (Writer, String),
    mut stdout: impl AsyncRead + Send + Unpin + 'static,
    mut stderr: impl AsyncRead + Send + Unpin + 'static,
) -> DuplexStream {
    let (sealed, mut lines) = tokio::io::duplex(2 * BUFFER);
    tokio::spawn(async move {
        lines.write_all(header.as_bytes()).await?;
        let (mut out, mut err) = (vec![0; BUFFER], vec![0; BUFFER]);
        let (mut out_open, mut err_open) = (true, true);
        loop {
            let (output, read, buffer, open) = tokio::select! {
                read = stdout.read(&mut out), if out_open => (Output::Stdout, read, &out, &mut out_open),
                read = stderr.read(&mut err), if err_open => (Output::Stderr, read, &err, &mut err_open),
                else => break,
            };
            match read {
                Ok(length @ 1..) => {
                    lines.write_all(writer.write(output, &buffer[..length]).as_bytes()).await?
                }
                // A terminal ends with an error.
                _ => *open = false,
            }
        }
        lines.write_all(writer.close().as_bytes()).await
    });
    sealed
}

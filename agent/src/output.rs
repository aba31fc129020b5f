//! Output that is the owner's.

use tcx_pki::records::{Output, Writer};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, DuplexStream};

const BUFFER: usize = 32 * 1024;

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

//! A container's latest output, from its VM.

use std::io;

use anyhow::{Context, Result, ensure};
use tcx_pki::Code;
use tcx_proto::{
    Message,
    agent::{Open, Output, ProcessId, Stdio, open::History},
};
use tcx_transport::stream::Endpoint;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, duplex};

use crate::console::Console;

const BUFFER: usize = 64 * 1024;
/// Enough for a message of 256 MiB, which is far more than a VM keeps.
const MAX_LENGTH_BYTES: usize = 4;
const HOSTS_LOG: &str = "`docker logs CONTAINER | tcx logs -`, or the same with `kubectl logs`";

pub async fn run(console: &Console, follow: bool) -> Result<()> {
    let id = ProcessId { container: console.container.clone(), process: String::new() };
    let open = Open { id: Some(id), history: Some(History { follow }), ..Open::default() };
    let (messages, writer) = duplex(BUFFER);
    let endpoint = Endpoint::sink(writer);
    let receive = async {
        match console.agent.lane().await?.join(open, &endpoint).await {
            Err(refusal) if refusal.code == Code::Unavailable => Err(refusal)
                .context(format!("the output broke off; the host's log has the rest ({HOSTS_LOG})")),
            ended => Ok(ended?),
        }
    };
    let print = print(BufReader::with_capacity(BUFFER, messages), tokio::io::stdout(), tokio::io::stderr());
    tokio::try_join!(receive, print).map(drop)
}

async fn print(
    mut messages: impl AsyncBufRead + Unpin,
    mut stdout: impl AsyncWrite + Unpin,
    mut stderr: impl AsyncWrite + Unpin,
) -> Result<()> {
    while !messages.fill_buf().await?.is_empty() {
        let output = next(&mut messages).await.context("the VM sent output that cannot be read")?;
        if output.skipped > 0 {
            let notice = format!(
                "tcx: skipped {} bytes that the VM no longer keeps; the host's log has them ({HOSTS_LOG})\n",
                output.skipped
            );
            write(&mut stderr, notice.as_bytes()).await?;
        }
        match output.stdio() {
            Stdio::Stderr => write(&mut stderr, &output.data).await?,
            _ => write(&mut stdout, &output.data).await?,
        }
    }
    Ok(())
}

async fn next(messages: &mut (impl AsyncBufRead + Unpin)) -> Result<Output> {
    let mut length = 0;
    for place in 0.. {
        ensure!(place < MAX_LENGTH_BYTES, "a message is too long");
        let byte = messages.read_u8().await?;
        length |= usize::from(byte & 0x7f) << (7 * place);
        if byte < 0x80 {
            break;
        }
    }
    let mut message = vec![0; length];
    messages.read_exact(&mut message).await?;
    Ok(Output::decode(&message[..])?)
}

async fn write(to: &mut (impl AsyncWrite + Unpin), data: &[u8]) -> io::Result<()> {
    to.write_all(data).await?;
    to.flush().await
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn printed(messages: &[u8]) -> Result<(Vec<u8>, String)> {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        print(messages, &mut stdout, &mut stderr).await?;
        Ok((stdout, String::from_utf8(stderr)?))
    }

    #[tokio::test]
    async fn a_gap_is_told_and_a_cut_or_endless_message_fails() {
        let long = Output { stdio: Stdio::Stdout.into(), data: vec![7; 20_000], skipped: 0 };
        let late = Output { stdio: Stdio::Stderr.into(), data: b"late".into(), skipped: 12 };
        let messages =
            [long.encode_length_delimited_to_vec(), late.encode_length_delimited_to_vec()].concat();
        let (stdout, stderr) = printed(&messages).await.unwrap();
        assert_eq!(stdout, long.data);
        assert!(stderr.starts_with("tcx: skipped 12 bytes") && stderr.ends_with("\nlate"), "{stderr}");
        assert!(printed(&messages[..messages.len() - 1]).await.is_err());
        assert!(format!("{:#}", printed(&[0xff; 12]).await.unwrap_err()).contains("too long"));
    }
}

//! The QEMU Machine Protocol, as far as plugging a disk needs it.

use std::{
    fs::File,
    io::{self, IoSlice},
    mem::MaybeUninit,
    os::fd::AsFd,
    path::Path,
};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use serde_json::{Value, json};
use tcx_pki::Result;
use tcx_transport::{CALL_TIMEOUT, deadline};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest},
    net::UnixStream,
};

use crate::{error::During, socket};

const MAX_LINE: u64 = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    ReadOnly,
    /// Its key is lost with its VM, so there is nothing to flush for.
    Scratch,
    Lasting,
}

/// QEMU serves one of these at a time.
pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    pub async fn connect(path: &Path) -> Result<Self> {
        let mut qmp = Self(BufReader::new(socket::connect(path).await.during("reach QEMU's monitor")?));
        qmp.execute("qmp_capabilities", json!({}), None).await?;
        Ok(qmp)
    }

    /// Plugs `file` in as a LUN of target 0. An error on the host is the guest's error too, and
    /// never pauses it.
    pub async fn plug_disk(&mut self, lun: u32, file: &File, access: Access) -> Result<()> {
        let flags = rustix::fs::fcntl_getfl(file).during("examine a disk")?;
        let added = self.execute("add-fd", json!({}), Some(file)).await?;
        let node = format!("lun{lun}");
        let drive = json!({
            "driver": "file", "node-name": node, "filename": format!("/dev/fdset/{}", added["fdset-id"]),
            "read-only": access == Access::ReadOnly, "locking": "off",
            "cache": { "no-flush": access != Access::Lasting, "direct": flags.contains(rustix::fs::OFlags::DIRECT) },
        });
        self.execute("blockdev-add", drive, None).await?;
        let device = json!({
            "driver": "scsi-hd", "bus": "scsi.0", "scsi-id": 0, "lun": lun, "drive": node,
            "rerror": "report", "werror": "report",
        });
        self.execute("device_add", device, None).await.map(drop)
    }

    async fn execute(&mut self, command: &str, arguments: Value, file: Option<&File>) -> Result<Value> {
        let exchange = async {
            self.send(json!({ "execute": command, "arguments": arguments }).to_string().as_bytes(), file)
                .await?;
            self.answer().await
        };
        deadline(CALL_TIMEOUT, "QEMU's monitor", async {
            exchange.await.during(format_args!("have QEMU do {command}"))
        })
        .await
    }

    async fn send(&mut self, mut bytes: &[u8], file: Option<&File>) -> io::Result<()> {
        let stream = self.0.get_mut();
        if let Some(file) = file {
            let with_rights = || {
                let fds = [file.as_fd()];
                let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
                let mut control = SendAncillaryBuffer::new(&mut space);
                control.push(SendAncillaryMessage::ScmRights(&fds));
                Ok(sendmsg(&*stream, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?)
            };
            let sent = stream.async_io(Interest::WRITABLE, with_rights).await?;
            bytes = &bytes[sent..];
        }
        stream.write_all(bytes).await
    }

    /// The next answer. The greeting and events are passed over.
    async fn answer(&mut self) -> io::Result<Value> {
        loop {
            let mut line = Vec::new();
            if (&mut self.0).take(MAX_LINE).read_until(b'\n', &mut line).await? == 0 {
                return Err(io::Error::other("QEMU has ended"));
            }
            let mut message: Value = serde_json::from_slice(&line)?;
            if let Some(error) = message.get("error") {
                return Err(io::Error::other(error["desc"].as_str().unwrap_or("it gave no reason")));
            }
            if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn answer_to(said: Vec<u8>) -> io::Result<Value> {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        tokio::spawn(async move { theirs.write_all(&said).await });
        Qmp(BufReader::new(ours)).answer().await
    }

    #[tokio::test]
    async fn events_are_skipped_and_errors_keep_their_reason() {
        assert_eq!(
            answer_to(b"{\"QMP\":{}}\r\n{\"event\":\"X\"}\r\n{\"return\":7}\r\n".into()).await.unwrap(),
            json!(7)
        );
        assert_eq!(
            answer_to(b"{\"error\":{\"desc\":\"no bus\"}}\n".into()).await.unwrap_err().to_string(),
            "no bus"
        );
        assert!(answer_to(Vec::new()).await.is_err());
        let endless = format!("{{\"return\":\"{}\"}}\n", "x".repeat(MAX_LINE as usize));
        assert!(answer_to(endless.into()).await.is_err());
    }
}

//! Tap devices, and their frames on a byte stream.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::OpenOptionsExt,
    },
};

use tokio::io::{
    AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, DuplexStream, Interest, unix::AsyncFd,
};

/// The largest MTU, an Ethernet header and a VLAN tag.
const MAX_FRAME: usize = 65535 + 18;
const BUFFER: usize = 128 * 1024;

/// A tap in this thread's network namespace, which lasts as long as it is open. With `offloads`, each frame
/// has a virtio header; without, the kernel gives only whole frames with their checksums.
pub fn create(name: &str, offloads: bool) -> io::Result<OwnedFd> {
    let tun = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun")?;
    let flags =
        libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_TUN_EXCL | if offloads { libc::IFF_VNET_HDR } else { 0 };
    // SAFETY: `ifreq` is plain data, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    if unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(tun.into())
}

/// The tap's frames, each after its length as four big-endian bytes. While the stream is stalled, the
/// kernel drops frames as for any busy link. The tap goes when the stream ends or breaks the format.
pub fn carry(tap: OwnedFd) -> io::Result<DuplexStream> {
    // SAFETY: the `AsyncFd` owns the descriptor, and nothing here replaces or closes it.
    let tap = unsafe { AsyncFd::register_with_interest(File::from(tap), Interest::READABLE) }?;
    let (ours, theirs) = tokio::io::duplex(BUFFER);
    let (reader, writer) = tokio::io::split(ours);
    tokio::spawn(async move {
        tokio::select! { _ = from_tap(&tap, writer) => {}, _ = to_tap(reader, tap.get_ref()) => {} }
    });
    Ok(theirs)
}

async fn from_tap(tap: &AsyncFd<File>, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = vec![0; 4 + MAX_FRAME];
    loop {
        let length = tap.async_io(Interest::READABLE, |mut tap| tap.read(&mut buffer[4..])).await?;
        buffer[..4].copy_from_slice(&(length as u32).to_be_bytes());
        stream.write_all(&buffer[..4 + length]).await?;
    }
}

async fn to_tap(stream: impl AsyncRead + Unpin, mut tap: &File) -> io::Result<()> {
    let (mut stream, mut buffer) = (BufReader::with_capacity(BUFFER, stream), vec![0; MAX_FRAME]);
    loop {
        let length = stream.read_u32().await? as usize;
        let frame = buffer.get_mut(..length).ok_or(io::ErrorKind::InvalidData)?;
        stream.read_exact(frame).await?;
        // A link that is down or full loses it.
        let _ = tap.write(frame);
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::UnixDatagram;

    use super::*;

    #[tokio::test]
    async fn frames_keep_their_bounds_and_an_overlong_one_ends_the_stream() {
        let (tap, kernel) = UnixDatagram::pair().unwrap();
        let mut stream = carry(tap.into_std().unwrap().into()).unwrap();
        let mut buffer = [0; 16];
        stream.write_all(b"\0\0\0\x02ab\0\0\0\x01c").await.unwrap();
        for frame in [&b"ab"[..], b"c"] {
            let length = kernel.recv(&mut buffer).await.unwrap();
            assert_eq!(&buffer[..length], frame);
        }
        kernel.send(b"def").await.unwrap();
        stream.read_exact(&mut buffer[..7]).await.unwrap();
        assert_eq!(&buffer[..7], b"\0\0\0\x03def");

        stream.write_u32(MAX_FRAME as u32 + 1).await.unwrap();
        assert_eq!(stream.read(&mut buffer).await.unwrap(), 0);
    }
}

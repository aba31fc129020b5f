//! DNS messages on a byte stream: each is a [`DnsMessage`] after its length, a big-endian u32.

use std::io;

use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::agent::DnsMessage;

/// Where Docker answers on a user-defined network.
pub const DOCKER_RESOLVER: (std::net::Ipv4Addr, u16) = (std::net::Ipv4Addr::new(127, 0, 0, 11), 53);
pub const LONGEST: usize = u16::MAX as usize;

impl DnsMessage {
    pub async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let length = from.read_u32().await? as usize;
        if length > LONGEST + 32 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mut bytes = vec![0; length];
        from.read_exact(&mut bytes).await?;
        Ok(Self::decode(&bytes[..])?)
    }

    pub async fn write(&self, to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let length = u32::try_from(self.encoded_len()).map_err(io::Error::other)?;
        to.write_all(&[&length.to_be_bytes(), &self.encode_to_vec()[..]].concat()).await
    }
}

/// One message, as DNS frames it on TCP.
pub async fn read_tcp(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; from.read_u16().await?.into()];
    from.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_tcp(to: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    to.write_all(&[&length.to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_longest_message_passes_and_a_longer_is_refused_unread() {
        let mut wire = Vec::new();
        let longest = DnsMessage { number: u64::MAX, over_tcp: true, message: vec![7; LONGEST] };
        longest.write(&mut wire).await.unwrap();
        assert_eq!(DnsMessage::read(&mut &wire[..]).await.unwrap(), longest);
        let endless = DnsMessage::read(&mut &u32::MAX.to_be_bytes()[..]).await;
        assert_eq!(endless.unwrap_err().kind(), io::ErrorKind::InvalidData);
    }
}

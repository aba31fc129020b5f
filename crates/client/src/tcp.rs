//! Connecting to a name that may have several addresses, such as a service's replicas.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tcx_pki::{Result, refusal};
use tcx_transport::deadline;
use tokio::net::{TcpStream, lookup_host};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an address may be silent before the next is tried beside it.
const STAGGER: Duration = Duration::from_millis(250);

/// `who` names the peer.
pub async fn tcp(who: &str, address: &str) -> Result<TcpStream> {
    let connect = async {
        let io = async { first_of(lookup_host(address).await?).await }.await;
        io.and_then(|io| io.set_nodelay(true).map(|()| io)).map_err(|e| {
            refusal!(Unavailable, "cannot reach {who} at {address}: {e}; check that it is running")
        })
    };
    deadline(CONNECT_TIMEOUT, &format!("{who} at {address}"), connect).await
}

async fn first_of(mut addresses: impl Iterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let (mut tries, mut failure) = (FuturesUnordered::new(), io::Error::other("the name has no address"));
    loop {
        tries.extend(addresses.next().map(TcpStream::connect));
        match tokio::time::timeout(STAGGER, tries.next()).await {
            Ok(Some(Ok(io))) => return Ok(io),
            Ok(Some(Err(error))) => failure = error,
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn an_address_that_refuses_or_is_silent_is_passed_over() {
        let [refusing, silent] = [(); 2].map(|()| TcpSocket::new_v4().unwrap());
        [&refusing, &silent].iter().for_each(|socket| socket.bind("127.0.0.1:0".parse().unwrap()).unwrap());
        // Once its backlog is full, a listener drops what comes.
        let silent = silent.listen(0).unwrap();
        let _waiting = TcpStream::connect(silent.local_addr().unwrap()).await.unwrap();
        let good = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let all = [refusing.local_addr(), silent.local_addr(), good.local_addr()].map(Result::unwrap);
        assert_eq!(first_of(all.into_iter()).await.unwrap().peer_addr().unwrap(), all[2]);
        assert_eq!(
            first_of(all.into_iter().take(1)).await.unwrap_err().kind(),
            io::ErrorKind::ConnectionRefused
        );
    }
}

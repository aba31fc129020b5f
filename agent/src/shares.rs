//! The connections by which the guest's kernel reaches the host's files.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::{Mutex, PoisonError},
};

use tcx_pki::{Name, Result, refusal};
use tcx_policy::Allowed;
use tcx_transport::stream::Endpoint;

/// By container and path, both of which the grant names. The mount or the stream may come first.
#[derive(Default)]
pub(crate) struct Shares(Mutex<BTreeMap<(Name, String), Connection>>);

struct Connection {
    stream: Endpoint,
    kernels_end: Option<OwnedFd>,
}

impl Shares {
    pub fn stream(&self, _: Allowed, container: &Name, path: &str) -> Result<Endpoint> {
        self.with(container, path, |connection| connection.stream.clone())
    }

    pub fn kernels_end(&self, container: &Name, path: &str) -> Result<OwnedFd> {
        self.with(container, path, |connection| connection.kernels_end.take())?.ok_or_else(|| {
            refusal!(OutOfOrder, "the host's files were mounted once already; start another VM")
        })
    }

    fn with<T>(&self, container: &Name, path: &str, work: impl FnOnce(&mut Connection) -> T) -> Result<T> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(work(match all.entry((container.clone(), path.into())) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(
                connect().map_err(|e| refusal!(GuestFailed, "the guest could not make a socket: {e}"))?,
            ),
        }))
    }
}

fn connect() -> io::Result<Connection> {
    let (ours, kernels) = UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    let (reader, writer) = tokio::net::UnixStream::from_std(ours)?.into_split();
    Ok(Connection { stream: Endpoint::new(reader, writer), kernels_end: Some(kernels.into()) })
}

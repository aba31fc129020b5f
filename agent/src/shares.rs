//! The connections by which the guest's kernel reaches the host's files.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::{Mutex, PoisonError},
};

use tcx_pki::{Result, refusal};
use tcx_policy::Allowed;
use tcx_transport::stream::Endpoint;

/// By user and path. The mount or the stream may come first.
#[derive(Default)]
pub(crate) struct Shares(Mutex<BTreeMap<(User, String), Connection>>);

/// A container's name in the grant, and in a pod, the id of one run of it.
pub(crate) type User = (String, String);

struct Connection {
    stream: Endpoint,
    kernels_end: Option<OwnedFd>,
}

impl Shares {
    pub fn stream(&self, _: Allowed, container: &User, path: &str) -> Result<Endpoint> {
        self.with(container, path, |connection| connection.stream.clone())
    }

    pub fn kernels_end(&self, container: &User, path: &str) -> Result<OwnedFd> {
        self.with(container, path, |connection| connection.kernels_end.take())?.ok_or_else(|| {
            refusal!(OutOfOrder, "the host's files were mounted once already; start another VM")
        })
    }

    pub fn forget(&self, container: &User) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).retain(|(user, _), _| user != container);
    }

    fn with<T>(&self, container: &User, path: &str, work: impl FnOnce(&mut Connection) -> T) -> Result<T> {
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

//! The connections by which the guest's kernel reaches the host's files.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::{Mutex, PoisonError},
    time::Instant,
};

use tcx_pki::{Result, refusal};
use tcx_policy::Allowed;
use tcx_transport::stream::Endpoint;

/// Of one name's runs at one path. A run whose creation was refused leaves its connection behind.
const MAX_UNMOUNTED: usize = 8;

/// By user and path. The mount or the stream may come first.
#[derive(Default)]
pub(crate) struct Shares(Mutex<BTreeMap<(User, String), Connection>>);

/// A container's name in the grant, and in a pod, the id of one run of it.
pub(crate) type User = (String, String);

struct Connection {
    made: Instant,
    stream: Endpoint,
    kernels_end: Option<OwnedFd>,
}

impl Shares {
    pub fn stream(&self, _: Allowed, container: &User, path: &str) -> Result<Endpoint> {
        if !container.1.is_empty() {
            crate::sandbox::check_id(&container.1)?;
        }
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
        let key = (container.clone(), path.to_owned());
        let unmounted = all.iter().filter(|(((name, _), at), connection)| {
            *name == container.0 && at == path && connection.kernels_end.is_some()
        });
        if !all.contains_key(&key)
            && unmounted.clone().count() >= MAX_UNMOUNTED
            && let Some(oldest) =
                unmounted.min_by_key(|(_, connection)| connection.made).map(|(key, _)| key.clone())
        {
            all.remove(&oldest);
        }
        Ok(work(match all.entry(key) {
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
    Ok(Connection {
        made: Instant::now(),
        stream: Endpoint::new(reader, writer),
        kernels_end: Some(kernels.into()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn connections_that_nothing_mounts_do_not_pile_up() {
        let (shares, run) = (Shares::default(), |number: usize| ("app".to_owned(), number.to_string()));
        let _mounted = shares.kernels_end(&run(0), "/s").unwrap();
        (1..100).for_each(|number| shares.with(&run(number), "/s", |_| ()).unwrap());
        let all = shares.0.lock().unwrap();
        assert_eq!(all.len(), 1 + MAX_UNMOUNTED);
        assert!([0, 99].into_iter().all(|number| all.contains_key(&(run(number), "/s".into()))));
    }
}

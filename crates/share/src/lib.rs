//! Serves one host directory or file to a guest's v9fs client, over 9P2000.L.
//!
//! The server is our own because crosvm's `p9` crate refuses symlinks and FIFOs, has no read-only
//! mode and does not give new files to their maker. Its wire types are private, and hold only
//! names that are UTF-8.
//!
//! The guest checks its users' permissions (`access=client`). The server runs as root and trusts
//! the guest with what is in the share, and with nothing else:
//!
//! | Promise | Kept in |
//! | --- | --- |
//! | A name is one path component | `name` |
//! | No symlink is followed; only files and directories are opened | `node` |
//! | A directory that has left the share is out of reach, as are `/proc` and its like | `tree` |
//! | No device, and no setuid or setgid file, is made or changed | `create`, `attributes` |
//! | A read-only share does not change | `session` |
//! | Messages, fids, descriptors and locks are bounded | `connection`, `fids`, `descriptor`, `locks` |
//!
//! As on a bind mount, a file that the guest already holds stays usable wherever it is moved.
#![deny(unsafe_code)]

mod attributes;
mod connection;
mod create;
mod descriptor;
mod fids;
mod handle;
mod locks;
mod name;
mod node;
mod qid;
mod range_lock;
mod reply;
mod request;
mod session;
mod tree;

use std::{
    io,
    path::Path,
    sync::{Mutex, MutexGuard, PoisonError},
};

use tokio::io::{AsyncRead, AsyncWrite};

pub use connection::MAX_MESSAGE;
pub use descriptor::WANTED_NOFILE;

/// A directory or a regular file, ready to be served.
pub struct Share {
    tree: tree::Tree,
    read_only: bool,
}

impl Share {
    /// Symlinks in `path` itself are followed, here and never again.
    pub fn open(path: &Path, read_only: bool) -> io::Result<Self> {
        let tree = tree::Tree::open(path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot share {}: {error}", path.display()))
        })?;
        Ok(Self { tree, read_only })
    }

    /// Answers the guest until the connection ends, then closes every file and frees every lock.
    pub async fn serve(self, io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) {
        connection::serve(session::Session::new(self.tree, self.read_only), io).await;
    }
}

/// An error is the number that the guest's system call will return.
type Result<T> = rustix::io::Result<T>;

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

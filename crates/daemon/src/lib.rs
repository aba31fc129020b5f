//! What the Deploy Service and the Host Service share. `docs/operating.md` describes it.
#![forbid(unsafe_code)]

pub mod config;
mod log;
pub mod metrics;
pub mod monitor;

pub use log::Log;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The usual limit, 1024, is less than a daemon's connections.
pub fn allow_many_files() -> tcx_pki::Result<()> {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })
        .map_err(|e| tcx_pki::refusal!(Internal, "cannot raise the limit on open files: {e}"))
}

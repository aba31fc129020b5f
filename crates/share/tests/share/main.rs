//! The server, as a guest sees it.
#![allow(clippy::unwrap_used, reason = "the tests' support code fails as they do")]

mod bounds;
mod client;
mod confinement;
mod files;
mod locks;
mod mounts;
mod privilege;
mod random;

//! What an owner does, for the shim and the CLI.
#![forbid(unsafe_code)]

mod agent;
pub mod attest;
mod deploy;
mod enrol;
mod grants;
pub mod host;
mod identity;
mod one_off;

pub use agent::Agent;
pub use deploy::Deploy;
pub use grants::{GrantRecord, SealedImage};
pub use host::Route;
pub use identity::{HostIdentity, Identity};
pub use one_off::{Brought, OneOff};

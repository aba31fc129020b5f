//! What an owner does, for the shim and the CLI.
#![forbid(unsafe_code)]

mod agent;
pub mod attest;
mod deploy;
mod enrol;
pub mod export;
mod grants;
pub mod host;
mod identity;
pub mod kubectl;
mod laps;
mod login;
mod one_off;
pub mod outside;
mod oversight;
mod pod_route;
pub mod remote;
mod secrets;
mod tcp;
mod volumes;

pub use agent::{Agent, Lane, Opened};
pub use deploy::Deploy;
pub use grants::{GrantRecord, SealedImage};
pub use host::Route;
pub use identity::{HostIdentity, Identity};
pub use laps::Laps;
pub use login::Login;
pub use one_off::{Brought, OneOff, OwnImage};
pub use pod_route::PodRoute;
pub use tcp::tcp;

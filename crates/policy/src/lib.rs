//! Grants, the allow-or-refuse decision and the OCI spec builder.
#![forbid(unsafe_code)]

pub mod capabilities;
mod decide;
mod grant;
mod hosts;
mod request;
pub mod signals;
mod spec;
mod tmpfs;
mod ulimit;
mod user;

pub use decide::{Action, Allowed, Bound, Caller, decide};
pub use grant::{ContainerGrant, Grant, Logs, Policy, Terms, check_id_prefix};
pub use hosts::with_own_localhost;
pub use request::{ContainerRequest, is_host_name};
pub use spec::{Layout, Plan, SANDBOX_FILES};
pub use tmpfs::Tmpfs;
pub use ulimit::Ulimit;
pub use user::User;

//! Grants, the allow-or-refuse decision and the OCI spec builder.
#![forbid(unsafe_code)]

pub mod capabilities;
mod decide;
mod grant;
mod hosts;
mod names;
pub mod network;
pub mod pod;
mod request;
pub mod secrets;
mod share;
pub mod signals;
mod spec;
mod tmpfs;
mod ulimit;
mod user;
pub mod volumes;

pub use decide::{Action, Allowed, Bound, Caller, decide};
pub use grant::{ContainerGrant, Grant, Logs, Policy, Terms, check_id_prefix};
pub use hosts::with_own_localhost;
pub use names::{check_mount_point, is_host_name, is_plain_name};
pub use request::{ContainerRequest, DEFAULT_PATH};
pub use share::Share;
pub use spec::{INIT_PATH, Layout, Plan, SANDBOX_FILES, SANDBOX_SOCKETS, pid_holder_spec};
pub use tmpfs::Tmpfs;
pub use ulimit::Ulimit;
pub use user::User;

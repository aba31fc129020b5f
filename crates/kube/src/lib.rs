//! From Kubernetes YAML to grants' terms, and back to YAML that names them. It does no I/O.
//!
//! ```text
//! Input::parse ─► Input::images ─► Input::review ─► Workload::grant ─► Input::rewrite
//! ```
//!
//! The caller looks the images up before the review, and converts the public ones after it.
#![forbid(unsafe_code)]

mod allow;
mod check;
mod field;
mod import;
mod input;
mod note;
mod object;
mod pod;
mod workload;
mod yaml;

pub use allow::Allow;
pub use check::Granted;
pub use import::Imported;
pub use input::{Input, Review};
pub use note::{Note, Place};
pub use workload::{Change, Pinned, Workload};

//! Fetching and keeping what AMD and Intel say of their processors.
//!
//! All of it is signed by them and checked by the verifier, so the untrusted host does this work,
//! and a guest needs no network.
#![forbid(unsafe_code)]

mod bundle;
mod cache;
mod need;
mod vendors;

pub use bundle::{Bundle, Item};
pub use cache::Cache;
pub use need::Need;
pub use vendors::{Failure, Vendors};

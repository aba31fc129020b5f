//! What a host's hardware can do, and the guest images that are installed for it.
#![forbid(unsafe_code)]

pub mod cgroup;
mod doctor;
mod machine;
mod quote_service;
pub mod release;

pub use doctor::{Finding, State, Tools};
pub use machine::{Cpu, Machine};
pub use quote_service::QuoteService;

//! Roles, certificates, signed envelopes and secret types.
//!
//! Nothing here does I/O or reads a clock: callers pass the time that they trust.
#![forbid(unsafe_code)]

mod boxed;
mod certificate;
mod credential;
mod delivery;
mod digest;
mod domain;
pub mod encoding;
mod envelope;
mod key;
mod name;
pub mod records;
mod refusal;
mod remembered;
mod role;
mod scope;
mod secret;
pub mod served;
pub mod statements;
mod time;
mod token;
pub mod volume;
pub mod warrants;
mod workload;

pub use boxed::{BoxKey, BoxPublic};
pub use credential::{Credential, Validity};
pub use delivery::{DeliveryNote, Order};
pub use digest::Digest;
pub use domain::{Chain, Domain, Peer};
pub use envelope::{Document, Envelope, Verified};
pub use key::{GuestKey, PublicKey, SigningKey};
pub use name::Name;
pub use refusal::{Code, Refusal, Result};
pub use role::{Role, Subject};
pub use scope::{Power, Scope};
pub use secret::{Secret, random};
pub use time::Time;
pub use token::Token;
pub use workload::{Registration, Workload};

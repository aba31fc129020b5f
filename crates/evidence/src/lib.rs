//! Verification and measurement of attestation evidence.
//!
//! [`References::verify`] is the one verifier. It yields an [`Attested`], which nothing else
//! can make, and which every later step of a key's release takes as its argument.
#![forbid(unsafe_code)]

mod binding;
mod measure;
mod references;
pub mod snp;
mod verify;

pub use binding::{Purpose, host_data};
pub use measure::{MAX_VCPUS, Measurement, launch_digest, launch_digests};
pub use references::{GuestRole, Platform, Reference, References};
pub use verify::{Attestation, Attested, Evidence, Expected, Format};

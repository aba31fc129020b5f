//! Verification and measurement of attestation evidence.
//!
//! ```text
//! Evidence ─ Acceptance::appraise ─► Appraisal ─ References::verify ─► Attested
//!            is it genuine, and is                is it our guest, in our
//!            the platform good enough?            domain, for this purpose?
//! ```
//!
//! Nothing else can make an [`Attested`], and every later step of a key's release takes one.
#![forbid(unsafe_code)]

mod acceptance;
mod appraisal;
mod binding;
mod evidence;
pub mod input;
pub mod measure;
mod references;
mod served;
pub mod snp;
mod statement;
pub mod tdx;
mod verify;

pub use acceptance::Acceptance;
pub use appraisal::{Appraisal, Check, Chip, Claims, Outcome};
pub use binding::{Purpose, host_data};
pub use evidence::{Evidence, Format};
pub use measure::{MAX_VCPUS, Measurement};
pub use references::{GuestRole, Platform, Reference, References};
pub use served::{Challenge, Served};
pub use statement::{Stated, Statement};
pub use verify::{Attestation, Attested, Expected};

//! What a report's two free fields commit to.

use ring::digest::{Context, SHA512};
use tcx_pki::{Digest, GuestKey};

/// Why evidence was made. Evidence for one purpose never passes for another.
#[derive(Clone, Copy, Debug)]
pub enum Purpose<'a> {
    /// To get a certificate, in the TLS session with this binding.
    Certify { session: &'a [u8; 32] },
    /// To be bound to the grant that this encoded selector chooses.
    Bind { nonce: &'a [u8; 32], selector: &'a [u8] },
    /// To answer a caller's challenge, on what the VM is bound to and runs.
    Prove { nonce: &'a [u8], session: &'a [u8; 32], receipt: &'a [u8], images: &'a [Digest] },
    /// To vouch for an application's own data, with the same.
    Application { data: &'a [u8; 64], receipt: &'a [u8], images: &'a [Digest] },
    /// To answer anyone's challenge, in a TLS session that the agent has ended with the key `served`.
    Serve { nonce: &'a [u8; 32], session: &'a [u8; 32], served: &'a Digest },
}

impl Purpose<'_> {
    /// SHA-512 of a label, the keys and the purpose's fields, each after its length.
    pub fn report_data(&self, key: &GuestKey) -> [u8; 64] {
        let (label, fields): (&str, Vec<&[u8]>) = match *self {
            Self::Certify { session } => ("tcx v1 certify", vec![session]),
            Self::Bind { nonce, selector } => ("tcx v1 bind", vec![nonce, selector]),
            Self::Prove { nonce, session, receipt, images } => (
                "tcx v1 prove",
                [nonce, session, receipt].into_iter().chain(images.iter().map(|id| &id.0[..])).collect(),
            ),
            Self::Application { data, receipt, images } => (
                "tcx v1 application",
                [data, receipt].into_iter().chain(images.iter().map(|id| &id.0[..])).collect(),
            ),
            Self::Serve { nonce, session, served } => ("tcx v1 serve", vec![nonce, session, &served.0]),
        };
        let mut hash = Context::new(&SHA512);
        for part in [label.as_bytes(), &key.signing.0, &key.encryption.0].into_iter().chain(fields) {
            hash.update(&(part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        let mut data = [0; 64];
        data.copy_from_slice(hash.finish().as_ref());
        data
    }
}

/// The launch data of a guest of `domain`: its id, or, for a guest that will accept only
/// `grant`, a digest of both.
pub fn host_data(domain: Digest, grant: Option<Digest>) -> [u8; 32] {
    match grant {
        None => domain.0,
        Some(grant) => Digest::of(&[&b"tcx v1 launch\0"[..], &domain.0, &grant.0].concat()).0,
    }
}

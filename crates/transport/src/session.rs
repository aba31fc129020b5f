//! What TLS established about a connection.

use tcx_pki::{Peer, Result, Role, refusal, require};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Session {
    /// The other side, if it showed a certificate.
    pub peer: Option<Peer>,
    /// A value that only the two ends of this connection have (RFC 9266).
    pub binding: [u8; 32],
}

impl Session {
    /// The session that carried `request`.
    pub fn of<T>(request: &tonic::Request<T>) -> Result<Self> {
        request.extensions().get().cloned().ok_or_else(|| refusal!(Unauthenticated, "this call needs TLS"))
    }

    pub fn require(&self, role: Role) -> Result<&Peer> {
        let peer = self.peer.as_ref().ok_or_else(|| {
            refusal!(Unauthenticated, "this call needs the certificate of {role}; enrol first")
        })?;
        require!(
            peer.subject.role == role,
            WrongRole,
            "the certificate of {} cannot be used as that of {role}",
            peer.subject.role
        );
        Ok(peer)
    }
}

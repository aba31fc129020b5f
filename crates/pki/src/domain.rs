//! A domain's root certificate, and the check of a chain against it.

use std::sync::Arc;

use base64::{Engine, engine::general_purpose::STANDARD};

use crate::{
    Digest, PublicKey, Result, Role, Scope, Subject, Time, Validity, certificate::Certificate, refusal,
    require,
};

/// DER certificates, from the subject's own up to, but not including, the root.
pub type Chain = Vec<Vec<u8>>;

/// The common name of such a domain's root.
pub(crate) const ON_ONE_MACHINE: &str = "tcx domain on one machine";

/// The trust anchor. Its id is the digest of its certificate.
#[derive(Clone, Debug)]
pub struct Domain {
    root: Arc<[u8]>,
    id: Digest,
}

/// The holder of a verified chain. Only [`Domain`] makes one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    pub subject: Subject,
    pub key: PublicKey,
    /// When every certificate of the chain is valid.
    pub validity: Validity,
    /// Who issued the certificate, unless the root did.
    pub issuer: Option<Box<Peer>>,
    /// Set for an owner's limited credential.
    pub scope: Option<Scope>,
}

impl Domain {
    pub fn from_der(root: &[u8]) -> Result<Self> {
        let certificate = Certificate::parse(root)?;
        require!(
            certificate.is_signed_by(&certificate),
            BadCertificate,
            "the domain's root is not a self-signed CA certificate"
        );
        Ok(Self { root: root.into(), id: Digest::of(root) })
    }

    pub fn der(&self) -> &[u8] {
        &self.root
    }

    /// The root, as TLS clients take an authority.
    pub fn pem(&self) -> String {
        let lines: String = self.root.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    }

    pub fn id(&self) -> Digest {
        self.id
    }

    /// Whether its Deploy Service runs on its host, from which nothing is then hidden.
    pub fn is_on_one_machine(&self) -> bool {
        Certificate::parse(&self.root).is_ok_and(|root| root.is_named(ON_ONE_MACHINE))
    }

    /// What every verdict in such a domain says.
    pub const NOT_HIDDEN: &str = "This domain runs on one machine: nothing is hidden from this host.";

    /// Whether `key` is the root's.
    pub fn has_key(&self, key: PublicKey) -> bool {
        Certificate::parse(&self.root).and_then(|root| root.key()) == Ok(key)
    }

    /// Checks that `chain` is this domain's, for `role`, and valid at `now`.
    pub fn verify(&self, chain: &[Vec<u8>], role: Role, now: Time) -> Result<Peer> {
        let peer = self.verify_undated(chain, role)?;
        peer.valid_at(now)?;
        Ok(peer)
    }

    /// The role that `chain` claims, unverified.
    pub fn claimed_role(chain: &[Vec<u8>]) -> Result<Role> {
        let leaf = chain.first().ok_or_else(|| refusal!(Unauthenticated, "no certificate was shown"))?;
        Ok(Certificate::parse(leaf)?.identity()?.1.role)
    }

    /// Checks all but the dates: for what was signed long ago, and for signed time itself.
    pub fn verify_undated(&self, chain: &[Vec<u8>], role: Role) -> Result<Peer> {
        let (leaf, rest) = chain
            .split_first()
            .ok_or_else(|| refusal!(BadCertificate, "the certificate of {role} is missing"))?;
        let certificate = Certificate::parse(leaf)?;
        let (domain, subject, scope) = certificate.identity()?;
        require!(
            domain == self.id,
            WrongDomain,
            "the certificate belongs to domain {}, not to domain {}; enrol in this one",
            domain.short(),
            self.id.short()
        );
        require!(
            subject.role == role,
            WrongRole,
            "the certificate of {} cannot be used as that of {role}",
            subject.role
        );

        let (issuer, issuer_der) = match (role.issuer(), rest) {
            (Some(Role::Root), []) => (None, self.der()),
            (Some(above), [der, ..]) if above != Role::Root => {
                (Some(Box::new(self.verify_undated(rest, above)?)), &der[..])
            }
            _ => return Err(refusal!(BadCertificate, "the chain of {role} has the wrong length")),
        };
        require!(
            certificate.is_signed_by(&Certificate::parse(issuer_der)?),
            BadCertificate,
            "the certificate of {role} was not signed by its issuer"
        );

        let mut validity = certificate.validity();
        if let Some(issuer) = &issuer {
            validity.from = validity.from.max(issuer.validity.from);
            validity.until = validity.until.min(issuer.validity.until);
        }
        Ok(Peer { subject, key: certificate.key()?, validity, issuer, scope })
    }
}

impl Peer {
    /// The one in its chain whom the root certified.
    pub fn top(&self) -> &Self {
        self.issuer.as_deref().map_or(self, Self::top)
    }

    pub fn valid_at(&self, now: Time) -> Result<()> {
        let Validity { from, until } = self.validity;
        require!(
            (from..=until).contains(&now),
            ExpiredCertificate,
            "the certificate of {} is valid from {from} to {until}, and it is {now}; renew it, or correct the clock",
            self.subject.role
        );
        Ok(())
    }
}

//! The fields of an X.509 certificate that tcx reads.

use x509_parser::{oid_registry::OID_SIG_ED25519, prelude::*};

use crate::{
    Digest, PublicKey, Result, Scope, Subject, Time, Validity, encoding::fixed, refusal, remembered, require,
};

pub(crate) struct Certificate<'a>(X509Certificate<'a>);

impl<'a> Certificate<'a> {
    pub fn parse(der: &'a [u8]) -> Result<Self> {
        match X509Certificate::from_der(der) {
            Ok(([], parsed)) => Ok(Self(parsed)),
            _ => Err(refusal!(BadCertificate, "a certificate is not valid DER")),
        }
    }

    pub fn key(&self) -> Result<PublicKey> {
        let info = self.0.public_key();
        require!(
            info.algorithm.algorithm == OID_SIG_ED25519,
            BadCertificate,
            "a certificate's key is not Ed25519"
        );
        fixed(&info.subject_public_key.data, "a certificate's key").map(PublicKey)
    }

    /// The digest of its SubjectPublicKeyInfo, of any algorithm.
    pub fn key_info(&self) -> Digest {
        Digest::of(self.0.public_key().raw)
    }

    /// The domain, the subject, and the scope of an owner's credential.
    pub fn identity(&self) -> Result<(Digest, Subject, Option<Scope>)> {
        let names = self.0.subject_alternative_name().ok().flatten();
        match names.as_ref().map(|names| &names.value.general_names[..]) {
            Some([GeneralName::URI(uri)]) => {
                let (uri, scope) = Scope::split(uri)?;
                Subject::parse(uri).map(|(domain, subject)| (domain, subject, scope))
            }
            _ => Err(refusal!(BadCertificate, "a certificate does not name exactly one tcx identity")),
        }
    }

    pub fn is_named(&self, common_name: &str) -> bool {
        self.0.subject().iter_common_name().any(|name| name.as_str() == Ok(common_name))
    }

    pub fn validity(&self) -> Validity {
        let time = |at: ASN1Time| Time(at.timestamp().try_into().unwrap_or(0));
        Validity { from: time(self.0.validity().not_before), until: time(self.0.validity().not_after) }
    }

    pub fn is_signed_by(&self, issuer: &Certificate<'_>) -> bool {
        let (signed, signature) = (self.0.tbs_certificate.as_ref(), &self.0.signature_value.data);
        issuer.0.is_ca()
            && self.0.signature_algorithm.algorithm == OID_SIG_ED25519
            && issuer.key().is_ok_and(|key| remembered::is_good(&key, signed, signature))
    }
}

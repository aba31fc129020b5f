//! A key with its certificates, and the issuing of more.

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyUsagePurpose, PublicKeyData, SanType,
};

use crate::{
    Chain, Domain, PublicKey, Refusal, Result, Role, Scope, SigningKey, Subject, Time,
    domain::ON_ONE_MACHINE, refusal,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub from: Time,
    pub until: Time,
}

/// All that a party needs to prove who it is. The root's own chain is empty.
#[derive(Clone)]
pub struct Credential {
    pub domain: Domain,
    pub key: SigningKey,
    pub chain: Chain,
}

impl Credential {
    /// Founds a domain.
    pub fn new_root(validity: Validity) -> Result<Self> {
        Self::root_named("tcx domain", validity)
    }

    /// Founds a domain whose Deploy Service runs on its host. Its root says so, for good.
    pub fn new_root_on_one_machine(validity: Validity) -> Result<Self> {
        Self::root_named(ON_ONE_MACHINE, validity)
    }

    fn root_named(name: &str, validity: Validity) -> Result<Self> {
        let key = SigningKey::generate();
        let root = parameters(Role::Root, name, validity).self_signed(&key).map_err(failed)?;
        Ok(Self { domain: Domain::from_der(root.der())?, key, chain: Chain::new() })
    }

    /// Certifies `key` as `subject`'s, and returns its whole chain.
    pub fn issue(&self, subject: &Subject, key: PublicKey, validity: Validity) -> Result<Chain> {
        self.issue_within(subject, None, key, validity)
    }

    /// The same, for an owner's credential if there is a `scope`.
    pub fn issue_within(
        &self,
        subject: &Subject,
        scope: Option<&Scope>,
        key: PublicKey,
        validity: Validity,
    ) -> Result<Chain> {
        let uri = subject.uri(self.domain.id()) + &scope.map(Scope::path).unwrap_or_default();
        let common_name = format!("tcx {} {}", subject.role.label(), key.id().short());
        let mut parameters = parameters(subject.role, &common_name, validity);
        parameters.subject_alt_names = vec![SanType::URI(uri.try_into().map_err(failed)?)];
        self.certify(parameters, &key)
    }

    pub(crate) fn certify(
        &self,
        mut parameters: CertificateParams,
        key: &impl PublicKeyData,
    ) -> Result<Chain> {
        parameters.serial_number = Some(crate::random::<16>().to_vec().into());

        let own = self.chain.first().map_or(self.domain.der(), Vec::as_slice);
        let issuer = Issuer::from_ca_cert_der(&own.into(), &self.key).map_err(failed)?;
        let certificate = parameters.signed_by(key, &issuer).map_err(failed)?;
        Ok([certificate.der().to_vec()].into_iter().chain(self.chain.clone()).collect())
    }

    /// Makes a key and certifies it.
    pub fn delegate(&self, subject: &Subject, validity: Validity) -> Result<Self> {
        let key = SigningKey::generate();
        Ok(Self { chain: self.issue(subject, key.public(), validity)?, domain: self.domain.clone(), key })
    }
}

pub(crate) fn parameters(role: Role, common_name: &str, validity: Validity) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = validity.from.calendar();
    parameters.not_after = validity.until.calendar();
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    match role.path_length() {
        Some(length) => {
            parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(length));
            parameters.key_usages.push(KeyUsagePurpose::KeyCertSign);
        }
        None => {
            parameters.is_ca = IsCa::ExplicitNoCa;
            parameters.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        }
    }
    parameters
}

pub(crate) fn failed(error: rcgen::Error) -> Refusal {
    refusal!(Internal, "cannot issue a certificate: {error}")
}

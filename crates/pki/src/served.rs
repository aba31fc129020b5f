//! Certificates for the ports at which an agent ends anyone's TLS. Their keys are P-256, which public
//! authorities and browsers take. They name no tcx identity, so they pass in no role.

use rcgen::{
    CertificateParams, CertificateSigningRequestParams, CustomExtension, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, KeyPair, PKCS_ECDSA_P256_SHA256, PublicKeyData,
};
use zeroize::Zeroizing;

use crate::{
    Chain, Credential, Digest, Name, Result, Role, Validity,
    certificate::Certificate,
    credential::{failed, parameters},
    refusal,
};

pub struct ServedKey(KeyPair);

impl ServedKey {
    pub fn generate() -> Result<Self> {
        KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map(Self).map_err(failed)
    }

    /// The digest of its SubjectPublicKeyInfo, as in a pin.
    pub fn id(&self) -> Digest {
        Digest::of(&self.0.subject_public_key_info())
    }

    pub fn pkcs8(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new(self.0.serialize_der())
    }

    /// A certificate request, in DER.
    pub fn request(&self, names: Vec<String>) -> Result<Vec<u8>> {
        Ok(naming(names)?.serialize_request(&self.0).map_err(failed)?.der().to_vec())
    }

    /// The answer to a TLS-ALPN-01 challenge (RFC 8737).
    pub fn challenge(&self, name: &str, digest: Digest) -> Result<Vec<u8>> {
        let mut parameters = naming(vec![name.into()])?;
        parameters.custom_extensions = vec![CustomExtension::new_acme_identifier(&digest.0)];
        Ok(parameters.self_signed(&self.0).map_err(failed)?.der().to_vec())
    }
}

/// A certificate's key, as [`ServedKey::id`] gives it, and its dates. Nothing is verified.
pub fn describe(certificate: &[u8]) -> Result<(Digest, Validity)> {
    Certificate::parse(certificate).map(|parsed| (parsed.key_info(), parsed.validity()))
}

impl Credential {
    /// Certifies the key of `request` for `names`. Whatever else it asks for is ignored.
    pub fn issue_served(
        &self,
        request: &[u8],
        (owner, names): (&Name, Vec<String>),
        validity: Validity,
    ) -> Result<Chain> {
        let request = CertificateSigningRequestParams::from_der(&request.into())
            .map_err(|e| refusal!(Malformed, "the certificate request is not valid: {e}"))?;
        let mut parameters = parameters(Role::Vm, "tcx served port", validity);
        parameters.distinguished_name.push(DnType::OrganizationName, owner.as_str());
        parameters.subject_alt_names = naming(names)?.subject_alt_names;
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        self.certify(parameters, &request.public_key)
    }
}

fn naming(names: Vec<String>) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names).map_err(failed)?;
    parameters.distinguished_name = DistinguishedName::new();
    Ok(parameters)
}

//! The simulator's stand-ins for AMD's ARK, ASK and VCEK.

use rcgen::{
    BasicConstraints, CertificateParams, CustomExtension, DnType, IsCa, Issuer, KeyPair,
    PKCS_ECDSA_P384_SHA384, PublicKeyData,
};
use tcx_evidence::snp::HARDWARE_ID_OID;
use tcx_pki::{Digest, Secret, SigningKey};

/// The digest of the root's key, as a domain's reference values name it.
pub fn root() -> Digest {
    Digest::of(&public_key_for("ARK").subject_public_key_info())
}

/// A new key for `chip` as PKCS#8, and the VCEK, ASK and ARK certificates.
pub(crate) fn vcek(chip: &[u8; 64]) -> Result<(Vec<u8>, Vec<Vec<u8>>), rcgen::Error> {
    let (ark_key, ask_key) = (public_key_for("ARK"), public_key_for("ASK"));
    let authority = |name| {
        let mut parameters = parameters(name);
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters
    };
    let (ark, ask) = (authority("ARK"), authority("ASK"));
    let mut vcek = parameters("VCEK");
    vcek.custom_extensions.push(CustomExtension::from_oid_content(&HARDWARE_ID_OID, chip.to_vec()));

    let key = KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384)?;
    let chain = [
        vcek.signed_by(&key, &Issuer::from_params(&ask, &ask_key))?,
        ask.signed_by(&ask_key, &Issuer::from_params(&ark, &ark_key))?,
        ark.self_signed(&ark_key)?,
    ];
    Ok((key.serialize_der(), chain.iter().map(|certificate| certificate.der().to_vec()).collect()))
}

fn parameters(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters
        .distinguished_name
        .push(DnType::CommonName, format!("tcx simulator {name} (simulated: not confidential)"));
    parameters
}

/// A signing key that anyone can derive.
fn public_key_for(name: &str) -> SigningKey {
    let seed = Digest::of(format!("tcx simulator {name}").as_bytes());
    SigningKey::from_seed(Secret::from_slice(&seed.0).expect("a digest has 32 bytes"))
}

//! The simulator's stand-ins for AMD's ARK, ASK, VCEK and CRL.

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CustomExtension, DnType, IsCa,
    Issuer, KeyIdMethod, KeyPair, PKCS_ECDSA_P384_SHA384, PublicKeyData, RevokedCertParams,
};
use tcx_evidence::snp::{HARDWARE_ID_OID, PROVIDER_OID};
use tcx_pki::{Digest, Secret, SigningKey, Time};

use crate::Chip;

const ASK_SERIAL: u64 = 2;

/// The digest of the root's key, as a domain's reference values name it.
pub fn root() -> Digest {
    Digest::of(&public_key_for("ARK").subject_public_key_info())
}

/// A CRL of the simulator's root, in DER.
pub fn crl(until: Time, revokes_ask: bool) -> Result<Vec<u8>, rcgen::Error> {
    let this_update = Time(0).calendar();
    let revoked = RevokedCertParams {
        serial_number: ASK_SERIAL.into(),
        revocation_time: this_update,
        reason_code: None,
        invalidity_date: None,
    };
    let list = CertificateRevocationListParams {
        this_update,
        next_update: until.calendar(),
        crl_number: 1u64.into(),
        issuing_distribution_point: None,
        revoked_certs: revokes_ask.then_some(revoked).into_iter().collect(),
        key_identifier_method: KeyIdMethod::Sha256,
    };
    Ok(list.signed_by(&Issuer::from_params(&authority("ARK"), public_key_for("ARK")))?.der().to_vec())
}

/// A new key for `chip` as PKCS#8, and its certificate, the ASK and the ARK.
pub(crate) fn signer(chip: &Chip) -> Result<(Vec<u8>, Vec<Vec<u8>>), rcgen::Error> {
    let (ark_key, ask_key) = (public_key_for("ARK"), public_key_for("ASK"));
    let (ark, mut ask) = (authority("ARK"), authority("ASK"));
    ask.serial_number = Some(ASK_SERIAL.into());

    let mut leaf = parameters(if chip.is_of_fleet { "VLEK" } else { "VCEK" });
    leaf.custom_extensions.push(match chip.is_of_fleet {
        true => CustomExtension::from_oid_content(&PROVIDER_OID, b"\x16\x09simulator".into()),
        false => CustomExtension::from_oid_content(&HARDWARE_ID_OID, chip.id.into()),
    });
    // Each part of the firmware is at level 0.
    let level =
        |part| CustomExtension::from_oid_content(&[1, 3, 6, 1, 4, 1, 3704, 1, 3, part], vec![2, 1, 0]);
    leaf.custom_extensions.extend([1, 2, 3, 8].map(level));

    let key = KeyPair::generate_for(&PKCS_ECDSA_P384_SHA384)?;
    let chain = [
        leaf.signed_by(&key, &Issuer::from_params(&ask, &ask_key))?,
        ask.signed_by(&ask_key, &Issuer::from_params(&ark, &ark_key))?,
        ark.self_signed(&ark_key)?,
    ];
    Ok((key.serialize_der(), chain.iter().map(|certificate| certificate.der().to_vec()).collect()))
}

fn authority(name: &str) -> CertificateParams {
    let mut parameters = parameters(name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    parameters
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

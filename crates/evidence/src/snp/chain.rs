//! AMD's certificates: a VCEK or VLEK, under an ASK or ASVK, under the product's ARK.

use tcx_pki::{Digest, Result, Time, refusal, require};
use x509_parser::prelude::*;

use super::{Product, Report, Tcb};
use crate::input::ders;

/// A VCEK's extension that holds the chip's id, and a VLEK's that names the provider.
pub const HARDWARE_ID_OID: [u64; 9] = [1, 3, 6, 1, 4, 1, 3704, 1, 4];
pub const PROVIDER_OID: [u64; 9] = [1, 3, 6, 1, 4, 1, 3704, 1, 5];

const MAX_CERTIFICATES: usize = 64;

/// A leaf, an intermediate and a root that hold together, with a root that is trusted.
pub(super) struct Chain {
    certificates: [Vec<u8>; 3],
    pub product: Product,
    pub is_simulated: bool,
}

/// The certificate whose key signed the report.
pub(super) fn signer_of<'a>(report: &Report<'_>, pool: &'a [Vec<u8>]) -> Result<&'a [u8]> {
    let name = report.signer()?.name();
    require!(
        pool.len() <= MAX_CERTIFICATES,
        BadEvidence,
        "the evidence has more than {MAX_CERTIFICATES} certificates"
    );
    let certificates = pool
        .iter()
        .map(|der| parse(der).map(|certificate| (der, certificate)))
        .collect::<Result<Vec<_>>>()?;
    let leaves: Vec<_> = certificates.iter().filter(|(_, certificate)| !certificate.is_ca()).collect();
    require!(
        !leaves.is_empty(),
        MissingCollateral,
        "the report comes without the {name} certificate of the key that signed it"
    );
    let found =
        leaves.iter().find(|(_, leaf)| report.is_signed_by(&leaf.public_key().subject_public_key.data));
    found.map(|(der, _)| &der[..]).ok_or_else(|| {
        refusal!(BadEvidence, "the report's signature is wrong: it was changed, or the {name} is another's")
    })
}

impl Chain {
    /// Takes the ASK and the ARK from `pool`. AMD's known ones stand in only where it has nothing to
    /// offer, so that a damaged or foreign certificate is not passed over.
    pub fn build(leaf: &[u8], pool: &[Vec<u8>], simulator_root: Option<Digest>, now: Time) -> Result<Self> {
        let issuer = |subject: &[u8], is_root: bool| {
            let mut candidates: Vec<_> =
                pool.iter().filter(|der| *der != leaf && *der != subject).cloned().collect();
            // The root is no stand-in for a missing ASK.
            candidates.retain(|der| is_root || !is_signed(der, der));
            if candidates.is_empty() {
                candidates = Product::ALL
                    .into_iter()
                    .flat_map(|product| ders(product.known_authorities()[usize::from(is_root)]))
                    .collect();
            }
            let name = if is_root { "ARK" } else { "ASK or ASVK" };
            let found = candidates.into_iter().find(|issuer| is_signed(subject, issuer));
            found.ok_or_else(|| refusal!(BadEvidence, "the chain is broken: no {name} signed the certificate below it; give this product's whole chain"))
        };
        let intermediate = issuer(leaf, false)?;
        let root = issuer(&intermediate, true)?;
        require!(is_signed(&root, &root), BadEvidence, "the ARK's own signature is wrong");

        let key = Digest::of(parse(&root)?.public_key().raw);
        let is_simulated = simulator_root == Some(key);
        let product = if is_simulated { Some(Product::Milan) } else { Product::with_root(key) };
        let product = product.ok_or_else(|| {
            refusal!(UntrustedPlatform, "the evidence comes from a root that is not AMD's; simulated evidence needs a domain created with `tcx-deploy init --allow-sim`")
        })?;
        let certificates = [leaf.to_vec(), intermediate, root];
        for (der, name) in certificates.iter().zip(["signing key's certificate", "ASK", "ARK"]) {
            let validity = parse(der)?.validity().clone();
            let (from, until) = (time(validity.not_before), time(validity.not_after));
            require!(
                (from..=until).contains(&now),
                ExpiredCertificate,
                "the {name} is valid from {from} to {until}, and the time is {now}"
            );
        }
        Ok(Self { certificates, product, is_simulated })
    }

    /// Gives the CRL's expiry. The ARK signs it, and it lists ASKs: an old VCEK is left to the floor.
    pub fn check_crl(&self, der: &[u8], now: Time) -> Result<Time> {
        let (crl, until) = (parse_crl(der)?, crl_expiry(der)?);
        let [_, intermediate, root] = &self.certificates;
        require!(
            crl.verify_signature(parse(root)?.public_key()).is_ok(),
            BadEvidence,
            "the CRL was not signed by the {}'s ARK",
            self.product
        );
        let from = time(crl.last_update());
        require!(
            (from..=until).contains(&now),
            ExpiredCertificate,
            "the CRL is valid from {from} to {until}, and the time is {now}; fetch it again"
        );
        let intermediate = parse(intermediate)?;
        let is_revoked =
            crl.iter_revoked_certificates().any(|revoked| *revoked.serial() == intermediate.serial);
        require!(
            !is_revoked,
            UntrustedPlatform,
            "AMD has revoked the ASK that certified this key; fetch new certificates"
        );
        Ok(until)
    }

    pub fn certified_tcb(&self) -> Result<Tcb> {
        let level = |arc| match self.extension(&[1, 3, 6, 1, 4, 1, 3704, 1, 3, arc]).as_deref() {
            // A DER INTEGER.
            Some(&[2, 1, level @ 0..=0x7f] | &[2, 2, 0, level]) => Ok(level),
            _ => Err(refusal!(
                BadEvidence,
                "the signing key's certificate does not give its firmware's levels"
            )),
        };
        let fmc = if self.product == Product::Turin { level(9)? } else { 0 };
        Ok(Tcb { fmc, bootloader: level(1)?, tee: level(2)?, snp: level(3)?, microcode: level(8)? })
    }

    /// Padded with zeros, as in a report.
    pub fn hardware_id(&self) -> Option<[u8; 64]> {
        let mut id =
            self.extension(&HARDWARE_ID_OID).filter(|id| id.len() == self.product.hardware_id_length())?;
        id.resize(64, 0);
        id.try_into().ok()
    }

    pub fn provider(&self) -> Option<String> {
        // After the two bytes of an IA5String's header.
        Some(String::from_utf8_lossy(self.extension(&PROVIDER_OID)?.get(2..)?).into())
    }

    fn extension(&self, oid: &[u64]) -> Option<Vec<u8>> {
        let leaf = parse(&self.certificates[0]).ok()?;
        let is_wanted = |extension: &&X509Extension<'_>| {
            extension.oid.iter().is_some_and(|arcs| arcs.eq(oid.iter().copied()))
        };
        leaf.extensions().iter().find(is_wanted).map(|extension| extension.value.into())
    }
}

/// Whether this is a certificate, and not a CA's.
pub fn is_leaf(der: &[u8]) -> bool {
    parse(der).is_ok_and(|certificate| !certificate.is_ca())
}

/// When a certificate says that it ends, unverified.
pub fn leaf_expiry(der: &[u8]) -> Result<Time> {
    Ok(time(parse(der)?.validity().not_after))
}

/// When a CRL says that it ends, unverified.
pub fn crl_expiry(der: &[u8]) -> Result<Time> {
    parse_crl(der)?.next_update().map(time).ok_or_else(|| refusal!(BadEvidence, "the CRL has no end"))
}

/// The items of the table that a host can attach to a guest's report. Each entry is a GUID, an
/// offset and a length, and the last is all zeros. What an item is shows when it is parsed.
pub fn certificate_table(table: &[u8]) -> Result<Vec<&[u8]>> {
    let entries =
        table.as_chunks::<24>().0.iter().take_while(|entry| **entry != [0; 24]).take(MAX_CERTIFICATES);
    let item = |&[.., a, b, c, d, e, f, g, h]: &[u8; 24]| {
        let (offset, length) =
            (u32::from_le_bytes([a, b, c, d]) as usize, u32::from_le_bytes([e, f, g, h]) as usize);
        table
            .get(offset..)
            .and_then(|rest| rest.get(..length))
            .ok_or_else(|| refusal!(BadEvidence, "the host's certificate table points outside itself"))
    };
    entries.map(item).collect()
}

fn is_signed(subject: &[u8], issuer: &[u8]) -> bool {
    let (Ok(subject), Ok(issuer)) = (parse(subject), parse(issuer)) else { return false };
    issuer.is_ca()
        && subject.issuer() == issuer.subject()
        && subject.verify_signature(Some(issuer.public_key())).is_ok()
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>> {
    match X509Certificate::from_der(der) {
        Ok(([], certificate)) => Ok(certificate),
        _ => Err(refusal!(BadEvidence, "one of the report's certificates is not valid DER")),
    }
}

fn parse_crl(der: &[u8]) -> Result<CertificateRevocationList<'_>> {
    match CertificateRevocationList::from_der(der) {
        Ok(([], crl)) => Ok(crl),
        _ => Err(refusal!(BadEvidence, "the CRL is not valid DER")),
    }
}

fn time(at: ASN1Time) -> Time {
    Time(at.timestamp().try_into().unwrap_or(0))
}

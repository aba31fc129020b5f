//! Evidence and certificates in the forms in which people save them.

use base64::{
    Engine,
    alphabet::STANDARD,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};
use tcx_pki::Result;
use x509_parser::prelude::*;

use crate::Evidence;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Reads a report or a quote that is raw, in hex, or in either base64.
pub fn evidence(file: &[u8]) -> Result<Evidence> {
    Evidence::recognise(decode_text(file).unwrap_or_else(|| file.into()))
}

/// Hex in either case, with or without `0x` and white space.
pub fn hex(text: &str) -> Option<Vec<u8>> {
    let digits: String = text.split_whitespace().collect();
    hex::decode(digits.strip_prefix("0x").or(digits.strip_prefix("0X")).unwrap_or(&digits)).ok()
}

fn decode_text(file: &[u8]) -> Option<Vec<u8>> {
    let text =
        str::from_utf8(file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file)).ok()?.trim().trim_matches('"');
    hex(text).or_else(|| {
        let lenient = GeneralPurpose::new(
            &STANDARD,
            GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
        );
        lenient.decode(text.split_whitespace().collect::<String>().replace('-', "+").replace('_', "/")).ok()
    })
}

/// The blocks of a PEM file, or else the file itself.
pub fn ders(file: &[u8]) -> Vec<Vec<u8>> {
    let text = file.strip_prefix(BYTE_ORDER_MARK).unwrap_or(file);
    let blocks: Vec<_> = Pem::iter_from_buffer(text).map_while(|block| Some(block.ok()?.contents)).collect();
    if blocks.is_empty() { vec![file.into()] } else { blocks }
}

impl Evidence {
    /// Adds the certificates and the CRL in a PEM or DER file, and says whether it held any.
    pub fn add_certificates(&mut self, file: &[u8]) -> bool {
        let mut found = false;
        for der in ders(file) {
            if matches!(X509Certificate::from_der(&der), Ok(([], _))) {
                found = true;
                if !self.certificates.contains(&der) {
                    self.certificates.push(der);
                }
            } else if matches!(CertificateRevocationList::from_der(&der), Ok(([], _))) {
                found = true;
                if self.format == crate::Format::Snp {
                    self.collateral = der;
                }
            }
        }
        found
    }
}

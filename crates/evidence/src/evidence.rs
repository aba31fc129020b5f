//! Evidence as it travels.

use tcx_pki::{Result, refusal};

use crate::snp;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Snp,
    Tdx,
}

/// What a security processor says of a guest, and what its vendor says of the processor. None of
/// it is verified yet, and it does not matter who fetched the vendor's part.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub format: Format,
    /// An SNP report, or a TDX quote.
    pub report: Vec<u8>,
    /// For SNP: DER certificates, in any order.
    pub certificates: Vec<Vec<u8>>,
    /// For SNP, AMD's CRL in DER, or nothing. For TDX, Intel's collateral as JSON.
    pub collateral: Vec<u8>,
}

impl Evidence {
    /// A bare report or quote, told apart by its header.
    pub fn recognise(mut report: Vec<u8>) -> Result<Self> {
        let format = match report[..] {
            [4 | 5, 0, _, _, 0x81, 0, 0, 0, ..] => Format::Tdx,
            [_, 0, 0, 0, ..]
                if report
                    .get(snp::REPORT_LENGTH..)
                    .is_some_and(|padding| padding.iter().all(|byte| *byte == 0)) =>
            {
                report.truncate(snp::REPORT_LENGTH);
                Format::Snp
            }
            _ => {
                return Err(refusal!(
                    BadEvidence,
                    "these {} bytes are neither an SEV-SNP report, which has {}, nor a TDX quote of version 4 or 5",
                    report.len(),
                    snp::REPORT_LENGTH
                ));
            }
        };
        Ok(Self { format, report, certificates: Vec::new(), collateral: Vec::new() })
    }
}

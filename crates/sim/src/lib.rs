//! The simulated security processor: real-format SEV-SNP reports under a chain of its own.
//!
//! Its root key is public, on purpose. Anyone can make this evidence, so it proves nothing
//! about confidentiality, and only a domain created to accept it does.
#![forbid(unsafe_code)]

mod chain;

use std::sync::Arc;

use ring::{
    rand::SystemRandom,
    signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair},
};
use tcx_evidence::{Evidence, Format, Measurement, snp};
use tcx_pki::{Result, Secret, Time, random, refusal};

pub use chain::{crl, root};

/// SMT allowed, and the bit that the ABI reserves as one: QEMU's default.
const POLICY: u64 = 0x30000;
const REPORT_VERSION: u32 = 2;

/// One host's processor.
#[derive(Clone)]
pub struct Chip {
    id: [u8; 64],
    is_of_fleet: bool,
}

/// The processor's context for one launch.
#[derive(Clone)]
pub struct Guest {
    report: Vec<u8>,
    signer: Result<Arc<Signer>>,
}

struct Signer {
    key: EcdsaKeyPair,
    certificates: Vec<Vec<u8>>,
    crl: Vec<u8>,
}

impl Chip {
    pub fn from_seed(seed: &Secret) -> Self {
        let mut id = [0; 64];
        id.copy_from_slice(seed.derive::<64>("tcx v1 simulated chip", &[]).expose());
        Self { id, is_of_fleet: false }
    }

    /// One that masks its id, and signs with a key that its provider's whole fleet has.
    pub fn of_fleet() -> Self {
        Self { id: [0; 64], is_of_fleet: true }
    }

    pub fn launch(&self, measurement: Measurement, host_data: [u8; 32]) -> Guest {
        let mut report = vec![0; snp::REPORT_LENGTH];
        report[snp::VERSION].copy_from_slice(&REPORT_VERSION.to_le_bytes());
        report[snp::POLICY].copy_from_slice(&POLICY.to_le_bytes());
        report[snp::SIGNATURE_ALGORITHM].copy_from_slice(&snp::ECDSA_P384_SHA384.to_le_bytes());
        report[snp::KEY_INFO.start] = u8::from(self.is_of_fleet) << 2;
        report[snp::MEASUREMENT].copy_from_slice(&measurement.0);
        report[snp::HOST_DATA].copy_from_slice(&host_data);
        report[snp::REPORT_ID].copy_from_slice(&random::<32>());
        report[snp::CHIP_ID].copy_from_slice(&self.id);
        Guest { report, signer: self.signer().map(Arc::new) }
    }

    fn signer(&self) -> Result<Signer> {
        let failed = |e| refusal!(Internal, "cannot make the simulator's certificates: {e}");
        let (pkcs8, certificates) = chain::signer(self).map_err(failed)?;
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, &pkcs8, &SystemRandom::new())
            .map_err(|e| refusal!(Internal, "cannot load the simulator's key: {e}"))?;
        Ok(Signer { key, certificates, crl: crl(Time(u64::MAX), false).map_err(failed)? })
    }
}

impl Guest {
    pub fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence> {
        let signer = self.signer.clone()?;
        let mut report = self.report.clone();
        report[snp::REPORT_DATA].copy_from_slice(report_data);
        let signature = signer
            .key
            .sign(&SystemRandom::new(), &report[snp::SIGNED])
            .map_err(|_| refusal!(Internal, "cannot sign a report"))?;
        for (field, big_endian) in
            [snp::SIGNATURE_R, snp::SIGNATURE_S].into_iter().zip(signature.as_ref().chunks(48))
        {
            report[field.clone()].copy_from_slice(big_endian);
            report[field].reverse();
        }
        Ok(Evidence {
            format: Format::Snp,
            report,
            certificates: signer.certificates.clone(),
            collateral: signer.crl.clone(),
        })
    }

    /// The same launch with one field of its reports changed, as other hardware or another
    /// launch policy would have it.
    #[must_use]
    pub fn with(mut self, field: std::ops::Range<usize>, value: &[u8]) -> Self {
        self.report[field].copy_from_slice(value);
        self
    }
}

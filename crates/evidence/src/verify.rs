//! From evidence to a verdict.

use tcx_pki::{Digest, GuestKey, Result, Time, require};

use crate::{
    GuestRole, Measurement, Platform, Purpose, Reference, References, host_data,
    snp::{self, SignedReport},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Snp,
}

/// What a security processor says of a guest, not yet verified.
#[derive(Clone, Debug)]
pub struct Evidence {
    pub format: Format,
    pub report: Vec<u8>,
    pub certificates: Vec<Vec<u8>>,
}

impl Evidence {
    /// The launch data, unverified: for a guest reading its own report.
    pub fn host_data(&self) -> Option<&[u8]> {
        self.report.get(snp::HOST_DATA)
    }
}

/// A guest's keys, and evidence that claims to vouch for them.
#[derive(Clone, Debug)]
pub struct Attestation {
    pub key: GuestKey,
    /// The only grant that the guest will accept, if it was launched for one.
    pub pinned_grant: Option<Digest>,
    pub evidence: Evidence,
}

/// What the verifier requires of one piece of evidence.
#[derive(Clone, Copy, Debug)]
pub struct Expected<'a> {
    pub domain: Digest,
    pub role: GuestRole,
    pub purpose: Purpose<'a>,
    pub now: Time,
}

/// Proof that a genuine, measured guest of this domain holds `key`, and spoke for this purpose.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attested {
    pub key: GuestKey,
    pub pinned_grant: Option<Digest>,
    pub platform: Platform,
    pub measurement: Measurement,
    pub chip: [u8; 64],
    /// The processor's name for this launch, which the guest cannot change.
    pub launch: [u8; 32],
}

impl References {
    pub fn verify(&self, attestation: &Attestation, expected: Expected<'_>) -> Result<Attested> {
        let &Attestation { key, pinned_grant, ref evidence } = attestation;
        let Format::Snp = evidence.format;
        let report = SignedReport::verify(&evidence.report, &evidence.certificates, expected.now)?;
        require!(
            self.simulator_root == Some(report.root),
            UntrustedPlatform,
            "the evidence comes from a root that this domain does not trust; simulated evidence needs a domain created with `tcx-deploy init --allow-sim`"
        );
        let platform = Platform::Sim;

        let policy = u64::from_le_bytes(report.field(snp::POLICY)?);
        require!(
            policy & snp::POLICY_DEBUG == 0,
            DebugGuest,
            "the VM was launched with debugging on, so its host can read it"
        );
        require!(
            policy & snp::POLICY_MIGRATION_AGENT == 0,
            DebugGuest,
            "the VM was launched with a migration agent, which can read it"
        );
        require!(report.field(snp::VMPL)? == [0; 4], BadEvidence, "the report was not made at VMPL 0");

        let measurement = Measurement(report.field(snp::MEASUREMENT)?);
        require!(
            self.values.contains(&Reference { platform, role: expected.role, measurement }),
            UnknownMeasurement,
            "the VM runs another firmware: its measurement {measurement} is not among the domain's reference values for the {} guest; \
             reinstall the guest images, or add them with `tcx-deploy reference add`",
            expected.role
        );
        require!(
            report.field(snp::HOST_DATA)? == host_data(expected.domain, pinned_grant),
            WrongDomain,
            "the VM was launched for another domain than {}; enrol its host in this one",
            expected.domain.short()
        );
        require!(
            report.field(snp::REPORT_DATA)? == expected.purpose.report_data(&key),
            ReplayedEvidence,
            "the evidence was made for another key, connection or request: it was replayed"
        );
        Ok(Attested {
            key,
            pinned_grant,
            platform,
            measurement,
            chip: report.field(snp::CHIP_ID)?,
            launch: report.field(snp::REPORT_ID)?,
        })
    }
}

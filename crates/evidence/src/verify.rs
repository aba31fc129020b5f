//! From genuine evidence to one of this domain's guests.

use tcx_pki::{Digest, GuestKey, Result, Time, require};

use crate::{Chip, Evidence, GuestRole, Measurement, Platform, Purpose, Reference, References, host_data};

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
    pub chip: Chip,
    /// SNP's name for this launch, which the guest cannot change. TDX has none.
    pub launch: Option<[u8; 32]>,
    /// For people: SEV-SNP's product and levels, or TDX's status.
    pub firmware: String,
}

impl References {
    pub fn verify(&self, attestation: &Attestation, expected: Expected<'_>) -> Result<Attested> {
        let &Attestation { key, pinned_grant, ref evidence } = attestation;
        let appraisal = self.acceptance.appraise(evidence, expected.now);
        let ((claims, chip), platform) = (appraisal.accepted()?, appraisal.platform);

        let measurement = claims.measurement;
        require!(
            self.values.contains(&Reference { platform, role: expected.role, measurement }),
            UnknownMeasurement,
            "the VM runs another firmware: its measurement {measurement} is not among the domain's reference values for the {} guest; \
             reinstall the guest images, or add them with `tcx-deploy reference add`",
            expected.role
        );
        require!(
            !claims.is_spent || !matches!(expected.purpose, Purpose::Bind { .. }),
            SpentVm,
            "this VM is spent: its RTMR3 shows that it has had an owner; start another"
        );
        let mut launched_for = host_data(expected.domain, pinned_grant).to_vec();
        // MRCONFIGID is longer.
        launched_for.resize(claims.host_data.len(), 0);
        require!(
            claims.host_data == launched_for,
            WrongDomain,
            "the VM was launched for another domain than {}; enrol its host in this one",
            expected.domain.short()
        );
        require!(
            claims.report_data == expected.purpose.report_data(&key),
            ReplayedEvidence,
            "the evidence was made for another key, connection or request: it was replayed"
        );
        let firmware = appraisal.firmware.clone().or(appraisal.tcb_status.clone()).unwrap_or_default();
        Ok(Attested {
            key,
            pinned_grant,
            platform,
            measurement,
            chip: chip.clone(),
            launch: claims.launch,
            firmware,
        })
    }
}

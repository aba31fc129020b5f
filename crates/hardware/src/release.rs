//! A release of the guests, `PLATFORM/ROLE/firmware.fd` and the files beside it, and its reference values.

use std::{fs, path::Path};

use serde::{Deserialize, Serialize};
use tcx_evidence::{
    GuestRole, MAX_VCPUS, Measurement, Platform, Reference,
    measure::{CpuModel, GUEST_FEATURES, SnpFirmware, mrtd},
};
use tcx_pki::{Result, encoding::from_versioned, refusal, require};

pub const INSTALLED: &str = tcx_installed::GUESTS;

const VERSION: u32 = 1;

/// What `tcx measure` prints, and `tcx-deploy reference add` reads.
#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Values {
    version: u32,
    values: Vec<Value>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Value {
    platform: Platform,
    role: GuestRole,
    /// These two are for people. MRTD depends on neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    vcpu_type: Option<CpuModel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    vcpus: Option<u32>,
    measurement: Measurement,
}

impl Values {
    /// Of every platform that `directory` has guests for, or of one.
    pub fn measure(directory: &Path, only: Option<Platform>) -> Result<Self> {
        let mut values = Vec::new();
        for platform in Platform::ALL {
            let guests = directory.join(platform.to_string());
            if only.map_or(guests.exists(), |only| only == platform) {
                for (role, most_vcpus) in [(GuestRole::Agent, MAX_VCPUS), (GuestRole::RootVm, 1)] {
                    let path = guests.join(role.to_string()).join("firmware.fd");
                    let firmware =
                        fs::read(&path).map_err(|e| refusal!(NotFound, "{e}; install the guest images"));
                    values.extend(
                        firmware
                            .and_then(|firmware| guest(&firmware, platform, role, most_vcpus))
                            .map_err(|e| e.context(path.display()))?,
                    );
                }
            }
        }
        require!(
            !values.is_empty(),
            NotFound,
            "{} has no snp/, tdx/ or sim/; name a release of the guests, as `guest-image/release` makes",
            directory.display()
        );
        Ok(Self { version: VERSION, values })
    }

    pub fn parse(json: &[u8]) -> Result<Self> {
        from_versioned(
            json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json),
            "the output of `tcx measure`",
            VERSION,
        )
    }

    pub fn references(&self) -> Vec<Reference> {
        self.values
            .iter()
            .map(|&Value { platform, role, measurement, .. }| Reference { platform, role, measurement })
            .collect()
    }
}

fn guest(firmware: &[u8], platform: Platform, role: GuestRole, most_vcpus: u32) -> Result<Vec<Value>> {
    let models = match platform {
        Platform::Tdx => {
            return Ok(vec![Value {
                platform,
                role,
                vcpu_type: None,
                vcpus: None,
                measurement: mrtd(firmware)?,
            }]);
        }
        Platform::Snp => CpuModel::released().into(),
        Platform::Sim => vec![CpuModel::default()],
    };
    let (firmware, mut values) = (SnpFirmware::parse(firmware)?, Vec::new());
    for model in models {
        let digests = (1..).zip(firmware.digests(most_vcpus, &model, GUEST_FEATURES, None)?);
        values.extend(digests.map(|(vcpus, measurement)| Value {
            platform,
            role,
            vcpu_type: Some(model.clone()),
            vcpus: Some(vcpus),
            measurement,
        }));
    }
    Ok(values)
}

//! `tcx measure`.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tcx_evidence::{
    Measurement, Platform,
    measure::{CpuModel, DirectBoot, GUEST_FEATURES, SnpFirmware, mrtd},
};
use tcx_hardware::release::Values;
use tcx_pki::Digest;

use crate::files;

const SNP: &str = "With --firmware, for SEV-SNP";

#[derive(clap::Args)]
#[command(
    after_help = "With no firmware, it prints a release's reference values, for `tcx-deploy reference add -`."
)]
pub struct Command {
    /// snp, tdx or sim
    #[arg(long)]
    platform: Option<Platform>,
    /// Print this firmware's launch digest or MRTD, in hex
    #[arg(long, value_name = "FILE", requires = "platform")]
    firmware: Option<PathBuf>,
    /// The release of the guests
    #[arg(long, value_name = "DIR", env = "TCX_GUESTS", default_value_os_t = tcx_installed::guests())]
    guests: PathBuf,

    /// [default: 1]
    #[arg(long, value_name = "N", requires = "firmware", help_heading = SNP)]
    vcpus: Option<u32>,
    /// QEMU's name for it [default: EPYC-v4]
    #[arg(long, value_name = "TYPE", requires = "firmware", help_heading = SNP)]
    vcpu_type: Option<CpuModel>,
    /// The SEV features of each vCPU [default: 0x1]
    #[arg(long, value_name = "HEX", value_parser = hex_number, requires = "firmware", help_heading = SNP)]
    guest_features: Option<u64>,
    /// As QEMU measures it under kernel-hashes=on, which tcx's own guests do not use
    #[arg(long, value_name = "FILE", requires = "firmware", help_heading = SNP)]
    kernel: Option<PathBuf>,
    /// The kernel's initrd
    #[arg(long, value_name = "FILE", requires = "kernel", help_heading = SNP)]
    initrd: Option<PathBuf>,
    /// The kernel's command line
    #[arg(long, value_name = "TEXT", requires = "kernel", allow_hyphen_values = true, help_heading = SNP)]
    append: Option<String>,
}

pub fn run(command: &Command) -> Result<()> {
    let text = match &command.firmware {
        Some(path) => command
            .measure(&files::read(path)?)
            .with_context(|| format!("cannot measure {}", path.display()))?
            .to_string(),
        None => serde_json::to_string_pretty(&Values::measure(&command.guests, command.platform)?)?,
    };
    Ok(writeln!(io::stdout(), "{text}")?)
}

impl Command {
    fn measure(&self, firmware: &[u8]) -> Result<Measurement> {
        if self.platform == Some(Platform::Tdx) {
            if self.vcpus.is_some()
                || self.vcpu_type.is_some()
                || self.guest_features.is_some()
                || self.kernel.is_some()
            {
                eprintln!("tcx: MRTD depends on the firmware alone, so the other options change nothing");
            }
            return Ok(mrtd(firmware)?);
        }
        let digest = |path: &Path| {
            fs::read(path)
                .map(|bytes| Digest::of(&bytes))
                .with_context(|| format!("cannot read {}", path.display()))
        };
        let boot = self.kernel.as_deref().map(|kernel| {
            let initrd = self.initrd.as_deref().map_or(Ok(Digest::of(&[])), digest)?;
            anyhow::Ok(DirectBoot {
                kernel: digest(kernel)?,
                initrd,
                command_line: self.append.clone().unwrap_or_default(),
            })
        });
        let (model, features) =
            (self.vcpu_type.clone().unwrap_or_default(), self.guest_features.unwrap_or(GUEST_FEATURES));
        Ok(SnpFirmware::parse(firmware)?.digest(
            self.vcpus.unwrap_or(1),
            &model,
            features,
            boot.transpose()?.as_ref(),
        )?)
    }
}

fn hex_number(text: &str) -> Result<u64, std::num::ParseIntError> {
    u64::from_str_radix(text.strip_prefix("0x").or(text.strip_prefix("0X")).unwrap_or(text), 16)
}

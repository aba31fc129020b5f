//! The launch digest of an SEV-SNP guest under QEMU: the firmware's pages, the pages that its
//! metadata asks for, and the first state of each vCPU.
//!
//! `sev` gives that state. Its whole calculation is not used, because it reads files, panics on a
//! damaged one, and trims the command line, which QEMU does not.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use sev::measurement::{
    vcpu_types::CpuType,
    vmsa::{GuestFeatures, VMMType, VMSA},
};
use tcx_pki::{Digest, Refusal, Result, refusal, require};

use super::{
    Measurement, PAGE,
    footer::{self, damaged, guid, u32_at},
};

/// SNPActive, and no other SEV feature: what KVM gives a guest.
pub const GUEST_FEATURES: u64 = 1;

const METADATA: u128 = 0xdc886566_984a_4798_a75e_5585a7bf67cc;
const RESET_BLOCK: u128 = 0x00f771de_1a7e_4fcb_890e_68c77e2fb44e;
const HASH_TABLE_PLACE: u128 = 0x7255371f_3a3b_4b04_927b_1da6efa8d454;
const HASH_TABLE: u128 = 0x9438d606_4f22_4cc9_b479_a793d411fd21;
const COMMAND_LINE: u128 = 0x97d02dd8_bd20_4c94_aa78_e7714d36ab2a;
const INITRD: u128 = 0x44baf731_3a2f_4bd7_9af1_41e29169781d;
const KERNEL: u128 = 0x4de79437_abd2_427f_b835_d5b172d2045b;

const VMSA_ADDRESS: u64 = 0xffff_ffff_f000;
const MAX_SECTION: u32 = 64 << 20;
const MOST_VCPUS: u32 = 4096;

/// The kinds of [`Section`].
const MEMORY: u32 = 1;
const SECRETS: u32 = 2;
const CPUID: u32 = 3;
const CALLING_AREA: u32 = 4;
const KERNEL_HASHES: u32 = 0x10;

#[derive(Clone, Copy)]
enum Page<'a> {
    Normal(&'a [u8]),
    Vmsa(&'a [u8]),
    Zero,
    Secrets,
    Cpuid,
}

/// All that the digest takes from a firmware.
#[derive(Clone, Debug)]
pub struct SnpFirmware {
    /// The digest after the firmware's own pages.
    pub pages: Measurement,
    pub sections: Vec<Section>,
    pub hash_table_address: Option<u32>,
    /// Where the vCPUs after the first begin.
    pub reset_address: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Section {
    pub address: u32,
    pub size: u32,
    pub kind: u32,
}

/// What QEMU measures under `kernel-hashes=on`. tcx's own guests do not use it.
#[derive(Clone, Debug)]
pub struct DirectBoot {
    pub kernel: Digest,
    /// Of no bytes, if there is none.
    pub initrd: Digest,
    pub command_line: String,
}

/// One of QEMU's EPYC models. The digest covers only its family, model and stepping.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct CpuModel(String);

impl SnpFirmware {
    pub fn parse(firmware: &[u8]) -> Result<Self> {
        let required = |id| {
            footer::entry(firmware, id)?
                .ok_or_else(|| refusal!(Firmware, "the firmware was not built for SEV-SNP"))
        };
        let section = |record: &[u8; 12]| {
            Ok(Section { address: u32_at(record, 0)?, size: u32_at(record, 4)?, kind: u32_at(record, 8)? })
        };
        let sections = footer::records(firmware, required(METADATA)?, b"ASEV")?
            .iter()
            .map(section)
            .collect::<Result<_>>()?;
        // It ends at 4 GiB.
        let addresses = ((1 << 32) - firmware.len() as u64..).step_by(PAGE);
        let pages = firmware
            .chunks(PAGE)
            .zip(addresses)
            .fold(Measurement([0; 48]), |digest, (page, at)| extend(digest, Page::Normal(page), at));
        let hash_table_address = footer::entry(firmware, HASH_TABLE_PLACE)?.filter(|address| *address != 0);
        Ok(Self { pages, sections, hash_table_address, reset_address: required(RESET_BLOCK)? })
    }

    pub fn digest(
        &self,
        vcpus: u32,
        model: &CpuModel,
        features: u64,
        boot: Option<&DirectBoot>,
    ) -> Result<Measurement> {
        self.digests(vcpus, model, features, boot)?.pop().ok_or_else(damaged)
    }

    /// For 1 vCPU, for 2, and so on.
    pub fn digests(
        &self,
        most_vcpus: u32,
        model: &CpuModel,
        features: u64,
        boot: Option<&DirectBoot>,
    ) -> Result<Vec<Measurement>> {
        require!(
            (1..=MOST_VCPUS).contains(&most_vcpus),
            Unsupported,
            "a VM has from 1 to {MOST_VCPUS} vCPUs, not {most_vcpus}"
        );
        let mut digest = self.with_sections(boot)?;
        let state = VMSA::new(
            self.reset_address.into(),
            model.kind()?,
            VMMType::QEMU,
            Some(most_vcpus.into()),
            GuestFeatures(features),
        );
        let states = state.pages(most_vcpus as usize).map_err(|_| damaged())?;
        if states.len() != most_vcpus as usize {
            return Err(damaged());
        }
        let with_next = |state: &Vec<u8>| {
            digest = extend(digest, Page::Vmsa(state), VMSA_ADDRESS);
            digest
        };
        Ok(states.iter().map(with_next).collect())
    }

    fn with_sections(&self, boot: Option<&DirectBoot>) -> Result<Measurement> {
        let hashes = boot.map(|boot| self.hash_page(boot)).transpose()?;
        let mut digest = self.pages;
        for &Section { address, size, kind } in &self.sections {
            let is_one_page = size as usize == PAGE;
            let page = match (kind, &hashes) {
                _ if size > MAX_SECTION || !(size as usize).is_multiple_of(PAGE) => return Err(damaged()),
                (MEMORY | CALLING_AREA, _) | (KERNEL_HASHES, None) => Page::Zero,
                (KERNEL_HASHES, Some(page)) if is_one_page => Page::Normal(page),
                (SECRETS, _) if is_one_page => Page::Secrets,
                (CPUID, _) if is_one_page => Page::Cpuid,
                _ => return Err(damaged()),
            };
            digest = (0..u64::from(size))
                .step_by(PAGE)
                .fold(digest, |digest, offset| extend(digest, page, u64::from(address) + offset));
        }
        Ok(digest)
    }

    fn hash_page(&self, boot: &DirectBoot) -> Result<Vec<u8>> {
        let address = self
            .hash_table_address
            .filter(|_| self.sections.iter().any(|section| section.kind == KERNEL_HASHES));
        let address = address.ok_or_else(|| refusal!(Firmware, "the firmware has no SNP_KERNEL_HASHES section, so it cannot measure a kernel; leave the kernel out"))?;
        let item = |id, data: &[u8]| [&guid(id)[..], &(18 + data.len() as u16).to_le_bytes(), data].concat();
        let command_line = Digest::of(&[boot.command_line.as_bytes(), b"\0"].concat());
        let table = item(
            HASH_TABLE,
            &[
                item(COMMAND_LINE, &command_line.0),
                item(INITRD, &boot.initrd.0),
                item(KERNEL, &boot.kernel.0),
            ]
            .concat(),
        );
        let mut page = vec![0; PAGE];
        page[address as usize % PAGE..].get_mut(..table.len()).ok_or_else(damaged)?.copy_from_slice(&table);
        Ok(page)
    }
}

/// One SNP_LAUNCH_UPDATE: the digest of a PAGE_INFO structure.
fn extend(digest: Measurement, page: Page<'_>, address: u64) -> Measurement {
    const LENGTH: u16 = 0x70;
    let (kind, contents) = match page {
        Page::Normal(bytes) => (1, Measurement::of(bytes).0),
        Page::Vmsa(bytes) => (2, Measurement::of(bytes).0),
        Page::Zero => (3, [0; 48]),
        Page::Secrets => (5, [0; 48]),
        Page::Cpuid => (6, [0; 48]),
    };
    Measurement::of(
        &[&digest.0[..], &contents, &LENGTH.to_le_bytes(), &[kind, 0, 0, 0, 0, 0], &address.to_le_bytes()]
            .concat(),
    )
}

impl CpuModel {
    /// Those that a release has reference values for. The first runs on every product.
    pub fn released() -> [Self; 4] {
        ["EPYC-v4", "EPYC-Milan", "EPYC-Genoa", "EPYC-Turin"].map(|name| Self(name.into()))
    }

    fn kind(&self) -> Result<CpuType> {
        CpuType::try_from(self.0.as_str()).map_err(|_| {
            refusal!(
                Malformed,
                "{:?} is not a vCPU type; write EPYC-v4, EPYC-Milan, EPYC-Genoa or EPYC-Turin",
                self.0
            )
        })
    }
}

impl Default for CpuModel {
    fn default() -> Self {
        let [first, ..] = Self::released();
        first
    }
}

impl TryFrom<String> for CpuModel {
    type Error = Refusal;

    fn try_from(name: String) -> Result<Self> {
        let model = Self(name);
        model.kind().map(|_| model)
    }
}

impl FromStr for CpuModel {
    type Err = Refusal;

    fn from_str(name: &str) -> Result<Self> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for CpuModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

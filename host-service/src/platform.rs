//! What differs between kinds of confidential hardware.

use std::{
    fs::{self, File},
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, lchown},
    },
    path::Path,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rustix::fs::{CWD, FileType, Mode, OFlags};
use serde_json::json;
use tcx_evidence::{Platform, measure::CpuModel};
use tcx_hardware::QuoteService;
use tcx_pki::{Result, require};

use crate::{config::Config, error::During, process::Launcher, sim::Simulator, user::User};

/// SMT allowed, and the bit that the ABI reserves as one. No debugging, and no migration agent.
const SNP_POLICY: u64 = 0x30000;
/// The host's own vsock address.
const HOST_CID: &str = "2";

/// The security processor of the platform that this host launches VMs on.
pub enum Processor {
    Snp(CpuModel),
    Tdx(QuoteService),
    Simulated(Simulator),
}

/// A platform's part of QEMU's command line.
#[derive(Debug)]
pub struct Machine {
    /// Added to `-machine`.
    pub properties: Vec<String>,
    pub cpu: String,
    /// One `-object` each.
    pub objects: Vec<String>,
}

impl Processor {
    /// It is the simulator only if the configuration says so.
    pub fn open(config: &Config) -> Result<Self> {
        if config.platform == Some(Platform::Sim) {
            return Simulator::open(&config.state_dir).map(Self::Simulated);
        }
        let found = tcx_hardware::Machine::this().platform().map_err(|mut lack| {
            lack.message += "; for development, set platform = \"sim\"";
            lack
        })?;
        let wanted = config.platform.unwrap_or(found);
        require!(
            wanted == found,
            Unsupported,
            "platform is \"{wanted}\", and this host has \"{found}\"; leave the setting out"
        );
        Ok(if found == Platform::Tdx {
            Self::Tdx(config.quote_service.clone())
        } else {
            Self::Snp(config.vcpu_type.clone())
        })
    }

    pub fn platform(&self) -> Platform {
        match self {
            Self::Snp(_) => Platform::Snp,
            Self::Tdx(_) => Platform::Tdx,
            Self::Simulated(_) => Platform::Sim,
        }
    }

    /// For a VM whose directory is `dir`, and whose QEMU runs as `user`.
    pub fn machine(
        &self,
        host_data: [u8; 32],
        qemu: &mut Launcher,
        dir: &Path,
        user: User,
    ) -> Result<Machine> {
        Ok(match self {
            Self::Simulated(_) => Machine { properties: Vec::new(), cpu: "max".into(), objects: Vec::new() },
            Self::Snp(model) => {
                let device = qemu.pass(own_sev_device(dir, user).during("give QEMU /dev/sev")?);
                snp(
                    model,
                    host_data,
                    std::arch::x86_64::__cpuid(0x8000_001f).ebx,
                    &format!("/proc/self/fd/{device}"),
                )
            }
            Self::Tdx(quotes) => tdx(quotes, host_data),
        })
    }

    /// `/dev/kvm`. The simulator does without, if the CPU cannot run VMs or the device does not open.
    pub fn kvm(&self) -> Result<Option<OwnedFd>> {
        let machine = tcx_hardware::Machine::this();
        let open =
            || File::options().read(true).write(true).open(machine.path("/dev/kvm")).map(OwnedFd::from);
        match self {
            Self::Simulated(_) => Ok(machine.cpu().can_virtualise().then(open).and_then(Result::ok)),
            Self::Snp(_) | Self::Tdx(_) => open().map(Some).during("open /dev/kvm"),
        }
    }
}

/// `encryption` is EBX of CPUID 0x8000001F. The firmware pins the kernel itself, so QEMU adds no hashes.
fn snp(model: &CpuModel, host_data: [u8; 32], encryption: u32, device: &str) -> Machine {
    let object = json!({
        "qom-type": "sev-snp-guest", "id": "confidential", "policy": SNP_POLICY, "host-data": STANDARD.encode(host_data),
        "cbitpos": encryption & 0x3f, "reduced-phys-bits": (encryption >> 6 & 0x3f).max(1), "kernel-hashes": false, "sev-device": device,
    });
    Machine {
        properties: vec!["confidential-guest-support=confidential".into()],
        cpu: model.to_string(),
        objects: vec![object.to_string()],
    }
}

fn tdx(quotes: &QuoteService, host_data: [u8; 32]) -> Machine {
    let socket = match quotes {
        QuoteService::Unix(path) => json!({"type": "unix", "path": path.to_string_lossy()}),
        QuoteService::Vsock(port) => json!({"type": "vsock", "cid": HOST_CID, "port": port.to_string()}),
    };
    let object = json!({
        "qom-type": "tdx-guest", "id": "confidential", "mrconfigid": STANDARD.encode([&host_data[..], &[0; 16]].concat()),
        "sept-ve-disable": true, "quote-generation-socket": socket,
    });
    let properties =
        ["confidential-guest-support=confidential", "kernel-irqchip=split", "pic=off", "hpet=off"];
    Machine {
        properties: properties.map(String::from).into(),
        cpu: "host".into(),
        objects: vec![object.to_string()],
    }
}

/// QEMU opens the device by name, which checks its owner. So it gets a node of its own, in a
/// directory that only this handle leads into, and the machine's `/dev/sev` stays root's.
fn own_sev_device(dir: &Path, user: User) -> std::io::Result<OwnedFd> {
    let (node, number) =
        (dir.join("sev"), fs::metadata(tcx_hardware::Machine::this().path("/dev/sev"))?.rdev());
    rustix::fs::mknodat(CWD, &node, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, number)?;
    lchown(&node, Some(user.uid), Some(user.gid))?;
    if rustix::fs::statvfs(&node)?.f_flag.contains(rustix::fs::StatVfsMountFlags::NODEV) {
        return Err(std::io::Error::other("state_dir is on a file system that is mounted nodev; move it"));
    }
    Ok(rustix::fs::open(&node, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn object(machine: &Machine) -> Value {
        serde_json::from_str(&machine.objects[0]).unwrap()
    }

    #[test]
    fn snp_takes_the_c_bit_from_the_host_and_allows_no_debugging() {
        let object = object(&snp(&CpuModel::default(), [7; 32], 0x4173, "/dev/sev"));
        assert_eq!((&object["cbitpos"], &object["reduced-phys-bits"]), (&json!(51), &json!(5)));
        assert_eq!(STANDARD.decode(object["host-data"].as_str().unwrap()).unwrap(), [7; 32]);
        assert_eq!(
            object["policy"].as_u64().unwrap()
                & (tcx_evidence::snp::POLICY_DEBUG | tcx_evidence::snp::POLICY_MIGRATION_AGENT),
            0
        );
    }

    #[test]
    fn tdx_pads_the_launch_data_and_no_path_adds_a_property() {
        let path = "/run/a\",\"attributes\":1";
        let object = object(&tdx(&QuoteService::Unix(path.into()), [7; 32]));
        assert_eq!(
            STANDARD.decode(object["mrconfigid"].as_str().unwrap()).unwrap(),
            [&[7; 32][..], &[0; 16]].concat()
        );
        assert_eq!(object["quote-generation-socket"]["path"], path);
    }
}

//! What a host has and lacks, each with its cure.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde::Serialize;
use tcx_evidence::Platform;

use crate::{Machine, QuoteService};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    /// It could not be checked.
    Unknown,
    Missing,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub name: &'static str,
    pub state: State,
    pub detail: String,
    /// Empty if all is well.
    pub cure: String,
}

/// The software that the Host Service is set to use.
pub struct Tools {
    pub qemu: PathBuf,
    pub vsock_backend: PathBuf,
    pub guests: PathBuf,
    pub quote_service: QuoteService,
}

/// Sapphire Rapids, Emerald Rapids, Granite Rapids (two), Sierra Forest and Clearwater Forest.
const TDX_MODELS: [u32; 6] = [0x8f, 0xcf, 0xad, 0xae, 0xaf, 0xdd];

fn finding(name: &'static str, is_ok: bool, detail: impl Into<String>, cure: impl Into<String>) -> Finding {
    let (state, cure) = if is_ok { (State::Ok, String::new()) } else { (State::Missing, cure.into()) };
    Finding { name, state, detail: detail.into(), cure }
}

impl Machine {
    /// The platform that this CPU's maker offers, and all that it needs.
    pub fn examine(&self, tools: &Tools) -> (Platform, Vec<Finding>) {
        let (platform, mut findings) = self.hardware();
        findings.extend(self.software(platform, tools));
        (platform, findings)
    }

    /// What `platform` needs besides its hardware.
    pub fn software(&self, platform: Platform, tools: &Tools) -> Vec<Finding> {
        let mut findings = vec![
            qemu(&tools.qemu, platform),
            self.vsock(&tools.vsock_backend),
            self.device("network", "/dev/net/tun", "run `modprobe tun`"),
        ];
        findings.extend((platform == Platform::Tdx).then(|| self.quote_service(&tools.quote_service)));
        let guests = tools.guests.join(platform.to_string());
        let is_installed =
            ["agent", "root-vm"].iter().all(|role| guests.join(role).join("firmware.fd").is_file());
        let detail = format!(
            "{} {}",
            guests.display(),
            if is_installed { "has the guest images" } else { "lacks the guest images" }
        );
        findings.push(finding(
            "guests",
            is_installed,
            detail,
            format!("build them with `guest-image/release {}`", tools.guests.display()),
        ));
        findings
    }

    pub(crate) fn hardware(&self) -> (Platform, Vec<Finding>) {
        let cpu = self.cpu();
        let is_intel = cpu.vendor == "GenuineIntel";
        let (platform, is_capable, flag, parameter, kernel, settings) = match is_intel {
            true => (
                Platform::Tdx,
                cpu.has("tdx_host_platform") || (cpu.family == 6 && TDX_MODELS.contains(&cpu.model)),
                "tdx_host_platform",
                "kvm_intel/parameters/tdx",
                "Linux 6.16 or later with `kvm_intel.tdx=1 nohibernate`, and check `dmesg | grep -i tdx`",
                "VT-x, TME, TME-MT, TDX, the SEAM loader and SGX, with at least one TDX key",
            ),
            false => (
                Platform::Snp,
                cpu.product().is_some(),
                "sev_snp",
                "kvm_amd/parameters/sev_snp",
                "Linux 6.11 or later with `kvm_amd.sev_snp=1` and the IOMMU not in passthrough mode, and check `dmesg | grep -i sev`",
                "SVM, SMEE, the IOMMU, SEV-SNP and its memory coverage, with a minimum SEV ASID above 1",
            ),
        };
        let name = platform.describe();
        let is_set_up = cpu.can_virtualise() && cpu.has(flag);
        let (offers, cure) = match (is_set_up, cpu.has("hypervisor")) {
            (true, _) => (format!("the CPU offers {name}"), String::new()),
            (false, true) => {
                (format!("this is a VM, whose CPU does not offer {name}"), "use a bare-metal machine".into())
            }
            (false, false) => {
                (format!("the CPU does not offer {name}"), format!("in the BIOS, turn on {settings}"))
            }
        };
        let is_on = matches!(self.read(&format!("/sys/module/{parameter}")).as_deref(), Some("Y" | "1"));
        let release = self.read("/proc/sys/kernel/osrelease").unwrap_or_default();

        let mut findings = vec![
            finding(
                "cpu",
                is_capable,
                format!("{:?} is {}a model with {name}", cpu.name, if is_capable { "" } else { "not " }),
                "use an AMD EPYC of the 3rd to 5th generation, or an Intel Xeon of the 4th or later",
            ),
            finding("firmware", is_set_up, offers, cure),
            finding(
                "kernel",
                is_on,
                format!("KVM in Linux {release} has {name} {}", if is_on { "on" } else { "off" }),
                format!("boot {kernel}"),
            ),
            self.device(
                "kvm",
                "/dev/kvm",
                &format!("run `modprobe {}`", if is_intel { "kvm_intel" } else { "kvm_amd" }),
            ),
        ];
        findings.extend(
            (!is_intel).then(|| {
                self.device("sev", "/dev/sev", "run `modprobe ccp`, and install AMD's SEV firmware")
            }),
        );
        (platform, findings)
    }

    fn device(&self, name: &'static str, path: &str, cure: &str) -> Finding {
        let exists = self.path(path).exists();
        finding(name, exists, format!("{path} {}", if exists { "exists" } else { "is missing" }), cure)
    }

    fn vsock(&self, backend: &Path) -> Finding {
        let kernel = self.device(
            "vsock",
            "/dev/vhost-vsock",
            &format!("run `modprobe vhost_vsock`, or install {}", backend.display()),
        );
        if kernel.state == State::Missing && output(backend, &["--version"]).is_some() {
            return finding(
                "vsock",
                true,
                format!("{} stands in for /dev/vhost-vsock", backend.display()),
                "",
            );
        }
        kernel
    }

    fn quote_service(&self, service: &QuoteService) -> Finding {
        const CURE: &str = "install and start Intel's quote generation service (tdx-qgs), with a PCCS, and name it as `quote_service`";
        match service {
            QuoteService::Unix(path) => self.device("quotes", &path.to_string_lossy(), CURE),
            QuoteService::Vsock(_) => Finding {
                name: "quotes",
                state: State::Unknown,
                detail: format!("{service} was not tried"),
                cure: CURE.into(),
            },
        }
    }
}

fn qemu(program: &Path, platform: Platform) -> Finding {
    let (least, object) =
        if platform == Platform::Tdx { ((10, 1), "tdx-guest") } else { ((10, 0), "sev-snp-guest") };
    let cure = format!("install QEMU {}.{} or later, built with {object}", least.0, least.1);
    let version = output(program, &["--version"]).and_then(|text| {
        let mut numbers = text.split_once("version ")?.1.split(|c: char| !c.is_ascii_digit());
        Some((numbers.next()?.parse::<u32>().ok()?, numbers.next()?.parse::<u32>().ok()?))
    });
    let Some(version) = version else {
        return finding("qemu", false, format!("{} does not run", program.display()), cure);
    };
    let has_object = output(program, &["-object", "help"])
        .is_some_and(|objects| objects.split_whitespace().any(|name| name == object));
    let detail =
        format!("QEMU {}.{} {} {object}", version.0, version.1, if has_object { "has" } else { "lacks" });
    finding("qemu", has_object && version >= least, detail, cure)
}

fn output(program: &Path, arguments: &[&str]) -> Option<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into())
}

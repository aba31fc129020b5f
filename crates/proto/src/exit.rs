//! The fixed codes with which a guest ends QEMU. They hold no secret, and need no console.

use tcx_pki::{Refusal, refusal};

/// Why PID 1 stopped its VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Setup = 0x31,
    NoHost = 0x32,
    Refused = 0x33,
    Panic = 0x34,
    NoProcessor = 0x35,
}

/// What QEMU's exit status says about the guest, if the guest chose it.
pub fn explain(qemu_status: i32) -> Option<Refusal> {
    const REINSTALL: &str = "reinstall the tcx guest images";
    // isa-debug-exit turns the value V into the status 2V + 1.
    if qemu_status & 1 == 0 {
        return None;
    }
    Some(match qemu_status >> 1 {
        0x10 => refusal!(
            Firmware,
            "the firmware refused the kernel: it is not the one that the firmware was built for; {REINSTALL}"
        ),
        0x11 => refusal!(
            Firmware,
            "the firmware refused the kernel command line: it is not the one that the firmware was built for; {REINSTALL}"
        ),
        0x12 => refusal!(
            Firmware,
            "the firmware refused an initrd: tcx guests have none; remove it from QEMU's arguments"
        ),
        0x13 => refusal!(
            Firmware,
            "the firmware refused a shim or another boot blob: it starts only its kernel; remove the blob from QEMU's arguments"
        ),
        0x14 => refusal!(
            Firmware,
            "the firmware could not start the kernel: the VM has too little memory; give it more"
        ),
        0x15 => refusal!(Firmware, "the firmware was given no kernel; {REINSTALL}"),
        0x16 => refusal!(
            Firmware,
            "the firmware refused the VM's memory map (the TD HOB): it takes only what QEMU writes; use an unmodified QEMU"
        ),
        0x20 => refusal!(GuestFailed, "the guest kernel panicked; the VM may have too little memory"),
        0x21 => refusal!(
            GuestRoot,
            "a block of the guest's root file system was changed, and dm-verity stopped the VM; {REINSTALL}"
        ),
        0x31 => refusal!(GuestFailed, "the guest could not set itself up; run a debug guest to see why"),
        0x32 => refusal!(
            GuestFailed,
            "the guest could not reach the Host Service over vsock; check the vsock back end"
        ),
        0x33 => refusal!(GuestFailed, "the guest was refused a certificate"),
        0x34 => refusal!(GuestFailed, "the guest's first process panicked; run a debug guest to see why"),
        0x35 => refusal!(
            GuestFailed,
            "the guest found no SEV-SNP or TDX to attest it; run `tcx doctor`, and check that the guest images are this platform's"
        ),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_stop_has_a_message_of_its_own() {
        let stops = [Stop::Setup, Stop::NoHost, Stop::Refused, Stop::Panic, Stop::NoProcessor]
            .map(|stop| stop as i32);
        let values: Vec<i32> = (0x10..=0x16).chain([0x20, 0x21]).chain(stops).collect();
        let messages: std::collections::HashSet<_> =
            values.iter().map(|value| explain(value * 2 + 1).unwrap().message).collect();
        assert_eq!(messages.len(), values.len());
        assert_eq!(explain(0), None);
        assert_eq!(explain(1), None);
    }
}

//! OVMF's table, and the SEV and TDX metadata. The input is the firmware's end.
#![no_main]

use tcx_evidence::measure::{CpuModel, DirectBoot, SnpFirmware, mrtd};
use tcx_pki::Digest;

libfuzzer_sys::fuzz_target!(|end: &[u8]| {
    let firmware = [&vec![0; end.len().next_multiple_of(4096) - end.len()], end].concat();
    let _ = mrtd(&firmware);
    if let Ok(firmware) = SnpFirmware::parse(&firmware) {
        let boot =
            DirectBoot { kernel: Digest([0; 32]), initrd: Digest([0; 32]), command_line: String::new() };
        for boot in [None, Some(&boot)] {
            let digests = firmware.digests(2, &CpuModel::default(), 1, boot);
            assert!(digests.is_err() || digests.is_ok_and(|digests| digests.len() == 2));
        }
    }
});

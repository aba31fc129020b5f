//! Reports and quotes: raw, hex or base64.
#![no_main]

use tcx_collateral::Need;
use tcx_evidence::{Acceptance, input};
use tcx_pki::Time;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    if let Ok(evidence) = input::evidence(file) {
        let _ = Need::of(&evidence, None, || Ok(Vec::new()));
        // It has neither certificates nor collateral.
        assert!(Acceptance::for_inspection().appraise(&evidence, Time(0)).accepted().is_err());
    }
});

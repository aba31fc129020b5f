//! Bundles, lists of reference values, and what is typed: names of collateral, floors and times.
#![no_main]

use tcx_collateral::{Bundle, Need};
use tcx_evidence::snp::Floor;
use tcx_hardware::release::Values;
use tcx_pki::Time;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (Bundle::parse(text.as_bytes()), Values::parse(text.as_bytes()), text.parse::<Time>());
    if let Ok(need) = text.parse::<Need>() {
        assert_eq!(need.to_string().parse(), Ok(need));
    }
    if let Ok(floor) = text.parse::<Floor>() {
        floor.set_in(&mut Default::default());
    }
});

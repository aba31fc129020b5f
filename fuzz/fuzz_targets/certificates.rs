//! Certificates and CRLs, in PEM or DER, in place of each of a good report's own.
#![no_main]

use std::sync::LazyLock;

use tcx_evidence::{Acceptance, Evidence, Measurement};
use tcx_pki::{Secret, Time};

static GOOD: LazyLock<Evidence> = LazyLock::new(|| {
    let guest = tcx_sim::Chip::from_seed(&Secret::random()).launch(Measurement([0; 48]), [0; 32]);
    guest.evidence(&[0; 64]).expect("the simulator signs")
});

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let mut evidence = GOOD.clone();
    evidence.certificates.remove(file.len() % 3);
    if evidence.add_certificates(file) {
        let acceptance = Acceptance { simulator_root: Some(tcx_sim::root()), ..Acceptance::default() };
        assert!(acceptance.appraise(&evidence, Time(2_000_000_000)).accepted().is_err());
    }
});

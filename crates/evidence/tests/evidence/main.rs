//! The verifier and the measurements, on evidence from real machines and from the simulator.
#![cfg(test)]

mod measure;
mod simulated;
mod snp;
mod tdx;
mod vectors;

use proptest::test_runner::{Config, RngSeed};
use tcx_evidence::{Appraisal, Outcome};

fn seeded(cases: u32) -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(cases) }
}

/// The names of the checks that failed.
fn failures(appraisal: &Appraisal) -> Vec<&'static str> {
    let failed: Vec<_> = appraisal
        .checks()
        .iter()
        .filter(|check| check.result == Outcome::Fail)
        .map(|check| check.name)
        .collect();
    assert_eq!(failed.is_empty(), appraisal.accepted().is_ok(), "{appraisal:?}");
    failed
}

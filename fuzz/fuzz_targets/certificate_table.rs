//! The table that a host attaches to an SNP report.
#![no_main]

libfuzzer_sys::fuzz_target!(|table: &[u8]| {
    for item in tcx_evidence::snp::certificate_table(table).unwrap_or_default() {
        assert!(item.len() <= table.len());
    }
});

//! The tests that span the parts of tcx are in `tests/`.

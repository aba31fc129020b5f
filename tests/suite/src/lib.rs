//! Tests that span the parts of tcx.

//! The tcx command.
fn main() {}

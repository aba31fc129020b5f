//! The Root VM of the `sim` platform.

use tcx_guest::{pid1, simulated::Simulated};

fn main() {
    pid1::run(|host| Ok(Box::new(Simulated(host))), tcx_root_vm::main)
}

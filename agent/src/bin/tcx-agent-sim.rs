//! The agent of the `sim` platform.

use tcx_guest::{pid1, simulated::Simulated};

fn main() {
    tcx_agent::run_tool();
    pid1::run(|host| Ok(Box::new(Simulated(host))), tcx_agent::main)
}

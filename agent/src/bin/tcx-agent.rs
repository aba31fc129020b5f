//! The agent of SEV-SNP and TDX.

use tcx_guest::{hardware::Hardware, pid1};

fn main() {
    tcx_agent::run_tool();
    pid1::run(|_| Ok(Box::new(Hardware::open()?)), tcx_agent::main)
}

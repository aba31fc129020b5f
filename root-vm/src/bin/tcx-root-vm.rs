//! The Root VM of SEV-SNP and TDX.

use tcx_guest::{hardware::Hardware, pid1};

fn main() {
    pid1::run(|_| Ok(Box::new(Hardware::open()?)), tcx_root_vm::main)
}

//! QEMU: how it is started, and how it is told things afterwards.

mod command;
mod qmp;

pub use command::{Plan, VsockDevice};
pub use qmp::{Access, Qmp};

//! Sizes on which the shim and the Host Service must agree.

/// The least memory of a container's VM.
pub const LEAST_VM_MIB: u32 = 192;
/// What a VM's QEMU and helpers need on the host. It is part of the runtime classes' overhead.
pub const BESIDE_VM_MIB: u64 = 160;

//! The seccomp filter that every container inherits, under whatever profile it has itself.
//!
//! Through vsock a container could talk to the host behind the grant's back, or pose as its
//! agent. io_uring could make such a socket without the system call.

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

pub fn compile() -> Result<BpfProgram, seccompiler::BackendError> {
    // The kernel reads only the low 32 bits of the family, so only those are compared.
    let vsock = SeccompRule::new(vec![SeccompCondition::new(
        0,
        SeccompCmpArgLen::Dword,
        SeccompCmpOp::Eq,
        libc::AF_VSOCK as u64,
    )?])?;
    let rules = [
        (libc::SYS_socket, vec![vsock.clone()]),
        (libc::SYS_socketpair, vec![vsock]),
        (libc::SYS_io_uring_setup, Vec::new()),
    ];
    SeccompFilter::new(
        rules.into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        TargetArch::x86_64,
    )?
    .try_into()
}

/// Applies `program` to this thread. Unlike `seccompiler::apply_filter`, it leaves
/// no-new-privileges alone, which would disable the container's setuid programs.
pub fn apply(program: &BpfProgram) -> std::io::Result<()> {
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: seccompiler's instructions have the layout of `sock_filter`, and the kernel only
    // reads them, during the call.
    match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

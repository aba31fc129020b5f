//! Errors as containerd receives them.

use std::fmt;

use containerd_shim_protos::ttrpc::{self, Code};

/// An error whose kind containerd acts on. Any other is `Unknown` to it, so that a missing grant,
/// say, is never taken for a missing task.
#[derive(Debug)]
pub struct TaskError(Code, String);

pub fn not_found(message: impl Into<String>) -> anyhow::Error {
    TaskError(Code::NOT_FOUND, message.into()).into()
}

pub fn out_of_order(message: impl Into<String>) -> anyhow::Error {
    TaskError(Code::FAILED_PRECONDITION, message.into()).into()
}

pub fn unimplemented(what: &str) -> anyhow::Error {
    TaskError(Code::UNIMPLEMENTED, format!("{what} is not supported yet")).into()
}

pub fn status(error: anyhow::Error) -> ttrpc::Error {
    let code = error.downcast_ref::<TaskError>().map_or(Code::UNKNOWN, |error| error.0);
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, format!("tcx: {error:#}")))
}

impl fmt::Display for TaskError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.1)
    }
}

impl std::error::Error for TaskError {}

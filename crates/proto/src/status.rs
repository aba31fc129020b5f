//! Refusals as gRPC errors.

use std::error::Error;

use tcx_pki::{Code, Refusal};
use tonic::{Response, Status};

use crate::common;

const CODE_KEY: &str = "tcx-code";
const MAX_MESSAGE: usize = 1000;

/// What a service's method returns.
pub type Reply<T> = Result<Response<T>, Status>;

pub fn reply<T>(result: tcx_pki::Result<T>) -> Reply<T> {
    result.map(Response::new).map_err(status_of)
}

pub fn status_of(refusal: Refusal) -> Status {
    let kind = match refusal.code {
        Code::Unavailable => tonic::Code::Unavailable,
        Code::Internal => tonic::Code::Internal,
        Code::NotFound => tonic::Code::NotFound,
        Code::Malformed => tonic::Code::InvalidArgument,
        _ => tonic::Code::PermissionDenied,
    };
    let mut status = Status::new(kind, printable(&refusal.message));
    if let Ok(code) = refusal.code.to_string().parse() {
        status.metadata_mut().insert(CODE_KEY, code);
    }
    status
}

/// Whether the peer itself gave this error, so that calling again would not help.
pub fn is_answer(status: &Status) -> bool {
    status.metadata().contains_key(CODE_KEY)
        || matches!(status.code(), tonic::Code::Unimplemented | tonic::Code::OutOfRange)
}

/// The peer's refusal, or [`Code::Unavailable`] if the call did not get an answer.
pub fn refusal_of(status: Status) -> Refusal {
    match status.metadata().get(CODE_KEY).and_then(|code| code.to_str().ok()) {
        Some(code) => Refusal::new(Code::parse(code), printable(status.message())),
        None if status.code() == tonic::Code::Unimplemented => {
            Refusal::new(Code::UnsupportedVersion, "the peer does not know this call; upgrade it")
        }
        None if status.code() == tonic::Code::OutOfRange => {
            Refusal::new(Code::Malformed, printable(status.message()))
        }
        None => {
            let cause = std::iter::successors(status.source(), |&error| error.source()).last();
            let cause = cause.map_or_else(|| status.message().to_owned(), ToString::to_string);
            Refusal::new(Code::Unavailable, format!("the connection failed: {}", printable(&cause)))
        }
    }
}

/// A peer's words end up on terminals and in logs: they are short, and on one line.
fn printable(message: &str) -> String {
    message.chars().take(MAX_MESSAGE).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

impl From<Refusal> for common::Refusal {
    fn from(refusal: Refusal) -> Self {
        Self { code: refusal.code.to_string(), message: refusal.message }
    }
}

impl From<common::Refusal> for Refusal {
    fn from(refusal: common::Refusal) -> Self {
        Self::new(Code::parse(&refusal.code), printable(&refusal.message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_keeps_its_code_and_loses_control_characters() {
        let back = refusal_of(status_of(Refusal::new(Code::SpentVm, "a\x1b[2Jb\n")));
        assert_eq!(back, Refusal::new(Code::SpentVm, "a [2Jb "));
        assert_eq!(refusal_of(Status::unknown("reset")).code, Code::Unavailable);
    }
}

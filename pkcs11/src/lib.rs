//! A PKCS#11 module for the agent's key service. It holds no key: each operation is a request on the socket.
//!
//! It has one slot, whose token `tcx` needs no PIN. `exports` is the only unsafe code.

mod exports;
mod objects;
mod service;
mod token;

use cryptoki_sys::CK_RV;

type Result<T> = std::result::Result<T, CK_RV>;

fn require(condition: bool, otherwise: CK_RV) -> Result<()> {
    if condition { Ok(()) } else { Err(otherwise) }
}

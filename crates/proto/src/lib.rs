//! The messages and services of tcx. `proto/` describes each.
#![forbid(unsafe_code)]

mod convert;
pub mod dns;
pub mod exit;
pub mod ports;
pub mod sizes;
mod status;
mod version;

pub use convert::{optional_digest, required};
pub use generated::{
    agent::v1 as agent, common::v1 as common, deploy::v1 as deploy, guest_host::v1 as guest_host,
    host::v1 as host, root_vm::v1 as root_vm,
};
pub use prost::Message;
pub use status::{Reply, is_answer, refusal_of, reply, status_of};

#[allow(clippy::all)]
mod generated {
    macro_rules! packages {
        ($($name:ident),*) => {$(
            pub mod $name {
                pub mod v1 {
                    include!(concat!(env!("OUT_DIR"), "/tcx.", stringify!($name), ".v1.rs"));
                }
            }
        )*};
    }
    packages!(agent, common, deploy, guest_host, host, root_vm);
}

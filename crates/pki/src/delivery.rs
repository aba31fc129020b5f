//! A bound VM's request for what its grant gives it beyond its images, and the Deploy Service's answer.
//! Both pass through the host.

use serde::{Deserialize, Serialize};

use crate::{Digest, Document, Role};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    pub version: u32,
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    /// The `state` of the last delivery that the VM took.
    pub known: Option<Digest>,
}

impl Document for Order {
    const KIND: &'static str = "order";
    const SIGNER: Role = Role::Vm;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeliveryNote {
    pub version: u32,
    /// The id of the VM's key.
    pub vm: Digest,
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    /// It changes whenever one of the secrets is set, and says nothing of their values.
    pub state: Digest,
    /// The digest of the parcel, which is encrypted to the VM. That is empty if the VM knows this state.
    pub parcel: Digest,
}

impl DeliveryNote {
    /// The context in which the parcel is encrypted.
    pub const CONTEXT: &[u8] = b"tcx v1 parcel";
}

impl Document for DeliveryNote {
    const KIND: &'static str = "delivery note";
    const SIGNER: Role = Role::Service;
}

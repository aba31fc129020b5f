//! What the Deploy Service and hosts sign.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Digest, Document, Domain, GuestKey, Name, Peer, Result, Role, Time, refusal, require};

/// The Deploy Service's clock, in answer to one question.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SignedTime {
    pub version: u32,
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    pub unix_millis: u64,
}

impl Document for SignedTime {
    const KIND: &'static str = "time";
    const SIGNER: Role = Role::Service;
}

impl SignedTime {
    /// Verifies the answer to the question `nonce`.
    pub fn open(domain: &Domain, bytes: &[u8], nonce: &[u8; 32]) -> Result<Self> {
        let signed = domain.open_undated::<Self>(bytes)?;
        require!(
            signed.nonce == *nonce,
            ReplayedEvidence,
            "the signed time answers another question: it was replayed"
        );
        signed.signer.valid_at(Time(signed.unix_millis / 1000))?;
        Ok(signed.document)
    }
}

/// The Root VMs that are valid. A later list has a number that is no smaller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RootVmList {
    pub version: u32,
    pub number: u64,
    pub expires: Time,
    /// The ids of their keys.
    pub keys: Vec<Digest>,
}

impl Document for RootVmList {
    const KIND: &'static str = "list of Root VMs";
    const SIGNER: Role = Role::Service;
}

impl RootVmList {
    /// Checks that `vm` was certified by a Root VM on this list, and gives that Root VM.
    pub fn vouch_for_vm<'a>(&self, vm: &'a Peer, now: Time) -> Result<&'a Peer> {
        let root_vm = vm
            .issuer
            .as_deref()
            .ok_or_else(|| refusal!(WrongRole, "the certificate is not a container VM's"))?;
        require!(
            now <= self.expires,
            InvalidRootVm,
            "the list of valid Root VMs expired at {}; fetch a new one",
            self.expires
        );
        require!(
            self.keys.contains(&root_vm.key.id()),
            InvalidRootVm,
            "the Root VM of host {} is not on the list of valid ones: it expired, or the host was revoked",
            root_vm.subject.name
        );
        Ok(root_vm)
    }
}

/// A host's word that the guest with this key is its Root VM.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Voucher {
    pub version: u32,
    pub root_vm: Digest,
}

impl Document for Voucher {
    const KIND: &'static str = "voucher";
    const SIGNER: Role = Role::Host;
}

/// Who drives a VM, and whether its host can read it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The host, within a grant that the Deploy Service keeps.
    Granted,
    /// The owner, from another machine.
    Remote,
    /// The host, as its own owner: nothing is hidden from it.
    Local,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The record that a VM was bound, which happens once in its life.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Receipt {
    pub version: u32,
    pub vm: GuestKey,
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    pub owner: Name,
    pub grant: Digest,
    /// The images that the grant names.
    pub images: Vec<Digest>,
    pub mode: Mode,
    pub host: Name,
    pub time: Time,
    /// The digest of the encrypted image keys that go with this receipt.
    pub keys: Digest,
    /// The names that the grant gives.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<Name>,
}

impl Receipt {
    /// The context in which the image keys are encrypted to the VM.
    pub const KEYS_CONTEXT: &[u8] = b"tcx v1 image keys";
}

impl Document for Receipt {
    const KIND: &'static str = "receipt";
    const SIGNER: Role = Role::Service;
}

/// A receipt as it is signed, with what only its VM needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WholeReceipt {
    #[serde(flatten)]
    pub receipt: Receipt,
    /// The ids of the keys that the owner has replaced. The VM obeys none of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub retired_keys: Vec<Digest>,
}

impl Document for WholeReceipt {
    const KIND: &'static str = Receipt::KIND;
    const SIGNER: Role = Receipt::SIGNER;
}

//! What a VM and the Deploy Service tell each other of a persistent volume. Both pass through the host.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Digest, Document, Name, Role};

/// A volume whose holder has been silent for this long can be taken from it.
pub const LEASE: Duration = Duration::from_secs(15);

/// All of a volume, as it was closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Closed {
    pub tags: Digest,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// Nothing has been kept on it, so it may be formatted.
    New,
    Clean(Closed),
    /// It has been written to since any record.
    Dirty,
}

/// Each but the first names the turn that the first was given, so an order that is played again changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    Take,
    Renew {
        turn: u64,
    },
    /// The VM is about to write, and to grow the file system to `bytes`.
    Begin {
        turn: u64,
        bytes: u64,
    },
    /// With no `closed`, the state stays as it is.
    Release {
        turn: u64,
        closed: Option<Closed>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeOrder {
    pub version: u32,
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    pub volume: Name,
    pub step: Step,
}

impl Document for VolumeOrder {
    const KIND: &'static str = "volume order";
    const SIGNER: Role = Role::Vm;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeNote {
    pub version: u32,
    /// The id of the VM's key.
    pub vm: Digest,
    #[serde(with = "hex")]
    pub nonce: [u8; 32],
    /// No other volume has had it, even of the same name.
    pub id: Digest,
    pub turn: u64,
    pub bytes: u64,
    /// What the VM must find. If it is dirty, any copy will do.
    pub expected: State,
    /// The digest of the volume's key as it is encrypted to the VM. Only the first step gets one.
    pub key: Digest,
}

impl VolumeNote {
    /// The context in which the key is encrypted.
    pub const CONTEXT: &[u8] = b"tcx v1 volume key";
}

impl Document for VolumeNote {
    const KIND: &'static str = "volume note";
    const SIGNER: Role = Role::Service;
}

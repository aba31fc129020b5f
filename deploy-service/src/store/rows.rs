//! The rows of the store.

use std::fmt;

use tcx_evidence::{Acceptance, Measurement, Platform, Reference};
use tcx_pki::{Code, Digest, Name, Scope, Time, statements::Mode, volume::State};

pub struct Settings {
    pub address: String,
    pub acceptance: Acceptance,
    /// Encrypted.
    pub authority: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Restore {
    pub backed_up: Time,
    pub restored: Time,
    pub is_confirmed: bool,
}

#[derive(Clone, Debug)]
pub struct ReferenceRow {
    /// Names the values that were added together.
    pub release: String,
    pub reference: Reference,
}

/// What a token enrols.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Member {
    Owner,
    Host,
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

pub struct TokenRow {
    pub member: Member,
    pub name: Name,
    pub expires: Time,
}

pub struct CredentialRow {
    pub key: Digest,
    pub scope: Scope,
    pub created: Time,
    pub expires: Time,
    pub revoked: bool,
}

pub struct ServedNameRow {
    pub owner: Name,
    pub expires: Time,
    pub challenge: Option<Digest>,
}

pub struct FleetTokenRow {
    pub prefix: Name,
    pub remaining: u64,
    pub expires: Time,
}

/// What has been seen of a host. No decision rests on it.
#[derive(Clone, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct HostStatus {
    pub root_vm: Option<SeenRootVm>,
    /// Of the last VM that was bound there.
    pub agent: Option<Measurement>,
    pub refusal: Option<SeenRefusal>,
}

#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SeenRootVm {
    pub time: Time,
    pub expires: Time,
    pub platform: Platform,
    pub measurement: Measurement,
    pub firmware: String,
}

#[derive(Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SeenRefusal {
    pub time: Time,
    pub code: Code,
    pub message: String,
}

#[derive(Clone, Debug)]
pub struct HostRow {
    pub name: Name,
    /// From its first Root VM's evidence.
    pub chip: Option<String>,
    pub address: String,
    pub revoked: bool,
}

/// A grant matches if it meets every condition that is set.
#[derive(Clone, Copy, Default)]
pub struct GrantFilter<'a> {
    pub owner: Option<&'a Name>,
    pub id_prefix: &'a str,
    pub id_after: &'a str,
    pub image: Option<Digest>,
}

pub struct GrantRow {
    pub id: Digest,
    pub owner: Name,
    /// The signed grant, encrypted.
    pub envelope: Vec<u8>,
    pub images: Vec<GrantedImage>,
    pub revoked: bool,
    pub changed: Time,
    /// Counted from the binds in granted mode; a `put` ignores it.
    pub binds: u64,
}

pub struct GrantedImage {
    pub id: Digest,
    pub reference: String,
    /// Encrypted. A revoked grant has none.
    pub key: Option<Vec<u8>>,
}

pub struct BindRow {
    pub key: Digest,
    pub launch: Option<[u8; 32]>,
    pub nonce: [u8; 32],
    pub grant: Digest,
    pub mode: Mode,
    pub receipt: Vec<u8>,
}

pub struct NameRow {
    pub vm: Digest,
    pub name: Name,
    pub owner: Name,
    pub unix_millis: u64,
    pub expires: Time,
    pub registration: Vec<u8>,
}

pub struct VolumeRow {
    pub owner: Name,
    pub name: Name,
    /// Encrypted.
    pub key: Vec<u8>,
    pub record: VolumeRecord,
}

#[derive(serde::Serialize, serde::Deserialize)]
pub struct VolumeRecord {
    pub id: Digest,
    pub bytes: u64,
    pub state: State,
    /// Whether its owner lets the next VM open any copy.
    pub is_accepted: bool,
    /// The size at which it was last opened, below which it cannot be set.
    pub least_bytes: u64,
    /// Random for each take, so that no order fits another turn, or another volume of this name.
    pub turn: u64,
    /// Whether the holder has said that it writes.
    pub has_begun: bool,
    /// The id of a VM's key.
    pub holder: Option<Digest>,
    /// From that VM.
    pub heard: Time,
    /// Where it was last opened.
    pub host: Option<Name>,
}

/// What a bind has in common with an earlier one: the first of these that holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeated {
    Nonce,
    Key,
    Launch,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub time: Time,
    pub kind: String,
    pub actor: String,
    pub detail: String,
}

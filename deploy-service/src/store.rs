//! What the domain remembers. A store keeps rows, and decides nothing.

mod sqlite;

use std::fmt;

use tcx_evidence::{Acceptance, Reference};
use tcx_pki::{Digest, Name, Result, Time, refusal, statements::Mode, volume::State};
use tcx_policy::secrets::SecretName;

pub use sqlite::Sqlite;

pub trait Store: Send + Sync {
    /// Runs `work` as one serialisable transaction. It is durable when this returns `Ok`, and
    /// leaves no trace otherwise.
    fn transaction(&self, work: &mut dyn FnMut(&dyn Tables) -> Result<()>) -> Result<()>;
}

pub(crate) fn transact<T>(store: &dyn Store, work: impl FnOnce(&dyn Tables) -> Result<T>) -> Result<T> {
    let (mut work, mut value) = (Some(work), None);
    store.transaction(&mut |tables| {
        value = work.take().map(|work| work(tables)).transpose()?;
        Ok(())
    })?;
    value.ok_or_else(|| refusal!(Internal, "the store did not run the transaction exactly once"))
}

/// The rows, within a transaction. A `put` inserts or replaces.
pub trait Tables {
    fn settings(&self) -> Result<Option<Settings>>;
    fn put_settings(&self, settings: &Settings) -> Result<()>;

    fn references(&self) -> Result<Vec<ReferenceRow>>;
    fn put_reference(&self, row: &ReferenceRow) -> Result<()>;
    /// Gives how many there were.
    fn remove_references(&self, release: &str) -> Result<usize>;

    fn put_token(&self, digest: Digest, row: &TokenRow) -> Result<()>;
    fn take_token(&self, digest: Digest) -> Result<Option<TokenRow>>;

    fn has_owner(&self, name: &Name) -> Result<bool>;
    fn put_owner(&self, name: &Name, key: Digest) -> Result<()>;

    /// In order of name.
    fn hosts(&self) -> Result<Vec<HostRow>>;
    fn host(&self, name: &Name) -> Result<Option<HostRow>>;
    fn host_with_chip(&self, chip: &str) -> Result<Option<HostRow>>;
    fn put_host(&self, row: &HostRow) -> Result<()>;

    /// Also forgets those that have expired.
    fn put_root_vm(&self, key: Digest, host: &Name, expires: Time, now: Time) -> Result<()>;
    /// The keys of those that have not expired, on hosts that are not revoked.
    fn root_vms(&self, now: Time) -> Result<Vec<Digest>>;

    /// At most `limit`, in order of id.
    fn grants(&self, filter: GrantFilter<'_>, limit: u32) -> Result<Vec<GrantRow>>;
    fn put_grant(&self, row: &GrantRow) -> Result<()>;

    /// The earlier bind that has one of these values.
    fn earlier_bind(
        &self,
        nonce: &[u8; 32],
        key: Digest,
        launch: Option<[u8; 32]>,
    ) -> Result<Option<Repeated>>;
    fn put_bind(&self, row: &BindRow) -> Result<()>;
    fn receipt(&self, vm: Digest) -> Result<Option<Vec<u8>>>;
    /// Records that `later` has the disk of `earlier`. False if another VM has had it.
    fn resume_disk(&self, earlier: Digest, later: Digest) -> Result<bool>;

    /// Unless the VM has a later one of that name. Also forgets those from before `oldest`.
    fn put_name(&self, row: &NameRow, oldest: Time) -> Result<()>;
    /// At most `limit` registrations that have not expired, the latest first, each with its VM's receipt.
    fn names(
        &self,
        owner: &Name,
        name: Option<&Name>,
        now: Time,
        limit: u32,
    ) -> Result<Vec<(Vec<u8>, Vec<u8>)>>;

    /// Values are encrypted.
    fn secret(&self, owner: &Name, name: &SecretName) -> Result<Option<Vec<u8>>>;
    fn put_secret(&self, owner: &Name, name: &SecretName, value: &[u8], now: Time) -> Result<()>;
    /// False if there was none.
    fn remove_secret(&self, owner: &Name, name: &SecretName) -> Result<bool>;
    /// In order, with when each was put.
    fn secret_names(&self, owner: &Name) -> Result<Vec<(SecretName, Time)>>;

    /// In order of name: all of the owner's, or the one.
    fn volumes(&self, owner: &Name, name: Option<&Name>) -> Result<Vec<VolumeRow>>;
    fn put_volume(&self, row: &VolumeRow) -> Result<()>;
    fn remove_volume(&self, owner: &Name, name: &Name) -> Result<()>;

    fn append(&self, event: &Event) -> Result<()>;
    /// At most `limit` events after the one numbered `after`, with their numbers.
    fn events(&self, after: u64, limit: u32) -> Result<Vec<(u64, Event)>>;
    fn last_event(&self) -> Result<u64>;
}

pub struct Settings {
    pub address: String,
    pub acceptance: Acceptance,
    /// Encrypted.
    pub authority: Vec<u8>,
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

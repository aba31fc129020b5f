//! What the domain remembers. A store keeps rows, and decides nothing.

mod copy;
mod postgres;
mod rows;
mod sql;
mod sqlite;
mod tables;

use tcx_pki::{Digest, Name, Result, Time, refusal};
use tcx_policy::secrets::SecretName;

pub(crate) use copy::copy;
pub use postgres::Postgres;
pub use rows::*;
pub use sql::{Row, Sql, Value};
pub use sqlite::Sqlite;

pub trait Store: Send + Sync {
    /// Runs `work` as one serialisable transaction. It is durable when this returns `Ok`, and
    /// leaves no trace otherwise.
    fn transaction(&self, work: &mut dyn FnMut(&dyn Tables) -> Result<()>) -> Result<()>;

    /// For `work` that only reads, and may take long: it sees one moment, and keeps nobody waiting.
    fn snapshot(&self, work: &mut dyn FnMut(&dyn Tables) -> Result<()>) -> Result<()> {
        self.transaction(work)
    }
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
    /// For copying them all.
    fn sql(&self) -> &dyn Sql;

    fn settings(&self) -> Result<Option<Settings>>;
    fn put_settings(&self, settings: &Settings) -> Result<()>;
    fn restore(&self) -> Result<Option<Restore>>;
    fn put_restore(&self, restore: &Restore) -> Result<()>;

    fn references(&self) -> Result<Vec<ReferenceRow>>;
    fn put_reference(&self, row: &ReferenceRow) -> Result<()>;
    /// Gives how many there were.
    fn remove_references(&self, release: &str) -> Result<usize>;

    fn put_token(&self, digest: Digest, row: &TokenRow) -> Result<()>;
    fn take_token(&self, digest: Digest) -> Result<Option<TokenRow>>;
    /// Whether a host's token that has not expired has this name.
    fn has_token_for(&self, host: &Name, now: Time) -> Result<bool>;
    fn fleet_token(&self, digest: Digest) -> Result<Option<FleetTokenRow>>;
    /// In place of any that has its prefix.
    fn put_fleet_token(&self, digest: Digest, row: &FleetTokenRow) -> Result<()>;

    fn has_owner(&self, name: &Name) -> Result<bool>;
    fn put_owner(&self, name: &Name, key: Digest) -> Result<()>;
    /// In order, with each host's own.
    fn owners(&self) -> Result<Vec<Name>>;
    /// The id of the key that it was last given a certificate for.
    fn owner_key(&self, name: &Name) -> Result<Option<Digest>>;
    fn retire_key(&self, owner: &Name, key: Digest, successor: Digest) -> Result<()>;
    fn reinstate_key(&self, owner: &Name, key: Digest) -> Result<()>;
    /// The key that replaced this one, if any has.
    fn successor(&self, owner: &Name, key: Digest) -> Result<Option<Digest>>;
    /// In order.
    fn retired_keys(&self, owner: &Name) -> Result<Vec<Digest>>;

    /// The oldest first: all of the owner's, or the one with this key.
    fn credentials(&self, owner: &Name, key: Option<Digest>) -> Result<Vec<CredentialRow>>;
    fn put_credential(&self, owner: &Name, row: &CredentialRow) -> Result<()>;

    /// In order of digest, each with its origin.
    fn origins(&self, owner: &Name, image: Digest) -> Result<Vec<(String, String)>>;
    fn put_origin(&self, owner: &Name, image: Digest, digest: &str, origin: &str) -> Result<()>;

    fn served_name(&self, name: &str) -> Result<Option<ServedNameRow>>;
    fn put_served_name(&self, name: &str, row: &ServedNameRow) -> Result<()>;
    /// It is encrypted.
    fn acme_key(&self, owner: &Name) -> Result<Option<Vec<u8>>>;
    fn put_acme_key(&self, owner: &Name, key: &[u8]) -> Result<()>;

    /// In order of name.
    fn hosts(&self) -> Result<Vec<HostRow>>;
    fn host(&self, name: &Name) -> Result<Option<HostRow>>;
    fn host_with_chip(&self, chip: &str) -> Result<Option<HostRow>>;
    fn put_host(&self, row: &HostRow) -> Result<()>;
    fn host_status(&self, name: &Name) -> Result<HostStatus>;
    /// In order of name.
    fn host_statuses(&self) -> Result<Vec<(HostRow, HostStatus)>>;
    fn put_host_status(&self, name: &Name, status: &HostStatus) -> Result<()>;
    /// An encoded `Evidence`, and when it was shown.
    fn host_evidence(&self, name: &Name) -> Result<Option<(Time, Vec<u8>)>>;
    fn put_host_evidence(&self, name: &Name, time: Time, evidence: &[u8]) -> Result<()>;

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
    /// That of this VM's bind with this nonce, unless it is from before `oldest`. It is encrypted.
    fn answer(&self, vm: Digest, nonce: &[u8; 32], oldest: Time) -> Result<Option<Vec<u8>>>;
    /// Also forgets those from before `oldest`.
    fn put_answer(&self, vm: Digest, binding: &[u8], now: Time, oldest: Time) -> Result<()>;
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

    fn volume_owners(&self) -> Result<Vec<Name>>;
    /// In order of name: all of the owner's, or the one.
    fn volumes(&self, owner: &Name, name: Option<&Name>) -> Result<Vec<VolumeRow>>;
    fn put_volume(&self, row: &VolumeRow) -> Result<()>;
    fn remove_volume(&self, owner: &Name, name: &Name) -> Result<()>;

    fn append(&self, event: &Event) -> Result<()>;
    /// At most `limit` events after the one numbered `after`, with their numbers.
    fn events(&self, after: u64, limit: u32) -> Result<Vec<(u64, Event)>>;
    fn last_event(&self) -> Result<u64>;
}

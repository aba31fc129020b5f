//! The store in PostgreSQL, which replicas share. Their transactions take turns, on one lock.

mod connection;

use std::{
    path::Path,
    sync::{Mutex, PoisonError},
};

use tcx_pki::Result;

use self::connection::{Connection, Server};
use super::{
    Store, Tables,
    sql::{Sql, pending, values},
    tables::Rows,
};

/// A database at version N has had the first N. One that was released never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/postgres/0001-initial.sql"),
    include_str!("migrations/postgres/0002-credentials-and-clients.sql"),
];

/// Each statement sees all that was committed before the lock was won.
const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; LOCK TABLE schema_version IN EXCLUSIVE MODE";
const BEGIN_SNAPSHOT: &str =
    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 0";
/// There may be no table to lock yet. The number is "tcx" in ASCII.
const BEGIN_MIGRATION: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock(7627640);
    CREATE TABLE IF NOT EXISTS schema_version (version BIGINT NOT NULL); LOCK TABLE schema_version IN EXCLUSIVE MODE";

pub struct Postgres {
    server: Server,
    /// A transaction takes it, and puts it back only once it has ended.
    idle: Mutex<Option<Connection>>,
}

impl Postgres {
    /// `address` is a URL or a list of settings, as libpq takes them. Unless the server is on this
    /// machine, it must have a certificate from the authority in the PEM file `authority`.
    pub fn open(address: &str, authority: Option<&Path>) -> Result<Self> {
        let store = Self { server: Server::new(address, authority)?, idle: Mutex::default() };
        store.within(BEGIN_MIGRATION, |connection| {
            let rows = connection.query("SELECT coalesce(max(version), 0) FROM schema_version", &[])?;
            for (number, migration) in pending(MIGRATIONS, rows.first().map_or(Ok(0), |row| row.number(0))?)?
            {
                connection.execute(migration)?;
                connection.query("INSERT INTO schema_version VALUES (?1)", values![number])?;
            }
            Ok(())
        })?;
        Ok(store)
    }

    fn within(&self, begin: &'static str, work: impl FnOnce(&Connection) -> Result<()>) -> Result<()> {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        // The server may have restarted since the last.
        let connection = match idle.take().filter(|connection| connection.execute(begin).is_ok()) {
            Some(connection) => connection,
            None => {
                self.server.connect().and_then(|connection| connection.execute(begin).map(|()| connection))?
            }
        };
        let outcome = work(&connection);
        let ended = connection.execute(if outcome.is_ok() { "COMMIT" } else { "ROLLBACK" });
        *idle = ended.is_ok().then_some(connection);
        outcome.and(ended)
    }
}

impl Store for Postgres {
    fn transaction(&self, work: &mut dyn FnMut(&dyn Tables) -> Result<()>) -> Result<()> {
        self.within(BEGIN, |connection| work(&Rows(connection)))
    }

    fn snapshot(&self, work: &mut dyn FnMut(&dyn Tables) -> Result<()>) -> Result<()> {
        self.within(BEGIN_SNAPSHOT, |connection| work(&Rows(connection)))
    }
}

//! The store as one SQLite file.

mod tables;

use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rusqlite::{Connection, OpenFlags, TransactionBehavior};
use tcx_pki::{Refusal, Result, refusal, require};

use super::{Store, Tables};

/// A database at version N has had the first N. One that was released never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/0001-initial.sql"),
    include_str!("migrations/0002-kept-disks.sql"),
    include_str!("migrations/0003-names.sql"),
    include_str!("migrations/0004-secrets.sql"),
    include_str!("migrations/0005-volumes.sql"),
];

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Sqlite(Mutex<Connection>);

impl Sqlite {
    /// Opens the file, which is made, for its owner alone, if it does not exist.
    pub fn create(path: &Path) -> Result<Self> {
        File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)
            .map_err(|e| refusal!(Internal, "cannot create {}: {e}", path.display()))?;
        Self::open(path)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut connection =
                Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(failed)?;
            connection.busy_timeout(BUSY_TIMEOUT).map_err(failed)?;
            // A bind must be on disk before its keys leave.
            let pragmas = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON";
            connection.execute_batch(pragmas).map_err(failed)?;
            migrate(&mut connection, MIGRATIONS)?;
            Ok(Self(Mutex::new(connection)))
        };
        open().map_err(|e: Refusal| e.context(path.display()))
    }
}

impl Store for Sqlite {
    fn transaction(&self, work: &mut dyn FnMut(&dyn Tables) -> Result<()>) -> Result<()> {
        let mut connection = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let transaction =
            connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
        work(&tables::Rows(&transaction))?;
        transaction.commit().map_err(failed)
    }
}

fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
    let version: u32 =
        transaction.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
    let newest = migrations.len();
    require!(
        version as usize <= newest,
        UnsupportedVersion,
        "the database has version {version}, and this release reads up to {newest}; upgrade tcx-deploy"
    );
    for (number, migration) in (1u32..).zip(migrations).skip(version as usize) {
        transaction
            .execute_batch(migration)
            .and_then(|()| transaction.pragma_update(None, "user_version", number))
            .map_err(failed)?;
    }
    transaction.commit().map_err(failed)
}

fn failed(error: rusqlite::Error) -> Refusal {
    refusal!(Internal, "the Deploy Service's database failed: {error}")
}

#[cfg(test)]
mod tests {
    use tcx_pki::Code;

    use super::*;

    #[test]
    fn a_database_of_the_first_version_keeps_its_rows() {
        let dir = tempfile::tempdir().unwrap();
        let (path, vm) = (dir.path().join("db"), tcx_pki::Digest([1; 32]));
        let mut old = Connection::open(&path).unwrap();
        migrate(&mut old, &MIGRATIONS[..1]).unwrap();
        old.execute("INSERT INTO binds VALUES (?, NULL, x'00', 'g', 'local', x'07')", [vm.to_string()])
            .unwrap();
        let found = crate::store::transact(&Sqlite::open(&path).unwrap(), |tables| {
            Ok((tables.receipt(vm)?, tables.resume_disk(vm, vm)?))
        });
        assert_eq!(found.unwrap(), (Some(vec![7]), true));
    }

    #[test]
    fn migrations_run_once_and_all_or_not_at_all() {
        let mut db = Connection::open_in_memory().unwrap();
        let steps = ["CREATE TABLE t (a); INSERT INTO t VALUES (1)", "UPDATE t SET a = a + 1", "nonsense"];
        let value =
            |db: &Connection| db.query_row("SELECT a FROM t", [], |row| row.get::<_, i64>(0)).unwrap();
        migrate(&mut db, &steps[..1]).unwrap();
        assert!(migrate(&mut db, &steps).is_err());
        assert_eq!(value(&db), 1);
        migrate(&mut db, &steps[..2]).unwrap();
        migrate(&mut db, &steps[..2]).unwrap();
        assert_eq!(value(&db), 2);
        assert_eq!(migrate(&mut db, &steps[..1]).unwrap_err().code, Code::UnsupportedVersion);
    }
}

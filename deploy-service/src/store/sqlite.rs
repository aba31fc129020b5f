//! The store as one SQLite file.

use std::{
    fs::File,
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::{Mutex, PoisonError},
    time::Duration,
};

use rusqlite::{
    Connection, OpenFlags, ToSql, TransactionBehavior, params_from_iter,
    types::{Null, ValueRef},
};
use tcx_pki::{Refusal, Result, refusal};

use super::{
    Store, Tables,
    sql::{Row, Sql, Value, pending},
    tables::Rows,
};

/// A database at version N has had the first N. One that was released never changes.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/0001-initial.sql"),
    include_str!("migrations/0002-kept-disks.sql"),
    include_str!("migrations/0003-names.sql"),
    include_str!("migrations/0004-secrets.sql"),
    include_str!("migrations/0005-volumes.sql"),
    include_str!("migrations/0006-operations.sql"),
    include_str!("migrations/0007-retired-keys.sql"),
    include_str!("migrations/0008-credentials-and-clients.sql"),
];

const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
/// More than there are.
const STATEMENTS: usize = 128;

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
            connection.set_prepared_statement_cache_capacity(STATEMENTS);
            // A bind must be on disk before its keys leave.
            let pragmas = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON";
            connection.execute_batch(pragmas).map_err(failed)?;
            migrate(&mut connection, MIGRATIONS)?;
            Ok(Self(Mutex::new(connection)))
        };
        open().map_err(|e: Refusal| e.context(path.display()))
    }

    /// Leaves all of it in the one file, if nobody else has that open.
    pub fn close(self) -> Result<()> {
        let connection = self.0.into_inner().unwrap_or_else(PoisonError::into_inner);
        // Unlike a close, this fails if the journal cannot be emptied.
        connection.execute_batch("PRAGMA journal_mode = DELETE").map_err(failed)?;
        connection.close().map_err(|(_, error)| failed(error))
    }

    fn within(
        &self,
        behaviour: TransactionBehavior,
        work: &mut dyn FnMut(&dyn Tables) -> Result<()>,
    ) -> Result<()> {
        let mut connection = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let transaction = connection.transaction_with_behavior(behaviour).map_err(failed)?;
        work(&Rows(&*transaction))?;
        transaction.commit().map_err(failed)
    }
}

impl Store for Sqlite {
    fn transaction(&self, work: &mut dyn FnMut(&dyn Tables) -> Result<()>) -> Result<()> {
        self.within(TransactionBehavior::Immediate, work)
    }

    /// Only this process waits for it.
    fn snapshot(&self, work: &mut dyn FnMut(&dyn Tables) -> Result<()>) -> Result<()> {
        self.within(TransactionBehavior::Deferred, work)
    }
}

impl Sql for Connection {
    fn query(&self, sql: &str, params: &[Value]) -> Result<Vec<Row>> {
        let mut statement = self.prepare_cached(sql).map_err(failed)?;
        let columns = 0..statement.column_count();
        let read = |row: &rusqlite::Row<'_>| {
            let value = |column| {
                Ok(match row.get_ref(column)? {
                    ValueRef::Null => Value::Null,
                    ValueRef::Text(_) => Value::Text(row.get(column)?),
                    ValueRef::Blob(bytes) => Value::Bytes(bytes.into()),
                    ValueRef::Integer(_) | ValueRef::Real(_) => Value::Integer(row.get(column)?),
                })
            };
            columns.clone().map(value).collect::<rusqlite::Result<_>>().map(Row)
        };
        statement
            .query_map(params_from_iter(params.iter().map(parameter)), read)
            .and_then(Iterator::collect)
            .map_err(failed)
    }
}

fn parameter(value: &Value) -> &dyn ToSql {
    match value {
        Value::Null => &Null,
        Value::Integer(number) => number,
        Value::Text(text) => text,
        Value::Bytes(bytes) => bytes,
    }
}

fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<()> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate).map_err(failed)?;
    let version: u32 =
        transaction.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
    for (number, migration) in pending(migrations, version.into())? {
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

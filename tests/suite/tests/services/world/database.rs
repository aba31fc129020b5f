//! A new, empty database: a file, or if `$TCX_TEST_POSTGRES` gives a server, a schema there.

use std::{env, fs, path::PathBuf, sync::Arc};

use tcx_deploy::store::{Postgres, Sqlite, Store};
use tcx_pki::{Digest, random};
use tempfile::TempDir;

pub enum Database {
    File(TempDir),
    Schema(String),
}

impl Database {
    pub async fn new() -> Self {
        let Ok(server) = env::var("TCX_TEST_POSTGRES") else {
            return Self::File(tempfile::tempdir().unwrap());
        };
        let schema = format!("s{}", Digest(random()).short());
        let database =
            Self::Schema(format!("{server} application_name={schema} options='-c search_path={schema}'"));
        database.client().await.unwrap().batch_execute(&format!("CREATE SCHEMA {schema}")).await.unwrap();
        database
    }

    /// As another process would.
    pub fn open(&self) -> Arc<dyn Store> {
        match self {
            Self::File(dir) => Arc::new(Sqlite::create(&dir.path().join("db")).unwrap()),
            Self::Schema(address) => Arc::new(Postgres::open(address, None).unwrap()),
        }
    }

    /// Everything that is in its files.
    pub async fn bytes(&self) -> Vec<u8> {
        let files: Vec<PathBuf> = match self {
            Self::File(dir) => ["db", "db-wal"].map(|name| dir.path().join(name)).into(),
            Self::Schema(_) => {
                let client = self.client().await.unwrap();
                client.batch_execute("CHECKPOINT").await.unwrap();
                let sql = "SELECT pg_read_binary_file(pg_relation_filepath(file)) FROM pg_class, unnest(ARRAY[oid, reltoastrelid]) AS file
                           WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace AND file <> 0";
                return client
                    .query(sql, &[])
                    .await
                    .unwrap()
                    .iter()
                    .flat_map(|row| row.get::<_, Vec<u8>>(0))
                    .collect();
            }
        };
        files.iter().flat_map(|file| fs::read(file).unwrap()).collect()
    }

    pub async fn client(&self) -> Option<tokio_postgres::Client> {
        let Self::Schema(address) = self else { return None };
        let (client, connection) = tokio_postgres::connect(address, tokio_postgres::NoTls).await.unwrap();
        tokio::spawn(connection);
        Some(client)
    }
}

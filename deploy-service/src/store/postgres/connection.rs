//! One connection to PostgreSQL, for callers that block.

use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    error::Error,
    net::IpAddr,
    path::Path,
    sync::{Arc, LazyLock, mpsc},
    time::Duration,
};

use bytes::BytesMut;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tcx_pki::{Refusal, Result, refusal, require};
use tokio::{
    runtime::{Builder, Runtime},
    task::AbortHandle,
};
use tokio_postgres::{
    Client, Config, Statement,
    config::{Host, SslMode, TargetSessionAttrs},
    types::{IsNull, ToSql, Type, to_sql_checked},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::store::sql::{Row, Sql, Value};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(30);
/// A replica that hangs or is cut off loses the lock. A bind must be on disk before its keys leave.
const SESSION: &str = "SET idle_in_transaction_session_timeout = '10s'; SET lock_timeout = '25s';
    SET client_min_messages = error;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') <> 'remote_apply'";

/// Its own, since a caller may be on any thread, even one of another runtime.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build());

pub struct Server {
    config: Config,
    tls: MakeRustlsConnect,
}

pub struct Connection {
    client: Arc<Client>,
    task: AbortHandle,
    statements: RefCell<HashMap<String, Statement>>,
    /// After one, the server would answer a COMMIT by rolling back, with no error.
    failure: OnceCell<Refusal>,
}

impl Server {
    pub fn new(address: &str, authority: Option<&Path>) -> Result<Self> {
        // The parser's own error could quote the password.
        let mut config: Config = address.parse().map_err(|_| {
            refusal!(Malformed, "database is not an address; write postgresql://USER:PASSWORD@HOST/DATABASE")
        })?;
        let mut roots = RootCertStore::empty();
        if let Some(path) = authority {
            let certificates =
                CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            roots.add_parsable_certificates(
                certificates
                    .map_err(|e| refusal!(Malformed, "cannot read {} (database_ca): {e}", path.display()))?,
            );
            require!(
                !roots.is_empty(),
                Malformed,
                "{} (database_ca) has no certificate in PEM",
                path.display()
            );
        }
        require!(
            authority.is_some() || is_local(&config) && config.get_ssl_mode() != SslMode::Require,
            Malformed,
            "whoever can pose as the database can take every key, so it needs TLS unless it is at a Unix socket or a loopback address; set database_ca"
        );
        config.ssl_mode(if authority.is_some() { SslMode::Require } else { SslMode::Disable });
        config.connect_timeout(CONNECT_TIMEOUT).target_session_attrs(TargetSessionAttrs::ReadWrite);
        #[allow(deprecated, reason = "ring is the one provider that tcx links")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let tls = tls.map_err(|e| failed(&e))?.with_root_certificates(roots).with_no_client_auth();
        Ok(Self { config, tls: MakeRustlsConnect::new(tls) })
    }

    pub fn connect(&self) -> Result<Connection> {
        let (config, tls) = (self.config.clone(), self.tls.clone());
        let (client, task) = wait(async move {
            let (client, connection) = config.connect(tls).await?;
            Ok((Arc::new(client), tokio::spawn(connection).abort_handle()))
        })?;
        let connection =
            Connection { client, task, statements: RefCell::default(), failure: OnceCell::new() };
        connection.execute(SESSION).map(|()| connection)
    }
}

fn is_local(config: &Config) -> bool {
    let is_local = |host: &Host| match host {
        Host::Unix(_) => true,
        Host::Tcp(name) => name == "localhost" || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()),
    };
    config.get_hosts().iter().all(is_local) && config.get_hostaddrs().iter().all(IpAddr::is_loopback)
}

impl Connection {
    pub fn execute(&self, statements: &'static str) -> Result<()> {
        self.call(|client| async move { client.batch_execute(statements).await })
    }

    fn call<T: Send + 'static, F>(&self, work: impl FnOnce(Arc<Client>) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, tokio_postgres::Error>> + Send + 'static,
    {
        self.failure.get().cloned().map_or(Ok(()), Err)?;
        wait(work(self.client.clone())).map_err(|refusal| self.failure.get_or_init(|| refusal).clone())
    }
}

impl Sql for Connection {
    fn query(&self, sql: &str, params: &[Value]) -> Result<Vec<Row>> {
        let (known, text, params) =
            (self.statements.borrow().get(sql).cloned(), sql.replace('?', "$"), params.to_vec());
        let (statement, rows) = self.call(|client| async move {
            let statement = match known {
                Some(statement) => statement,
                None => client.prepare(&text).await?,
            };
            let params: Vec<&(dyn ToSql + Sync)> = params.iter().map(|value| value as _).collect();
            let rows = client.query(&statement, &params).await?;
            Ok((statement, rows.iter().map(read).collect::<Result<_, _>>()?))
        })?;
        self.statements.borrow_mut().entry(sql.into()).or_insert(statement);
        Ok(rows)
    }
}

/// The server then undoes a transaction that is open.
impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn read(row: &tokio_postgres::Row) -> Result<Row, tokio_postgres::Error> {
    let value = |(index, column): (usize, &tokio_postgres::Column)| {
        let value = match *column.type_() {
            Type::INT4 => row.try_get::<_, Option<i32>>(index)?.map(|number| Value::Integer(number.into())),
            Type::INT8 => row.try_get::<_, Option<_>>(index)?.map(Value::Integer),
            Type::BYTEA => row.try_get::<_, Option<_>>(index)?.map(Value::Bytes),
            _ => row.try_get::<_, Option<_>>(index)?.map(Value::Text),
        };
        Ok(value.unwrap_or(Value::Null))
    };
    row.columns().iter().enumerate().map(value).collect::<Result<_, _>>().map(Row)
}

impl ToSql for Value {
    fn to_sql(&self, kind: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        match self {
            Self::Null => Ok(IsNull::Yes),
            Self::Integer(number) => number.to_sql_checked(kind, out),
            Self::Text(text) => text.to_sql_checked(kind, out),
            Self::Bytes(bytes) => bytes.to_sql_checked(kind, out),
        }
    }

    /// Each kind checks for itself.
    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

fn wait<T: Send + 'static>(
    work: impl Future<Output = Result<T, tokio_postgres::Error>> + Send + 'static,
) -> Result<T> {
    let (sender, answer) = mpsc::channel();
    let task = RUNTIME.as_ref().map_err(|e| failed(e))?.spawn(async move { drop(sender.send(work.await)) });
    let answer = answer.recv_timeout(TIMEOUT);
    task.abort();
    answer.map_err(|e| failed(&e))?.map_err(|e| failed(&e))
}

/// Callers read this, so it leaves out the server's details, which can quote a row.
fn failed(error: &(dyn Error + 'static)) -> Refusal {
    let cause =
        std::iter::successors(Some(error), |&error| error.source()).last().unwrap_or(error).to_string();
    refusal!(
        Unavailable,
        "the Deploy Service's database failed: {}",
        cause.lines().next().unwrap_or_default()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_on_another_machine_needs_an_authority() {
        for near in ["host=/run/postgresql", "postgresql://a@localhost/b", "host=127.0.0.9,::1"] {
            assert!(Server::new(near, None).is_ok(), "{near}");
        }
        for far in [
            "postgresql://a:hunter2@db.example/b?sslmode=disable",
            "host=localhost hostaddr=192.0.2.1",
            "host=/run/postgresql,192.0.2.1",
            "host=localhost sslmode=require",
        ] {
            assert!(Server::new(far, None).err().unwrap().message.contains("set database_ca"), "{far}");
        }
        assert!(!Server::new("password='hunter2", None).err().unwrap().message.contains("hunter2"));
        assert!(Server::new("host=db.example", Some(Path::new("/dev/null"))).is_err());
    }
}

//! What the two databases have in common. Statements number their parameters as `?1`.

use serde::de::DeserializeOwned;
use tcx_pki::{Digest, Name, Refusal, Result, Time, refusal};

/// One transaction.
pub trait Sql {
    fn query(&self, sql: &str, params: &[Value]) -> Result<Vec<Row>>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Value {
    Null,
    Integer(i64),
    Text(String),
    Bytes(Vec<u8>),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Row(pub Vec<Value>);

macro_rules! values {
    ($($value:expr),* $(,)?) => { &[$($crate::store::sql::Value::from($value)),*] };
}
pub(super) use values;

macro_rules! conversions {
    ($($name:ident: $type:ty => $value:expr,)*) => {$(
        impl From<$type> for Value {
            fn from($name: $type) -> Self {
                $value
            }
        }
    )*};
}

conversions! {
    number: u64 => Self::Integer(number.try_into().unwrap_or(i64::MAX)),
    number: u32 => Self::Integer(number.into()),
    flag: bool => Self::Integer(flag.into()),
    time: Time => time.0.into(),
    text: String => Self::Text(text),
    text: &str => Self::Text(text.into()),
    name: &Name => name.as_str().into(),
    digest: Digest => digest.to_string().into(),
    bytes: &[u8] => Self::Bytes(bytes.into()),
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

impl Row {
    pub fn number(&self, column: usize) -> Result<u64> {
        match self.0.get(column) {
            Some(&Value::Integer(number)) => number.try_into().map_err(|e| unreadable(column, e)),
            _ => Err(unreadable(column, "it is no number")),
        }
    }

    pub fn flag(&self, column: usize) -> Result<bool> {
        Ok(self.number(column)? != 0)
    }

    pub fn time(&self, column: usize) -> Result<Time> {
        self.number(column).map(Time)
    }

    pub fn bytes(&self, column: usize) -> Result<Vec<u8>> {
        self.optional_bytes(column)?.ok_or_else(|| unreadable(column, "it is empty"))
    }

    pub fn optional_bytes(&self, column: usize) -> Result<Option<Vec<u8>>> {
        match self.0.get(column) {
            Some(Value::Bytes(bytes)) => Ok(Some(bytes.clone())),
            Some(Value::Null) => Ok(None),
            _ => Err(unreadable(column, "it holds no bytes")),
        }
    }

    /// A value that tcx's JSON would write as a string, or as null.
    pub fn text<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        let text = match self.0.get(column) {
            Some(Value::Text(text)) => Some(text.as_str()),
            Some(Value::Null) => None,
            _ => return Err(unreadable(column, "it is no text")),
        };
        serde_json::from_value(text.into()).map_err(|e| unreadable(column, e))
    }

    pub fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T> {
        serde_json::from_str(&self.text::<String>(column)?).map_err(|e| unreadable(column, e))
    }
}

fn unreadable(column: usize, why: impl std::fmt::Display) -> Refusal {
    refusal!(Internal, "the Deploy Service's database is damaged, in column {column} of a row: {why}")
}

/// The migrations that a database at `version` lacks, each with the version that it gives.
pub fn pending<'a>(migrations: &'a [&'a str], version: u64) -> Result<impl Iterator<Item = (u32, &'a str)>> {
    let newest = migrations.len();
    tcx_pki::require!(
        version <= newest as u64,
        UnsupportedVersion,
        "the database has version {version}, and this release reads up to {newest}; upgrade tcx-deploy"
    );
    Ok((1..).zip(migrations.iter().copied()).skip(version as usize))
}

//! How bytes and JSON appear inside tcx's documents.

use std::ops::RangeInclusive;

use ::base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Result, refusal, require};

/// URL-safe base64 with no padding.
pub fn encode(bytes: &[u8]) -> String {
    URL_SAFE_NO_PAD.encode(bytes)
}

pub fn decode(text: &str, what: &str) -> Result<Vec<u8>> {
    URL_SAFE_NO_PAD.decode(text).map_err(|_| refusal!(Malformed, "{what} is not valid base64"))
}

/// Exactly `N` bytes.
pub fn fixed<const N: usize>(bytes: &[u8], what: &str) -> Result<[u8; N]> {
    bytes.try_into().map_err(|_| refusal!(Malformed, "{what} has {} bytes, not {N}", bytes.len()))
}

pub fn to_json(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(|e| refusal!(Internal, "cannot encode a document: {e}"))
}

pub fn from_json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|e| refusal!(Malformed, "cannot read {what}: {e}"))
}

/// Reads a JSON object whose `version` must be `version`. That is checked first, so that a
/// later format is reported as one, and not by its first unknown field.
pub fn from_versioned<T: DeserializeOwned>(bytes: &[u8], what: &str, version: u32) -> Result<T> {
    from_versions(bytes, what, version..=version)
}

/// The same, for a type that holds each of several versions.
pub fn from_versions<T: DeserializeOwned>(bytes: &[u8], what: &str, known: RangeInclusive<u32>) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let (found, version) = (from_json::<Versioned>(bytes, what)?.version, known.end());
    require!(
        known.contains(&found),
        UnsupportedVersion,
        "{what} has format version {found}, and this release reads version {version}; upgrade tcx"
    );
    from_json(bytes, what)
}

/// For `#[serde(with = …)]` on a `Vec<u8>`.
pub mod base64 {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&super::encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
        super::decode(&String::deserialize(deserializer)?, "a field").map_err(|e| D::Error::custom(e.message))
    }
}

/// For `#[serde(with = …)]` on a `Vec<Vec<u8>>`.
pub mod base64_list {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(list: &[Vec<u8>], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(list.iter().map(|bytes| super::encode(bytes)))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Vec<u8>>, D::Error> {
        let texts = Vec::<String>::deserialize(deserializer)?;
        texts
            .iter()
            .map(|text| super::decode(text, "a field").map_err(|e| D::Error::custom(e.message)))
            .collect()
    }
}

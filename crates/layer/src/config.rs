//! The part of an image's configuration that is hidden from the host.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

/// How an image asks to be run. The fields mean what they do in an OCI image configuration.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageConfig {
    pub entrypoint: Vec<String>,
    pub cmd: Vec<String>,
    pub env: Vec<String>,
    pub user: String,
    pub working_dir: String,
    pub volumes: Vec<String>,
    pub stop_signal: Option<String>,
    /// By path: the index of the layer that is mounted there, read-only, and is not stacked.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub directories: BTreeMap<String, usize>,
}

impl fmt::Debug for ImageConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ImageConfig(..)")
    }
}

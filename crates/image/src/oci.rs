//! The fields of OCI's and Docker's JSON documents that tcx reads or writes.

use std::{collections::BTreeMap, fmt};

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tcx_layer::{ImageConfig, PLACEHOLDER_COMMAND};
use tcx_pki::Digest;

pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
pub const DOCKER_INDEX: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";

/// The annotation that holds an image's tag in a layout.
pub const TAG: &str = "org.opencontainers.image.ref.name";

/// The only platform that tcx's guests run.
pub const OS: &str = "linux";
pub const ARCHITECTURE: &str = "amd64";

/// The size limit of any one document.
pub const MAX_DOCUMENT: u64 = 8 << 20;

pub fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).with_context(|| format!("{what} is malformed"))
}

/// A digest written as `sha256:HEX`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BlobId(pub Digest);

impl BlobId {
    /// The blob's file in a layout.
    pub fn path(&self) -> String {
        format!("blobs/sha256/{}", self.0)
    }

    pub fn check(&self, found: Digest, what: &str) -> Result<()> {
        ensure!(
            self.0 == found,
            "{what} has the wrong digest: it should be {self}, and is {}; fetch or build the image again",
            Self(found)
        );
        Ok(())
    }
}

impl TryFrom<String> for BlobId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let digest = text.strip_prefix("sha256:").and_then(|hex| hex.parse().ok());
        digest.map(Self).with_context(|| format!("{text:?} is not a SHA-256 digest"))
    }
}

impl From<BlobId> for String {
    fn from(id: BlobId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.0)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: BlobId,
    pub size: u64,
    #[serde(skip_serializing)]
    pub platform: Option<Platform>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    pub os: String,
    pub architecture: String,
    pub variant: Option<String>,
}

impl Platform {
    pub fn is_supported(&self) -> bool {
        self.os == OS && self.architecture == ARCHITECTURE
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.os, self.architecture)
    }
}

/// An index, which has `manifests`, or an image's manifest, which has the other two.
#[derive(Deserialize)]
pub struct Listing {
    pub manifests: Option<Vec<Descriptor>>,
    pub config: Option<Descriptor>,
    pub layers: Option<Vec<Descriptor>>,
}

/// An image's configuration blob.
#[derive(Deserialize)]
pub struct Config {
    #[serde(flatten)]
    pub platform: Platform,
    pub config: Option<Process>,
    pub rootfs: RootFs,
}

#[derive(Deserialize)]
pub struct RootFs {
    pub diff_ids: Option<Vec<BlobId>>,
}

/// How to run an image. Docker writes `null` for what is not set.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Process {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    volumes: Option<BTreeMap<String, Value>>,
    stop_signal: Option<String>,
    exposed_ports: Option<BTreeMap<String, Value>>,
    healthcheck: Option<Value>,
}

impl Process {
    pub fn is_sealed(&self) -> bool {
        self.cmd.as_deref().is_some_and(|cmd| cmd == [PLACEHOLDER_COMMAND])
    }

    /// What goes inside the sealed manifest.
    pub fn hidden(&self) -> ImageConfig {
        ImageConfig {
            entrypoint: self.entrypoint.clone().unwrap_or_default(),
            cmd: self.cmd.clone().unwrap_or_default(),
            env: self.env.clone().unwrap_or_default(),
            user: self.user.clone().unwrap_or_default(),
            working_dir: self.working_dir.clone().unwrap_or_default(),
            volumes: self.volumes.iter().flat_map(BTreeMap::keys).cloned().collect(),
            stop_signal: self.stop_signal.clone().filter(|signal| !signal.is_empty()),
            directories: BTreeMap::new(),
        }
    }

    /// What the host needs in order to run the sealed image, and so may read.
    pub fn visible(&self) -> Value {
        let fields = [
            ("Cmd", Some([PLACEHOLDER_COMMAND].as_slice().into())),
            ("ExposedPorts", self.exposed_ports.clone().map(Value::from_iter)),
            ("Healthcheck", self.healthcheck.clone()),
            ("StopSignal", self.hidden().stop_signal.map(Value::from)),
        ];
        fields.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// JSON with its keys in order, so that equal values give equal bytes.
pub fn canonical(mut value: Value) -> Vec<u8> {
    value.sort_all_objects();
    value.to_string().into_bytes()
}

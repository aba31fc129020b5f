//! The owner's persistent volumes that a grant mounts.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use tcx_pki::{Name, Result, refusal, require};

use crate::{Terms, grant::is_default, names::check_mount_point};

/// For one VM.
pub const MAX_VOLUMES: usize = 16;

/// By path.
pub type Mounts = BTreeMap<String, Mount>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub volume: Name,
    /// Whether replica N has the volume `VOLUME-N`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub per_replica: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    /// Whether it opens after a crash without its owner, as any copy that the host has.
    #[serde(default, skip_serializing_if = "is_default")]
    pub accepts_rollback: bool,
    /// The pod's `fsGroup`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub group: Option<u32>,
}

impl Mount {
    pub fn new(volume: Name) -> Self {
        Self { volume, per_replica: false, read_only: false, accepts_rollback: false, group: None }
    }

    /// Adds `NAME:PATH[:OPTIONS]`.
    pub fn add(mounts: &mut Mounts, text: &str) -> Result<()> {
        let mut parts = text.splitn(3, ':');
        let (name, path) = parts.next().zip(parts.next()).ok_or_else(|| {
            refusal!(Malformed, "{text:?} is not a volume and its place; write NAME:PATH, such as db:/data")
        })?;
        let (mut mount, path) = (Self::new(name.parse()?), path.trim_end_matches('/'));
        for option in parts.flat_map(|options| options.split(',')) {
            match option {
                "ro" | "rw" => mount.read_only = option == "ro",
                "accept-rollback" => mount.accepts_rollback = true,
                _ => return Err(refusal!(Malformed, "{option:?} is not ro, rw or accept-rollback")),
            }
        }
        check_mount_point("a volume", path)?;
        require!(
            mounts.insert(path.into(), mount).is_none(),
            Malformed,
            "two volumes are mounted at {path:?}; keep one"
        );
        Ok(())
    }

    /// The owner's name for it.
    pub fn name_for(&self, replica: u32) -> Result<Name> {
        if self.per_replica { format!("{}-{replica}", self.volume).parse() } else { Ok(self.volume.clone()) }
    }

    fn covers(&self, name: &Name) -> bool {
        self.name_for(replica_of(name.as_str()).unwrap_or(0)).is_ok_and(|own| own == *name)
    }
}

/// The number that ends the name of a StatefulSet's pod, or its host name.
pub fn replica_of(name: &str) -> Option<u32> {
    name.rsplit_once('-')?.1.parse().ok()
}

impl Terms {
    pub fn volume_mounts(&self) -> impl Iterator<Item = &Mount> {
        self.containers.iter().flat_map(|container| container.persistent.values())
    }

    /// A mount of the owner's volume of this name. All of them agree on rollback.
    pub fn mount_of(&self, name: &Name) -> Option<&Mount> {
        self.volume_mounts().find(|mount| mount.covers(name))
    }

    pub(crate) fn validate_volumes(&self) -> Result<()> {
        let names: BTreeSet<_> = self.volume_mounts().map(|mount| &mount.volume).collect();
        require!(names.len() <= MAX_VOLUMES, Malformed, "a VM has at most {MAX_VOLUMES} volumes");
        for one in self.volume_mounts() {
            let mut same =
                self.volume_mounts().filter(|other| other.volume == one.volume || other.covers(&one.volume));
            require!(
                same.all(|other| (other.per_replica, other.accepts_rollback)
                    == (one.per_replica, one.accepts_rollback)),
                Malformed,
                "the mounts of volume {} differ on rollback or on replicas; make them agree",
                one.volume
            );
        }
        Ok(())
    }
}

//! `vm.json`: all that a later Host Service needs to adopt a VM.

use std::{collections::BTreeMap, fs, net::Ipv4Addr, path::Path, time::SystemTime};

use serde::{Deserialize, Serialize};
use tcx_evidence::Platform;
use tcx_pki::{Digest, Name, Result, Time, random};
use tcx_proto::host;

use crate::{error::During, host::Host, process::Identity, tap, user::User};

const FILE: &str = "vm.json";
/// No caller's id begins with a dot.
const POOLED: &str = ".pool-";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Guest {
    Agent,
    RootVm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Size {
    pub memory_mib: u32,
    pub vcpus: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub guest: Guest,
    pub platform: Platform,
    pub size: Size,
    /// Whether it was booted for the warm pool. It waits there for as long as it has the pool's id.
    #[serde(default)]
    pub is_warm: bool,
    /// Unless that is the host's first.
    pub domain: Option<Digest>,
    /// The only grant that it was launched for.
    pub pinned_grant: Option<Digest>,
    pub user: User,
    pub created: Time,
    /// The process with whose end the VM ends.
    pub lessee: Option<Identity>,
    /// In remote mode.
    pub lease: Option<Lease>,
    /// In remote mode, the writable disk that its owner is charged for.
    pub disk: Option<Disk>,
    /// In remote mode, its address on the host's own network.
    pub address: Option<Ipv4Addr>,
    /// The OCI cgroupsPath of its processes, if they are not in the Host Service's cgroup.
    pub cgroup: Option<String>,
    /// Under the kernel's vhost-vsock.
    pub cid: Option<u32>,
    pub tap: Option<String>,
    /// The inode of the namespace that the tap was moved to.
    pub tap_namespace: Option<u64>,
    /// Whether the guest has been attested.
    pub ready: bool,
    /// By layer digest, or the name of the writable disk or of a volume's file.
    pub luns: BTreeMap<String, u32>,
    /// LUNs below this may be in use, even if a crash kept them out of `luns`.
    pub next_lun: u32,
    pub labels: Labels,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub owner: Name,
    /// The VM's id, as its owner knows it.
    pub id: String,
    pub attempt: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Disk {
    /// Empty if it goes with the VM.
    pub kept_as: String,
    pub bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Labels {
    pub owner: String,
    pub grant: String,
    pub mode: String,
    pub image: String,
    #[serde(default)]
    pub pod: String,
}

impl Record {
    pub fn new(host: &Host, id: &str, guest: Guest, size: Size, lessee: Option<Identity>) -> Self {
        Self {
            id: id.into(),
            guest,
            platform: host.processor.platform(),
            size,
            is_warm: false,
            domain: None,
            pinned_grant: None,
            user: host.user,
            created: SystemTime::now().into(),
            lessee,
            lease: None,
            disk: None,
            address: None,
            cgroup: None,
            cid: None,
            tap: (guest == Guest::Agent).then(tap::fresh_name),
            tap_namespace: None,
            ready: false,
            luns: BTreeMap::new(),
            next_lun: 0,
            labels: Labels::default(),
        }
    }

    pub fn for_pool(host: &Host, size: Size) -> Self {
        let id = format!("{POOLED}{}", hex::encode(random::<6>()));
        Self { is_warm: true, ..Self::new(host, &id, Guest::Agent, size, None) }
    }

    pub fn is_in_pool(&self) -> bool {
        self.id.starts_with(POOLED)
    }

    pub fn is_owned_by(&self, owner: &Name) -> bool {
        self.lease.as_ref().map_or(self.labels.owner == owner.as_str(), |lease| lease.owner == *owner)
    }

    pub fn is_leased_to(&self, owner: &Name) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.owner == *owner)
    }

    pub fn load(dir: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(dir.join(FILE)).ok()?).ok()
    }

    /// Atomic, but not synced: no VM survives what loses the page cache.
    pub fn save(&self, dir: &Path) -> Result<()> {
        let draft = dir.join("vm.json.new");
        let json = serde_json::to_vec_pretty(self).during("describe the VM")?;
        fs::write(&draft, json)
            .and_then(|()| fs::rename(&draft, dir.join(FILE)))
            .during(format_args!("write {}", dir.join(FILE).display()))
    }
}

impl Size {
    /// Whether a VM of this size will do for one that is `wanted`, without wasting half of itself.
    pub fn suits(self, wanted: Self) -> bool {
        self.vcpus == wanted.vcpus
            && (self.memory_mib.div_ceil(2)..=self.memory_mib).contains(&wanted.memory_mib)
    }
}

impl Guest {
    /// Its directory under `guests`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Agent => "agent",
            Self::RootVm => "root-vm",
        }
    }
}

impl From<Record> for host::Vm {
    fn from(record: Record) -> Self {
        let Labels { owner, grant, mode, image, pod } = record.labels;
        Self {
            id: record.id,
            platform: record.platform.to_string(),
            memory_mib: record.size.memory_mib,
            vcpus: record.size.vcpus,
            created: record.created.0,
            address: record.address.map(|address| address.to_string()).unwrap_or_default(),
            labels: Some(host::Labels { owner, grant, mode, image, pod }),
        }
    }
}

impl From<host::Labels> for Labels {
    fn from(host::Labels { owner, grant, mode, image, pod }: host::Labels) -> Self {
        Self { owner, grant, mode, image, pod }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_from_before_pods_still_loads() {
        let dir = tempfile::tempdir().unwrap();
        let old = r#"{"id": "a", "guest": "agent", "platform": "sim", "size": {"memory_mib": 512, "vcpus": 1},
            "user": {"uid": 1, "gid": 1}, "created": 7, "lessee": null, "cid": null, "tap": "tcx0",
            "tap_namespace": null, "ready": true, "luns": {}, "next_lun": 0,
            "labels": {"owner": "tenant", "grant": "g", "mode": "local", "image": "i"}}"#;
        fs::write(dir.path().join(FILE), old).unwrap();
        let mut record = Record::load(dir.path()).unwrap();
        assert_eq!((&record.cgroup, &*record.labels.owner, &*record.labels.pod), (&None, "tenant", ""));

        record.labels.pod = "default/web".into();
        record.save(dir.path()).unwrap();
        assert_eq!(host::Vm::from(Record::load(dir.path()).unwrap()).labels.unwrap().pod, "default/web");
    }
}

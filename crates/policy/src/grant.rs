//! The grant: what an owner lets a host run.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tcx_pki::{
    BoxPublic, Digest, Document, Domain, Name, Peer, Power, Result, Role, Time, encoding::from_json, refusal,
    require, statements::Mode,
};

use crate::{
    Share, Tmpfs, Ulimit, capabilities,
    names::{check_mount_point, check_sysctl},
    network::{Door, Network},
    pod::{Member, Pod},
    secrets::{SecretName, Secrets},
    volumes::Mounts,
};

const MAX_BYTES: usize = 256 * 1024;
const MAX_CONTAINERS: usize = 64;
const SHORTEST_ID: usize = 12;

/// The signed document. Its id is the digest of `terms` as they are written here, so the same
/// terms always have the same id, and a renewal keeps it.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    version: u32,
    terms: Box<RawValue>,
    expires: Option<Time>,
}

impl Document for Grant {
    const KIND: &'static str = "grant";
    const SIGNER: Role = Role::Owner;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    pub domain: Digest,
    pub owner: Name,
    pub containers: Vec<ContainerGrant>,
    pub logs: Logs,
    /// The hosts that it is good for; any, if unset.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hosts: Option<BTreeSet<Name>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_binds: Option<u64>,
    /// Set if it is for a Kubernetes pod, and for nothing else.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<Pod>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub network: Network,
}

/// Who may read the containers' output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Logs {
    /// Whoever drives the VM gets it in the clear.
    Host,
    /// It is encrypted to this key.
    Owner(BoxPublic),
    /// It is thrown away.
    Nobody,
}

/// One container. What is unset comes from the image's own configuration. A field at its
/// default is not written, so that new fields leave the ids of old terms as they are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ContainerGrant {
    pub name: Name,
    /// The id of the image's manifest.
    pub image: Digest,
    pub capabilities: BTreeSet<String>,
    /// In place of the image's command, after its entry point.
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// `NAME=VALUE`, over the image's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: Vec<String>,
    /// Variables whose values the host may choose.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host_env: BTreeSet<String>,
    /// `USER` or `USER:GROUP`, each a name or a number.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub groups: Vec<u32>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub working_dir: Option<String>,
    /// Directories, private to the guest, that stay writable under `read_only`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub volumes: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub read_only: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub no_new_privileges: bool,
    /// An OCI `linux.seccomp` object.
    #[serde(default, skip_serializing_if = "is_default")]
    pub seccomp: Option<serde_json::Value>,
    /// Whether the host may write to stdin.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stdin: bool,
    /// Whether the host may ask for a terminal.
    #[serde(default, skip_serializing_if = "is_default")]
    pub terminal: bool,
    /// What the host may send besides the stop signal and SIGKILL.
    #[serde(default, skip_serializing_if = "is_default")]
    pub signals: BTreeSet<u32>,
    /// The commands that the host may run in it. It learns only their exit statuses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub exec: BTreeSet<Vec<String>>,
    /// By path. One at `/dev/shm` replaces the default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tmpfs: BTreeMap<String, Tmpfs>,
    /// By Docker's names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ulimits: BTreeMap<String, Ulimit>,
    /// Whether the guest's own init is the first process.
    #[serde(default, skip_serializing_if = "is_default")]
    pub init: bool,
    #[serde(default, skip_serializing_if = "is_default")]
    pub sysctls: BTreeMap<String, String>,
    /// Where the host may mount its own files.
    #[serde(default, skip_serializing_if = "is_default")]
    pub shares: BTreeMap<String, Share>,
    /// Set for each container of a pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub member: Option<Member>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub secrets: Secrets,
    /// The owner's volumes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub persistent: Mounts,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A grant whose owner's signature has been checked. Only [`Policy::open`] makes one.
#[derive(Debug)]
pub struct Policy {
    id: Digest,
    terms: Terms,
    document: Box<RawValue>,
    expires: Option<Time>,
    signer: Peer,
}

impl Grant {
    pub fn new(terms: &Terms, expires: Option<Time>) -> Result<Self> {
        terms.validate()?;
        let terms = serde_json::value::to_raw_value(terms)
            .map_err(|e| refusal!(Internal, "cannot encode the grant: {e}"))?;
        Ok(Self { version: Self::VERSION, terms, expires })
    }

    pub fn id(&self) -> Digest {
        Digest::of(self.terms.get().as_bytes())
    }
}

impl Policy {
    pub fn open(domain: &Domain, envelope: &[u8]) -> Result<Self> {
        require!(
            envelope.len() <= MAX_BYTES,
            Malformed,
            "the grant has {} bytes, and the limit is {MAX_BYTES}; move large values into the image",
            envelope.len()
        );
        let grant = domain.open_undated::<Grant>(envelope)?;
        let terms: Terms = from_json(grant.terms.get().as_bytes(), "the grant's terms")?;
        terms.validate()?;
        require!(
            terms.domain == domain.id(),
            WrongDomain,
            "the grant is for domain {}",
            terms.domain.short()
        );
        grant.signer.require(Power::Grant)?;
        let signer = &grant.signer.subject.name;
        require!(
            terms.owner == *signer,
            WrongOwner,
            "the grant speaks for owner {}, but {signer} signed it",
            terms.owner
        );
        let (id, expires) = (grant.id(), grant.expires);
        Ok(Self { id, terms, expires, document: grant.document.terms, signer: grant.signer })
    }

    pub fn signer(&self) -> &Peer {
        &self.signer
    }

    pub fn id(&self) -> Digest {
        self.id
    }

    pub fn terms(&self) -> &Terms {
        &self.terms
    }

    pub fn expires(&self) -> Option<Time> {
        self.expires
    }

    pub fn is_expired(&self, now: Time) -> bool {
        self.expires.is_some_and(|expires| now >= expires)
    }

    /// Whether it allows no more starts after `binds` of them.
    pub fn is_exhausted(&self, binds: u64) -> bool {
        self.terms.max_binds.is_some_and(|most| binds >= most)
    }

    /// Whether its owner brings the containers one by one.
    pub fn is_open(&self) -> bool {
        self.terms.is_open()
    }

    /// What the Deploy Service and the agent both require of a bind. `pinned` is from the VM's launch data.
    pub fn require_launch(&self, mode: Mode, pinned: Option<Digest>, resumes_disk: bool) -> Result<()> {
        let (id, Network { tls, deny_owner, verifiable, .. }) = (self.id.short(), &self.terms.network);
        require!(
            pinned.is_none_or(|pinned| pinned == self.id),
            NotGranted,
            "the VM was launched for another grant than {id}"
        );
        require!(
            mode == Mode::Granted || (tls.ports.is_empty() && deny_owner.is_empty() && !verifiable),
            NotGranted,
            "in {mode} mode the owner drives the VM, so tls, deny-owner and verifiable would promise nothing; seal the image, and use `tcx grant`"
        );
        require!(
            !verifiable || pinned.is_some(),
            NotGranted,
            "grant {id} is verifiable, and the VM was not launched for it; start it again, or upgrade tcx on its host"
        );
        // The Deploy Service has the key of such a disk, and could write other programs to it.
        require!(
            !verifiable || !resumes_disk,
            NotGranted,
            "grant {id} is verifiable, so its VM takes no earlier VM's disk; make a new container"
        );
        Ok(())
    }

    /// The same terms, and so the same id, with another expiry.
    pub fn renewed(&self, expires: Option<Time>) -> Grant {
        Grant { version: Grant::VERSION, terms: self.document.clone(), expires }
    }

    /// The images that it names, each once, in order of id.
    pub fn images(&self) -> Vec<Digest> {
        self.terms
            .containers
            .iter()
            .map(|container| container.image)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// The container of this name, or with an empty name the only one.
    pub fn container(&self, name: &str) -> Result<&ContainerGrant> {
        match &self.terms.containers[..] {
            [only] if name.is_empty() => Some(only),
            all => all.iter().find(|container| container.name.as_str() == name),
        }
        .ok_or_else(|| refusal!(NotGranted, "grant {} has no container {name:?}", self.id.short()))
    }
}

impl Terms {
    /// Every secret that its VMs get, for a container or as a key.
    pub fn secret_names(&self) -> BTreeSet<&SecretName> {
        let keys = self.network.api.keys.values().flatten();
        self.containers.iter().flat_map(ContainerGrant::secret_names).chain(keys).collect()
    }

    /// With no output for an owner who is denied it.
    #[must_use]
    pub fn settled(self) -> Self {
        if self.contradicts_on_logs() { Self { logs: Logs::Nobody, ..self } } else { self }
    }

    fn contradicts_on_logs(&self) -> bool {
        matches!(self.logs, Logs::Owner(_)) && self.network.deny_owner.contains(&Door::Logs)
    }

    fn is_open(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| pod.is_open)
    }

    fn validate(&self) -> Result<()> {
        self.network.validate()?;
        self.validate_volumes()?;
        require!(
            !self.contradicts_on_logs(),
            Malformed,
            "the output is encrypted to an owner who is denied it"
        );
        let mut forwards = self.pod.iter().flat_map(|pod| &pod.forwards);
        if let Some(port) = forwards.find(|port| self.network.guards(**port)) {
            return Err(refusal!(
                Malformed,
                "port {port} is wrapped, and `--allow port/{port}` would let the host past that; use `tcx port-forward`"
            ));
        }
        // The agent tells its own connections from the network's by their loopback address.
        let mut sysctls = self.containers.iter().flat_map(|container| container.sysctls.keys());
        require!(
            !self.network.is_wrapped() || !sysctls.any(|name| name.ends_with(".route_localnet")),
            Malformed,
            "route_localnet would let the host past the wrapped ports; leave that sysctl out"
        );
        let count = self.containers.len();
        if self.is_open() {
            require!(count == 0, Malformed, "an open grant names no container");
            return Ok(());
        }
        require!(
            self.containers.iter().all(|container| container.member.is_some() == self.pod.is_some()),
            Malformed,
            "a grant is for a pod and all of its containers, or for no pod"
        );
        require!(
            (1..=MAX_CONTAINERS).contains(&count),
            Malformed,
            "a grant has from 1 to {MAX_CONTAINERS} containers, not {count}"
        );
        let names: BTreeSet<_> = self.containers.iter().map(|container| &container.name).collect();
        require!(names.len() == count, Malformed, "two containers of the grant have the same name");
        self.containers.iter().try_for_each(ContainerGrant::validate)
    }
}

impl ContainerGrant {
    /// `image` as it is, with Docker's capabilities, and nothing for the host.
    pub fn new(image: Digest) -> Self {
        Self {
            name: "main".parse().expect("it is a name"),
            image,
            capabilities: capabilities::default_set(),
            args: Vec::new(),
            env: Vec::new(),
            host_env: BTreeSet::new(),
            user: None,
            groups: Vec::new(),
            working_dir: None,
            volumes: Vec::new(),
            read_only: false,
            no_new_privileges: false,
            seccomp: None,
            stdin: false,
            terminal: false,
            signals: BTreeSet::new(),
            exec: BTreeSet::new(),
            tmpfs: BTreeMap::new(),
            ulimits: BTreeMap::new(),
            init: false,
            sysctls: BTreeMap::new(),
            shares: BTreeMap::new(),
            member: None,
            secrets: Secrets::default(),
            persistent: Mounts::new(),
        }
    }

    pub fn validate(&self) -> Result<()> {
        self.member.iter().try_for_each(|member| member.validate(self))?;
        let mut names = BTreeSet::new();
        for variable in &self.env {
            let (name, _) = variable.split_once('=').ok_or_else(|| {
                refusal!(Malformed, "the variable {variable:?} has no value; write NAME=VALUE")
            })?;
            require!(names.insert(name), Malformed, "the variable {name} is given twice; keep one");
        }
        for name in &self.host_env {
            require!(
                names.insert(name),
                Malformed,
                "the variable {name} is both fixed and left to the host; choose one"
            );
        }
        for name in self.secrets.variables.keys() {
            require!(
                names.insert(name),
                Malformed,
                "the variable {name} is a secret, and is given another way too; choose one"
            );
        }
        self.secrets.validate(&self.args)?;
        require!(
            names.iter().all(|name| !name.is_empty() && !name.contains('=')),
            Malformed,
            "a variable's name is empty or holds '='"
        );
        for path in self.working_dir.iter().chain(&self.volumes) {
            require!(path.starts_with('/'), Malformed, "the path {path:?} must begin with '/'");
        }
        self.tmpfs.keys().try_for_each(|path| check_mount_point("a tmpfs", path))?;
        self.shares.keys().try_for_each(|path| check_mount_point("a share", path))?;
        for path in self.persistent.keys() {
            check_mount_point("a volume", path)?;
            require!(
                !self.tmpfs.contains_key(path) && !self.shares.contains_key(path),
                Malformed,
                "two volumes are mounted at {path:?}; keep one"
            );
        }
        self.sysctls.keys().try_for_each(|name| check_sysctl(name))?;
        self.ulimits.iter().try_for_each(|(name, limit)| limit.check(name))?;
        self.capabilities.iter().try_for_each(|capability| capabilities::parse(capability).map(drop))
    }
}

/// Checks text that stands for a grant's id.
pub fn check_id_prefix(text: &str) -> Result<()> {
    require!(
        (SHORTEST_ID..=64).contains(&text.len())
            && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')),
        Malformed,
        "{text:?} is not a grant's id: give at least its first {SHORTEST_ID} hex digits, as `tcx grant ls` shows them"
    );
    Ok(())
}

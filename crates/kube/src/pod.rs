//! From a pod's template to what its grant says. It foresees what the API server, the kubelet and
//! containerd will make of the template, since the guest refuses anything else.

mod claims;
mod commands;
mod container;
mod copies;
mod data;
mod mounts;
mod network;
mod quantity;
mod security;
mod user;
mod variables;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use tcx_layer::ImageConfig;
use tcx_policy::pod;

use crate::{
    Change, Workload,
    allow::Allowed,
    field::Field,
    import::Import,
    object::Object,
    workload::{GRANT_ANNOTATION, RUNTIME_CLASS},
    yaml::Value,
};

/// What a grant holds, or this refuses.
const READ: &str = "containers initContainers ephemeralContainers volumes restartPolicy securityContext os \
    automountServiceAccountToken enableServiceLinks shareProcessNamespace runtimeClassName resourceClaims \
    hostNetwork hostPID hostIPC hostUsers hostAliases dnsConfig";
/// Where, when and under which name the pod runs, which the host decides in any case.
const HOSTS: &str = "activeDeadlineSeconds affinity dnsPolicy hostname hostnameOverride imagePullSecrets nodeName \
    nodeSelector overhead preemptionPolicy priority priorityClassName readinessGates resources schedulerName \
    schedulingGates serviceAccount serviceAccountName setHostnameAsFQDN subdomain terminationGracePeriodSeconds \
    tolerations topologySpreadConstraints";

/// What is the same for every pod of the input.
pub struct Context<'a> {
    pub objects: &'a [Object<'a>],
    pub allowed: &'a Allowed<'a>,
    pub images: &'a BTreeMap<String, Result<ImageConfig, String>>,
    pub import: Option<&'a Import<'a>>,
    /// Whether the pods are to be compared with grants, which then say what is left to the host.
    pub is_checking: bool,
}

/// What is the same for every container of a pod.
struct Pod<'a> {
    context: &'a Context<'a>,
    object: &'a Object<'a>,
    metadata: Field<'a>,
    spec: Field<'a>,
    security: Field<'a>,
    fs_group: Option<u32>,
    claims: RefCell<claims::Claims>,
}

pub fn review<'a>(context: &'a Context<'a>, object: &'a Object<'a>, template: &Field<'a>) -> Workload {
    let (metadata, spec) = (template.get("metadata"), template.get("spec"));
    let security = spec.get("securityContext");
    let fs_group = security.get("fsGroup").number(user::MAX_ID);
    let pod = Pod { context, object, metadata, spec, security, fs_group, claims: RefCell::default() };
    pod.check();
    security::check_pod(&pod);

    let mut changes = vec![Change::new(pod.spec.get("runtimeClassName"), Value::Text(RUNTIME_CLASS.into()))];
    let (mut reviewed, mut names, mut forwards) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (field, is_init) in containers(&pod.spec) {
        let name = field.get("name");
        if name.text().is_some_and(|name| !names.insert(name)) {
            name.refuse("two containers of the pod have this name; rename one");
        }
        forwards.extend(pod.forwards(&field));
        reviewed.push(container::review(&pod, &field, is_init, &mut changes));
    }
    Workload {
        name: object.to_string(),
        place: object.root.place(),
        volumes: pod.claims.take().volumes,
        pod: pod::Pod { forwards, is_open: false },
        network: network::review(&pod, &mut changes),
        containers: reviewed,
        annotation: Change::new(pod.metadata.at(&["annotations", GRANT_ANNOTATION]), Value::Null),
        changes,
    }
}

/// In the order in which they start, and whether each is among the `initContainers`.
pub fn containers<'a>(spec: &Field<'a>) -> Vec<(Field<'a>, bool)> {
    let list = |key, is_init| spec.get(key).items().into_iter().map(move |field| (field, is_init));
    list("initContainers", true).chain(list("containers", false)).collect()
}

impl Pod<'_> {
    fn allows(&self, kind: &str, name: &str) -> bool {
        match kind {
            "volume" | "stdin" | "subpath" if self.context.is_checking => true,
            "annotation" if self.context.is_checking => !self.metadata.at(&["annotations", name]).is_set(),
            _ => self.context.allowed.has(kind, name),
        }
    }

    fn check(&self) {
        let spec = &self.spec;
        spec.only(&format!("{READ} {HOSTS}"));
        if spec.get("containers").items().is_empty() {
            spec.refuse(format!("{} has no `containers`; add one, or check the indentation", self.object));
        }
        for key in ["hostNetwork", "hostPID", "hostIPC"] {
            if spec.get(key).is_true() {
                spec.get(key).refuse(format!("a VM cannot share the node's namespaces; remove `{key}`"));
            }
        }
        let users = spec.get("hostUsers");
        if users.flag() == Some(false) {
            users.refuse("a VM has no user namespace, and its users are its own already; remove `hostUsers`");
        }
        let os = spec.at(&["os", "name"]);
        if os.text().is_some_and(|os| os != "linux") {
            os.refuse("tcx runs only Linux; remove `os`");
        }
        for (key, why) in [
            ("ephemeralContainers", "a granted pod takes no further container"),
            ("resourceClaims", "a VM gets none of the node's devices"),
        ] {
            if !spec.get(key).items().is_empty() {
                spec.get(key).refuse(format!("{why}; remove `{key}`"));
            }
        }
        for field in
            ["hostAliases", "dnsConfig"].map(|key| spec.get(key)).iter().filter(|field| field.is_set())
        {
            field.warn(format!(
                "the grant does not hold `{}`: the host chooses what names resolve to",
                field.name()
            ));
        }
        let class = spec.get("runtimeClassName");
        if let Some(other) = class.text().filter(|class| *class != RUNTIME_CLASS) {
            class.warn(format!("the runtime class {RUNTIME_CLASS} replaces {other}"));
        }
    }

    /// Those of a container's ports that the host may reach on the loopback.
    fn forwards(&self, container: &Field<'_>) -> Vec<u16> {
        let ports = container.get("ports").items().into_iter();
        ports
            .filter(|port| port.get("protocol").text().is_none_or(|protocol| protocol == "TCP"))
            .filter_map(|port| port.get("containerPort").number(u16::MAX.into())?.try_into().ok())
            .filter(|port: &u16| self.allows("port", &port.to_string()))
            .collect()
    }
}

//! Every way in which pods differ from their grants. A pod is read as `tcx grant -f` reads it, with what
//! the API server has added, and the result is compared as the guest would compare it.

mod claims;
mod container;

use std::collections::{BTreeMap, BTreeSet};

use tcx_pki::Digest;
use tcx_policy::{
    Terms,
    network::{Network, TCP_PROBE},
    pod::Stage,
};

use crate::{
    Input, Note, Workload,
    allow::Allowed,
    field::Field,
    note::Notes,
    object::Object,
    pod::{self, Context},
    workload::{DOMAIN_ANNOTATION, GRANT_ANNOTATION, RUNTIME_CLASS},
};

pub struct Granted {
    pub id: Digest,
    pub terms: Terms,
    /// By each image's id: the digests, as `sha256:HEX`, by which a registry has it.
    pub digests: BTreeMap<Digest, BTreeSet<String>>,
}

impl Input {
    /// How many workloads there are. Each difference is a refusal, and what cannot be compared a warning.
    pub fn check(&self, grants: &[Granted]) -> (usize, Vec<Note>) {
        let (read, found) = (Notes::default(), Notes::default());
        let (objects, allowed, images) = (self.objects(&read), Allowed::new(&[]), BTreeMap::new());
        let context = Context {
            objects: &objects,
            allowed: &allowed,
            images: &images,
            import: None,
            is_checking: true,
        };
        let mut count = 0;
        // The same objects, whose notes are kept apart.
        for (object, reported) in objects.iter().zip(self.objects(&found)) {
            if let Some(template) = object.template() {
                compare(&pod::review(&context, object, &template), &reported, grants);
                count += 1;
            }
        }
        read.to_vec().into_iter().filter(|note| note.is_refusal).for_each(|note| found.add(note));
        (count, found.to_vec())
    }
}

fn compare(workload: &Workload, object: &Object<'_>, grants: &[Granted]) {
    let Some(template) = object.template() else { return };
    let (annotations, spec) = (template.at(&["metadata", "annotations"]), template.get("spec"));
    let (class, named) = (spec.get("runtimeClassName"), annotations.get(GRANT_ANNOTATION));
    if class.text() != Some(RUNTIME_CLASS) {
        class.refuse(format!("{object}: its runtimeClassName is not {RUNTIME_CLASS}"));
    }
    let Some(id) = named.text().map(str::to_ascii_lowercase) else {
        return named.refuse(format!("{object}: it has no annotation {GRANT_ANNOTATION}"));
    };
    let is_it =
        |grant: &&Granted| tcx_policy::check_id_prefix(&id).is_ok() && grant.id.to_string().starts_with(&id);
    let Some(granted) = grants.iter().find(is_it).filter(|grant| grant.terms.pod.is_some()) else {
        return named.refuse(format!(
            "{object}: {id:.12} is no pod's grant among the expected; use the file of the same release"
        ));
    };
    let (domain, own) = (annotations.get(DOMAIN_ANNOTATION), granted.terms.domain.to_string());
    if domain.text().is_some_and(|named| named.len() < 12 || !own.starts_with(named)) {
        domain.refuse(format!(
            "{object}: the annotation {DOMAIN_ANNOTATION} is not its grant's domain, {own:.12}"
        ));
    }
    compare_network(&workload.network, &granted.terms.network, &annotations, object);
    let expected = &granted.terms.containers;
    for (own, (field, _)) in workload.containers.iter().zip(pod::containers(&spec)) {
        let name = format!("{object}: container {}", own.grant.name);
        match expected.iter().find(|other| other.name == own.grant.name) {
            Some(other) => {
                claims::compare(object, &spec, &field, other, &name);
                container::compare((own, &field), (other, granted.digests.get(&other.image)), &name)
            }
            None => {
                field.refuse(format!("{name} is not in the grant; if a webhook added it, exempt this pod"))
            }
        }
    }
    let own = || workload.containers.iter().map(|container| &container.grant);
    for missing in expected.iter().filter(|other| own().all(|one| one.name != other.name)) {
        spec.refuse(format!("{object}: the grant's container {} is missing", missing.name));
    }
    let is_early = |one: &&tcx_policy::ContainerGrant| {
        let is_early =
            |one: &tcx_policy::ContainerGrant| one.member.iter().any(|member| member.stage != Stage::Main);
        [own().find(|other| other.name == one.name), expected.iter().find(|other| other.name == one.name)]
            .iter()
            .all(|found| found.is_some_and(is_early))
    };
    if !own().filter(is_early).map(|one| &one.name).eq(expected.iter().filter(is_early).map(|one| &one.name))
    {
        spec.get("initContainers").refuse(format!("{object}: its init containers are in another order"));
    }
}

fn compare_network(own: &Network, granted: &Network, annotations: &Field<'_>, object: &Object<'_>) {
    let Network {
        names,
        channels,
        inbound,
        outbound,
        probes,
        proxy_in,
        proxy_out,
        api,
        tls,
        deny_owner,
        verifiable,
    } = own;
    let keys = [
        ("name", *names == granted.names),
        ("channels", *channels == granted.channels),
        ("wrap", *inbound == granted.inbound),
        ("wrap-out", *outbound == granted.outbound),
        ("proxy-in", *proxy_in == granted.proxy_in),
        ("proxy-out", *proxy_out == granted.proxy_out),
        ("attestation", api.attestation == granted.api.attestation),
        ("key-service", api.key_service == granted.api.key_service),
        ("key", api.keys == granted.api.keys),
        ("tls", tls.ports == granted.tls.ports),
        ("tls-name", tls.names == granted.tls.names),
        ("acme", tls.acme == granted.tls.acme),
        ("deny-owner", *deny_owner == granted.deny_owner),
        ("verifiable", *verifiable == granted.verifiable),
    ];
    for key in keys.iter().filter(|(_, is_same)| !is_same).map(|(key, _)| format!("io.tcx.{key}")) {
        annotations.get(&key).refuse(format!("{object}: the annotation {key} is not as granted"));
    }
    for (port, path) in probes.iter().flat_map(|(port, paths)| paths.keys().map(move |path| (port, path))) {
        if granted.guards(*port) && !granted.probes.get(port).is_some_and(|paths| paths.contains_key(path)) {
            let what = if path == TCP_PROBE { "a TCP probe".into() } else { format!("a probe of {path}") };
            object.root.refuse(format!("{object}: {what} at port {port} is not in the grant"));
        }
    }
}

//! A pod's annotations about its connections, and the kubelet's probes of the ports that they wrap.

use tcx_policy::network::{Network, TCP_PROBE};

use super::{Pod, containers};
use crate::{
    Change,
    field::Field,
    workload::{DOMAIN_ANNOTATION, GRANT_ANNOTATION},
    yaml::Value,
};

/// Those that the shim takes for a pod besides.
const OTHERS: [&str; 4] = [GRANT_ANNOTATION, DOMAIN_ANNOTATION, "io.tcx.disk-mib", "io.tcx.disposable"];
const HANDLERS: [&[&str]; 5] = [
    &["startupProbe"],
    &["livenessProbe"],
    &["readinessProbe"],
    &["lifecycle", "postStart"],
    &["lifecycle", "preStop"],
];

pub(super) fn review(pod: &Pod<'_>, changes: &mut Vec<Change>) -> Network {
    let (mut network, annotations) = (Network::default(), pod.metadata.get("annotations"));
    for (name, annotation) in annotations.entries() {
        if let Some(key) = Network::key_of(name)
            && let Some(value) = annotation.required_text()
        {
            annotation.check(network.add(key, value).map_err(|e| e.context(name)));
        } else if name.starts_with("io.tcx.") && Network::key_of(name).is_none() && !OTHERS.contains(&name) {
            annotation
                .refuse(format!("the annotation `{name}` is unknown; check its spelling, or remove it"));
        }
    }
    // Whoever put them there would believe that the ports are wrapped.
    let outer = pod.object.root.at(&["metadata", "annotations"]);
    for (name, annotation) in outer.entries() {
        if Network::key_of(name).is_some() && !annotations.get(name).is_set() {
            annotation.refuse(format!("`{name}` is for pods; move it to the template's `metadata`"));
        }
    }
    for (container, _) in containers(&pod.spec) {
        for handler in HANDLERS.map(|keys| container.at(keys)) {
            grant_probe(&container, &handler, &mut network, changes);
        }
    }
    annotations.check(network.validate());
    network
}

fn grant_probe(container: &Field<'_>, handler: &Field<'_>, network: &mut Network, changes: &mut Vec<Change>) {
    let Some(action) =
        ["httpGet", "tcpSocket", "grpc"].into_iter().map(|key| handler.get(key)).find(Field::is_set)
    else {
        return;
    };
    let Some(port) = port(container, &action.get("port")).filter(|port| network.guards(*port)) else {
        return;
    };
    let is_tls = action.get("scheme").text().is_some_and(|scheme| scheme != "HTTP");
    if action.name() == "grpc" || is_tls || action.get("host").is_set() {
        return action.refuse(format!(
            "port {port} is wrapped, and passes only a tcpSocket or plain httpGet probe with no `host`; use one of those, or `exec`"
        ));
    }
    let path = match action.name() {
        // The agent itself takes every connection, so that would always pass.
        "tcpSocket" => {
            changes.push(Change::new(action.clone(), Value::Null));
            changes.push(Change::new(handler.at(&["httpGet", "path"]), Value::Text(TCP_PROBE.into())));
            changes.push(Change::new(handler.at(&["httpGet", "port"]), Value::Integer(port.into())));
            TCP_PROBE
        }
        _ => action.get("path").text().unwrap_or_default(),
    };
    let text = |header: &Field<'_>, key| header.get(key).text().unwrap_or_default().to_owned();
    let headers = action
        .get("httpHeaders")
        .items()
        .iter()
        .map(|header| (text(header, "name"), text(header, "value")))
        .collect();
    let path = if path.starts_with('/') { path.into() } else { format!("/{path}") };
    action.check(network.add_probe(port, path, headers));
}

/// By its number, or by its name among the container's.
fn port(container: &Field<'_>, port: &Field<'_>) -> Option<u16> {
    let number = match port.value() {
        Value::Text(name) => {
            let mut ports = container.get("ports").items().into_iter();
            ports.find(|own| own.get("name").text() == Some(name))?.get("containerPort")
        }
        _ => port.clone(),
    };
    number.number(u16::MAX.into())?.try_into().ok()
}

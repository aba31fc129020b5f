//! Wrapped ports, and their probes.

use tcx_policy::network::TCP_PROBE;

use crate::support::{granted, pod, refused};

fn wrapped(annotations: &str, container: &str) -> String {
    pod("", container).replace("{name: p}", &format!("{{name: p, annotations: {{{annotations}}}}}"))
}

#[test]
fn the_annotations_and_the_probes_of_wrapped_ports_are_granted() {
    let yaml = wrapped(
        "io.tcx.name: db, io.tcx.wrap: '80=web 81=web', io.tcx.wrap-out: '80:8080=api'",
        "ports: [{name: http, containerPort: 80}]
readinessProbe: {httpGet: {port: http, path: ready, httpHeaders: [{name: A, value: b}]}}
livenessProbe:
  tcpSocket:
    port: 81
  periodSeconds: 3
startupProbe: {tcpSocket: {port: 82}}
lifecycle: {preStop: {httpGet: {port: 80}}}",
    );
    let granted = granted(yaml, "");
    let network = &granted.terms[0].network;
    assert_eq!((network.names.len(), network.inbound.len(), network.outbound[&80].port), (1, 2, 8080));
    let probes = serde_json::to_string(&network.probes).unwrap();
    assert_eq!(probes, format!(r#"{{"80":{{"/":[],"/ready":[["A","b"]]}},"81":{{"{TCP_PROBE}":[]}}}}"#));
    assert!(granted.output.contains(TCP_PROBE) && granted.output.contains("82"), "{}", granted.output);
}

#[test]
fn what_would_not_pass_or_not_be_wrapped_is_refused() {
    let misplaced =
        "{apiVersion: apps/v1, kind: Deployment, metadata: {name: d, annotations: {io.tcx.wrap: '80=*'}},
 spec: {template: {spec: {containers: [{name: app, image: app}]}}}}";
    for (yaml, words) in [
        (wrapped("io.tcx.wrap: '80'", ""), "io.tcx.wrap: \"80\" is not a rule"),
        (wrapped("io.tcx.channels: true", ""), "put it in quotes"),
        (wrapped("io.tcx.warp: '80=*'", ""), "`io.tcx.warp` is unknown"),
        (wrapped("io.tcx.wrap: '80=*'", "readinessProbe: {grpc: {port: 80}}"), "or `exec`"),
        (wrapped("io.tcx.wrap: '80=*'", "readinessProbe: {httpGet: {port: 80, scheme: HTTPS}}"), "or `exec`"),
        (misplaced.into(), "move it to the template's"),
    ] {
        let refusals = refused(&yaml, "");
        assert!(refusals.len() == 1 && refusals[0].contains(words), "{refusals:?}");
    }
}

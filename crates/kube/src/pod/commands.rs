//! What the kubelet does to a running container: probes, hooks and the stop signal.

use std::collections::BTreeMap;

use tcx_policy::{ContainerGrant, pod::expand, signals};

use super::{Pod, variables};
use crate::field::Field;

const PROBE: &str = "exec httpGet tcpSocket grpc initialDelaySeconds timeoutSeconds periodSeconds successThreshold \
    failureThreshold terminationGracePeriodSeconds";

pub(super) fn review(pod: &Pod<'_>, container: &Field<'_>, grant: &mut ContainerGrant) {
    // In a probe, the kubelet expands only `env`, as it is written: one with `valueFrom` is empty.
    let mut literals: BTreeMap<_, _> =
        variables::added_by_job(pod).map(|name| (name, "")).into_iter().collect();
    for variable in container.get("env").items() {
        literals.extend(variable.get("name").text().zip(variable.get("value").text().or(Some(""))));
    }
    for probe in ["startupProbe", "livenessProbe", "readinessProbe"].map(|key| container.get(key)) {
        probe.only(PROBE);
        let expanded = |word: &String| expand(word, |name| literals.get(name).copied());
        grant.exec.extend(command(&probe).map(|words| words.iter().map(expanded).collect()));
    }

    let lifecycle = container.get("lifecycle");
    lifecycle.only("postStart preStop stopSignal");
    for hook in ["postStart", "preStop"].map(|key| lifecycle.get(key)) {
        hook.only("exec httpGet tcpSocket sleep");
        grant.exec.extend(command(&hook));
    }
    let signal = lifecycle.get("stopSignal");
    grant.signals.extend(signal.text().and_then(|name| signal.check(signals::parse(name))));
}

fn command(handler: &Field<'_>) -> Option<Vec<String>> {
    let exec = handler.get("exec");
    exec.only("command");
    Some(exec.get("command").texts()).filter(|words| !words.is_empty())
}

# shellcheck shell=bash
# shellcheck disable=SC2016 # They are jq's, or the pods' shells'.
# What the cluster tries on a granted pod. `tests/suite` has what only a shim could try.

# edited NAME FILTER: the cluster changes granted.json with jq, and makes the pod NAME of it.
edited() {
    jq --arg name "$1" --arg other "$REGISTRY/other" "def settings: .items[0]; def pod: .items[1];
        def named(\$name): pod.spec.containers[] | select(.name == \$name);
        pod.metadata.name = \$name | $2" granted.json | apply
}

# await_refusal POD CONTAINER REASON: it is that container's, and `kubectl describe` gives it.
await_refusal() {
    slowly prints "$3" field "pod/$1" ".status.containerStatuses[?(@.name==\"$2\")]..message"
    await_described "$1" "$3"
}

# Each container is edited in one way, so that one VM does for most.
full_each_edit_of_a_granted_pod_is_refused_with_its_reason() {
    sealed app
    sealed other
    jq --null-input --arg image "$REGISTRY/app" '{apiVersion: "v1", kind: "List", items: [
        {apiVersion: "v1", kind: "ConfigMap", metadata: {name: "settings"}, data: {mode: "safe"}},
        {apiVersion: "v1", kind: "Pod", metadata: {name: "app"}, spec: {
            restartPolicy: "Never",
            initContainers: [{name: "first", image: $image, args: ["true"]}],
            containers: ([("intact", "variable", "image", "user", "capability", "mount", "pinned") |
                {name: ., image: $image, args: ["sleep", "3600"]}] |
                last.volumeMounts = [{name: "settings", mountPath: "/etc/app"}]),
            volumes: [{name: "settings", configMap: {name: "settings"}}]
        }}
    ]}' | tcx grant -f - >granted.json

    edited changed 'named("variable").env = [{name: "LD_PRELOAD", value: "/x"}] |
        named("image").image = $other |
        named("user").securityContext.runAsUser = 7 |
        named("capability").securityContext.capabilities.add = ["SYS_ADMIN"] |
        named("mount").volumeMounts = [{name: "host", mountPath: "/host", readOnly: true}] |
        pod.spec.volumes += [{name: "host", hostPath: {path: "/etc/tcx"}}] |
        settings.data.mode = "unsafe" |
        pod.spec.containers += [named("intact") | .name = "extra"]'
    await_refusal changed variable 'the variable "LD_PRELOAD" (env)'
    await_refusal changed image '(image)'
    await_refusal changed user 'this user (user)'
    await_refusal changed capability 'these capabilities (capabilities)'
    await_refusal changed mount "the host's files at \"/host\""
    await_refusal changed pinned 'a change of the pinned file "mode"'
    await_refusal changed extra 'has no container "extra"'
    assert_eq intact "$(field pod/changed '.status.containerStatuses[?(@.state.running)].name')"
    kubectl delete pod changed --grace-period 1 >/dev/null

    edited skipped 'del(pod.spec.initContainers) | pod.spec.containers |= .[:1]'
    edited ungranted 'del(pod.metadata.annotations)'
    await_refusal skipped intact 'before the init container first has succeeded'
    await_described ungranted 'tcx grant -f'
}

# through PORT PATH: what `kubectl port-forward` to the pod "closed" gives.
through() {
    kubectl port-forward closed ":$1" >forward 2>&1 &
    eventually grep -q Forwarding forward
    curl --silent --noproxy '*' --max-time 20 "http://$(awk '{ print $3; exit }' forward)$2" || true
    kill $! 2>/dev/null || true
}

is_served() { [[ $(through 80 "$1") == "$2" ]]; }

full_the_cluster_gets_from_a_running_pod_only_what_is_allowed() {
    sealed closed
    tcx grant -f - --logs nobody --allow port/80,configmap/live <<END | sed 's/\[test, -e, /[cat, /' | apply
{apiVersion: v1, kind: ConfigMap, metadata: {name: pinned}, data: {mode: safe}}
---
{apiVersion: v1, kind: ConfigMap, metadata: {name: live}, data: {colour: red}}
---
apiVersion: v1
kind: Pod
metadata: {name: closed, annotations: {note: mine}}
spec:
  restartPolicy: OnFailure
  containers:
  - name: app
    image: $REGISTRY/closed
    command: [sh, -c]
    args:
    - >-
      dd if=/dev/zero bs=1M count=8;
      httpd -p 127.0.0.1:81 -h /all; httpd -p 127.0.0.1:80 -h /all;
      until grep -q end /all/colour; do sleep 1; done; exit 1
    ports: [{containerPort: 80}, {containerPort: 81}]
    readinessProbe: {exec: {command: [test, -e, /all/mode]}, periodSeconds: 5, timeoutSeconds: 20}
    volumeMounts: [{name: all, mountPath: /all}, {name: pinned, mountPath: /pinned}]
  - {name: brief, image: $REGISTRY/closed, command: [sh, -c, 'echo private >/dev/termination-log']}
  volumes:
  - {name: pinned, configMap: {name: pinned}}
  - name: all
    projected:
      sources:
      - configMap: {name: live}
      - downwardAPI: {items: [{path: note, fieldRef: {fieldPath: "metadata.annotations['note']"}}]}
END
    await_described closed 'does not allow this command (exec)'
    await pod/closed "$(status_of brief).state.terminated.reason" Completed
    assert_lacks "$(field pod/closed .status)" private
    slowly is_served /note mine
    assert_eq '' "$(through 81 /note)$(kubectl logs closed)"
    refused '(exec)' kubectl exec closed -- cat /all/note
    refused '(exec)' kubectl cp closed:/all/note taken
    assert_eq '' "$(timeout 5 kubectl attach closed 2>/dev/null || true)"

    kubectl patch configmap pinned --patch '{"data": {"mode": "unsafe"}}'
    slowly grep -qs unsafe "$TCX_RIG_STATE/kubelet/pods/$(field pod/closed .metadata.uid)/volumes/kubernetes.io~configmap/pinned/mode"
    kubectl patch configmap live --patch '{"data": {"colour": "blue"}}'
    slowly is_served /colour blue
    assert_eq safe "$(tcx exec default/closed cat /pinned/mode)"

    kubectl patch configmap live --patch '{"data": {"colour": "end"}}'
    await_described closed 'a change of the pinned file "mode"'
}

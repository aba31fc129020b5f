# shellcheck shell=bash
# What cases do to the rig's Kubernetes. OBJECT is as kubectl takes it, such as pod/web.

# A line of shell that waits, and ends at SIGTERM.
# shellcheck disable=SC2034 # For the cases.
IDLE='trap exit TERM; while :; do sleep 600 & wait; done'

# apply: creates or updates what the YAML on stdin describes.
apply() { kubectl apply --validate=false --filename - >/dev/null; }

# pod NAME [CLASS]: creates a pod from the lines of its `spec` on stdin. The class is tcx-local unless
# $TCX_POD_CLASS says otherwise: `runc` shows what a case expects of any runtime.
pod() {
    local class=${2:-${TCX_POD_CLASS:-tcx-local}}
    {
        printf '%s\n' 'apiVersion: v1' 'kind: Pod' "metadata: {name: $1, labels: {app: $1}}" 'spec:'
        [[ $class == runc ]] || echo "  runtimeClassName: $class"
        sed 's/^/  /'
    } | apply
}

# field OBJECT JSONPATH: such as `field pod/web .status.podIP`.
field() { kubectl get "$1" --output "jsonpath={$2}"; }

# status_of CONTAINER: the JSONPath of its status.
status_of() { echo ".status.containerStatuses[?(@.name==\"$1\")]"; }

# await OBJECT JSONPATH VALUE: waits until that field has the value.
await() {
    kubectl wait --timeout 180s --for "jsonpath={$2}=$3" "$1" >/dev/null ||
        fail "$2 never became $3; the status of $1 is: $(field "$1" .status)"
}

# ready POD...
ready() { kubectl wait --timeout 180s --for condition=Ready pod "$@" >/dev/null; }

# rolled_out OBJECT
rolled_out() { kubectl rollout status --timeout 300s "$1" >/dev/null; }

# within POD CONTAINER LINE: runs a line of shell there.
within() { kubectl exec "$1" --container "$2" -- sh -c "$3"; }

# slowly CMD...: like `eventually`, for a command that costs as much as kubectl, and for three minutes.
slowly() {
    local deadline=$((SECONDS + 180))
    until "$@"; do
        ((SECONDS < deadline)) || fail "this never succeeded: $*"
        sleep 1
    done
}

# prints PART CMD...: its output holds PART. For `slowly`.
prints() { [[ $("${@:2}" 2>&1) == *"$1"* ]]; }

# await_log POD CONTAINER TEXT
await_log() { slowly prints "$3" kubectl logs "$1" --container "$2"; }

# await_described POD TEXT: waits until `kubectl describe` says it.
await_described() { slowly prints "$2" kubectl describe pod "$1"; }

# sandbox_id POD: which is also its VM's id.
sandbox_id() {
    local uid
    uid=$(field "pod/$1" .metadata.uid)
    ctr --namespace k8s.io containers list --quiet \
        "labels.\"io.kubernetes.pod.uid\"==$uid,labels.\"io.cri-containerd.kind\"==sandbox"
}

# After each case. The warnings show only if it failed.
clear_suite() {
    local ours=metadata.namespace!=kube-system,metadata.name!=kubernetes,metadata.name!=kube-root-ca.crt
    kubectl get events --all-namespaces --field-selector type=Warning --no-headers \
        --output custom-columns=:.involvedObject.name,:.message | tail -n 12
    kubectl delete --all-namespaces --field-selector "$ours" --grace-period 1 --timeout 120s \
        cronjobs,jobs,deployments,replicasets,statefulsets,daemonsets,pods,services,configmaps,secrets,pvc,pv >/dev/null
    kubectl delete --raw /api/v1/namespaces/default/events >/dev/null
}

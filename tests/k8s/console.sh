# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# The owner's private console for pods, and their sealed logs.

# granted NAME...: grants and creates a pod of each name from the lines of `spec` on stdin, in which IMAGE
# stands for a sealed busybox. It sets $grant.
granted() {
    local name
    docker image inspect "$REGISTRY/console" &>/dev/null || sealed console
    {
        printf '%s\n' 'apiVersion: v1' 'kind: Pod' 'metadata:' '  name: the-pods-name' 'spec:'
        sed "s/^/  /; s|IMAGE|$REGISTRY/console|"
    } >pod.yaml
    tcx grant -f pod.yaml >granted.yaml
    for name; do
        sed "s/the-pods-name/$name/" granted.yaml | apply
    done
    grant=$(field "pod/$1" '.metadata.annotations.io\.tcx\.grant')
}

forwarders() { pgrep --count --full '^kubectl port-forward' || true; }

has_forwarders() { (($(forwarders) == $1)); }

# fetch PATH: through the port in the file "forwards".
fetch() { curl --silent --fail "http://$(awk '{ print $3 }' forwards)$1"; }

# without_kubectl CMD...
without_kubectl() { PATH=/nowhere "$(command -v "$1")" "${@:2}"; }

test_a_pods_console_and_its_sealed_log() {
    local job
    granted web <<'END'
containers:
- name: first
  image: IMAGE
  command: [sh, -c, 'echo one; echo served >/tmp/page; exec httpd -f -p 127.0.0.1:80 -h /tmp']
- name: second
  image: IMAGE
  env: [{name: WHO, value: second}]
  command: [sh, -c, 'for n in 1 2 3; do echo $n; sleep 0.3; done; until [ -e /tmp/crash ]; do sleep 0.2; done; echo dying >&2; exit 9']
END
    ready web
    assert_contains "$(tcx ps)" default/web
    assert_eq default/web "$(tcx ps --json | jq -r '.[].pod')"
    export TCX_HOST_SOCKET=/nowhere

    assert_eq one "$(tcx logs default/web 2>notes)"
    assert_contains "$(<notes)" "your grant ${grant::12}"
    exits 5 tcx exec -i default/web -c second -- sh -c 'echo "$WHO $(cat)"; exit 5' <<<typed >out
    assert_eq "second typed" "$(<out)"
    tcx attest --json --grant "$grant" >report
    assert_eq "1 true default/web" "$(jq -r '[length, .[0].ok, .[0].names[]] | join(" ")' report)"

    tcx port-forward default/web :80 >forwards &
    job=$!
    eventually grep -q 80 forwards
    assert_eq served "$(fetch /page)"
    eventually has_forwarders 1
    kill_outright "$job"
    eventually has_forwarders 0

    kubectl logs web --all-containers | tcx logs --running - >out
    assert_eq "1 2 3 one" "$(sort out | xargs)"
    refused "NAMESPACE/POD" tcx exec web true

    tcx cp default/web:/tmp/page .
    assert_eq served "$(<page)"
    # The command may be killed with its container.
    tcx exec default/web -c second touch /tmp/crash || true
    await pod/web '.status.containerStatuses[1].restartCount' 1
    kubectl logs web --container second --previous >log
    assert_lacks "$(<log)" dying
    tcx logs - --container second --grant "$grant" --verbose <log >out 2>err
    assert_eq "1 2 3" "$(xargs <out)"
    assert_contains "$(<err)" "container second in VM"
    assert_contains "$(<err)" dying
    refused "log of container second, not of first" tcx logs - --container first <log
    refused "does not name image" tcx logs - --image "$(printf %064d 0)" <log
    refused "forged or damaged" tcx logs <(sed -E '2s/^(tcx1 R 0 )..../\1AAAA/' log)
    refused "not a sealed record" tcx logs <(sed '2i forged' log)
    refused "records 0 to 0 are missing" tcx logs <(sed 2d log)
    refused "record 0 is repeated" tcx logs <(sed 2p log)
    refused "record 0 is repeated or out of order" tcx logs <(sed '2{h;d}; 3G' log)
    refused "is not the VM's" tcx logs <(sed '2i tcx: forged' log)
    exits 3 tcx logs <(sed '$d' log)
    exits 3 tcx logs <(kubectl logs web --container first && cat log)

    # The cluster's word is checked.
    kubectl annotate --overwrite pod web io.tcx.grant=000000000000
    refused "not to 000000000000" tcx exec default/web true
}

full_a_kubeconfig_for_one_namespace_is_enough() {
    granted one two <<<'containers: [{name: app, image: IMAGE, command: [sh, -c, "echo spoken; sleep 600"]}]'
    kubectl create serviceaccount console
    kubectl create role console --verb get,list,create --resource pods,pods/portforward
    kubectl create rolebinding console --role console --serviceaccount default:console
    { grep -v client- "$KUBECONFIG" && echo "    token: $(kubectl create token console)"; } >tenant.conf
    ready one two
    export TCX_HOST_SOCKET=/nowhere
    KUBECONFIG=tenant.conf refused forbidden kubectl get pods --all-namespaces

    assert_eq spoken "$(KUBECONFIG=tenant.conf tcx logs default/one)"
    assert_contains "$(KUBECONFIG=tenant.conf tcx top default/two)" "sleep 600"
    KUBECONFIG=tenant.conf tcx attest --grant "$grant" >checklist 2>notes
    assert_contains "$(<checklist)" "2 verified, 0 NOT verified"
    assert_eq "" "$(<notes)"
    assert_eq spoken "$(without_kubectl tcx logs default/two)"
    assert_contains "$(without_kubectl tcx attest --grant "$grant")" "2 verified, 0 NOT verified"
    refused "the cluster has no pod default/absent" tcx attest default/absent
    refused "no host has a VM of yours for pod default/absent" without_kubectl tcx attest default/absent

    # A pod that only claims the grant.
    pod pretender runc <<<"containers: [{name: app, image: busybox, command: [sleep, '600']}]"
    kubectl annotate pod pretender "io.tcx.grant=$grant"
    ready pretender
    KUBECONFIG=tenant.conf exits 1 tcx attest --json --grant "$grant" >report
    assert_eq "3 default/pretender" "$(jq -r '[length, (.[] | select(.ok | not) | .names[])] | join(" ")' report)"
    refused "with a runtime class of tcx" tcx exec default/pretender true

    kubectl annotate pod one io.tcx.grant-
    refused "the pod names no grant" tcx exec default/one true
    tcx exec --grant "$grant" default/one true
    eventually has_forwarders 0
}

full_a_forward_outlives_its_kubectl_and_a_log_its_vm() {
    local job
    granted web <<'END'
restartPolicy: Never
containers:
- {name: app, image: IMAGE, command: [sh, -c, 'echo spoken | tee /tmp/page; exec httpd -f -p 127.0.0.1:80 -h /tmp']}
END
    ready web
    tcx port-forward default/web :80 >forwards &
    job=$!
    eventually grep -q 80 forwards
    eventually fetch /page
    kill_outright "$(pgrep --full '^kubectl port-forward')"
    assert_eq spoken "$(fetch /page)"
    kill "$job"
    eventually has_forwarders 0

    kill_outright "$(qemu_pid "$(sandbox_id web)")"
    await pod/web .status.phase Failed
    kubectl logs web | exits 3 tcx logs - --container app >out 2>err || fail "$(<err)"
    assert_eq spoken "$(<out)"
    assert_contains "$(<err)" "no closing record"
    assert_contains "$(<err)" "The host says"
    refused "has ended" tcx logs default/web
}

full_a_pod_in_local_mode_is_its_hosts() {
    pod plain <<<"containers: [{name: app, image: busybox, command: [sh, -c, 'echo spoken; sleep 600']}]"
    await_log plain app spoken
    assert_eq spoken "$(tcx --home nobody logs default/plain -c app)"
    assert_contains "$(tcx attest default/plain --owner rig.host)" "nothing is hidden from the host"
    TCX_HOST_SOCKET=/nowhere refused "bound to owner rig.host" tcx exec default/plain true
}

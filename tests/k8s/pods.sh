# shellcheck shell=bash
# shellcheck disable=SC2016 # The pods' shells expand these.
# What a pod can do under tcx-local. With TCX_POD_CLASS=runc, the same is asked of runc.

is_runc() { [[ ${TCX_POD_CLASS:-} == runc ]]; }

# settings VALUE: a ConfigMap and a Secret that hold it.
settings() {
    apply <<END
{apiVersion: v1, kind: ConfigMap, metadata: {name: settings}, data: {colour: $1, only-$1: ""}}
---
{apiVersion: v1, kind: Secret, metadata: {name: password}, stringData: {word: secret-$1}}
END
}

test_one_pod_does_it_all() {
    start_shop
    shop_started_in_order
    shop_shares_its_network_and_ipc
    shop_has_its_users
    shop_has_its_empty_directories
    shop_follows_its_settings
    shop_answers_kubectl
    shop_has_statistics
    shop_restarts_one_container
    is_runc || assert_eq 1 "$(pgrep --count --full -- '^qemu-system.* -name tcx-[0-9a-f]{64}')"
}

start_shop() {
    settings red
    pod shop <<END
securityContext: {fsGroup: 2000, supplementalGroups: [3000]}
initContainers:
- name: sidecar
  image: busybox
  restartPolicy: Always
  command: [sh, -c, 'echo sidecar >>/work/order; chmod 666 /work/order; $IDLE']
  startupProbe: {exec: {command: [test, -s, /work/order]}, periodSeconds: 1, timeoutSeconds: 20, failureThreshold: 60}
  volumeMounts: [{name: work, mountPath: /work}]
- name: init
  image: busybox
  command: [sh, -c, 'echo init >>/work/order; mkdir /work/site; echo from-init >/work/site/index.html']
  volumeMounts: [{name: work, mountPath: /work}]
containers:
- name: web
  image: nginx
  readinessProbe: {httpGet: {port: 80}, periodSeconds: 2, timeoutSeconds: 20}
  livenessProbe: {tcpSocket: {port: 80}, periodSeconds: 5, timeoutSeconds: 20, failureThreshold: 10}
  volumeMounts: [{name: work, mountPath: /usr/share/nginx/html, subPath: site, readOnly: true}]
- name: app
  image: $REGISTRY/busybox
  command:
  - sh
  - -c
  - 'echo app >>/work/order; echo "out \$(POD)"; echo err >&2; httpd -p 127.0.0.1:8080 -h /work/site; $IDLE'
  env:
  - {name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: ADDRESS, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  securityContext:
    runAsUser: 1000
    runAsGroup: 1001
    readOnlyRootFilesystem: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  lifecycle: {postStart: {exec: {command: [touch, /fast/hooked]}}}
  volumeMounts:
  - {name: work, mountPath: /work}
  - {name: fast, mountPath: /fast}
  - {name: settings, mountPath: /settings}
  - {name: settings, mountPath: /etc/colour, subPath: colour}
  - {name: password, mountPath: /password}
  - {name: about, mountPath: /about}
  - {name: all, mountPath: /all}
volumes:
- {name: work, emptyDir: {}}
- {name: fast, emptyDir: {medium: Memory, sizeLimit: 4Mi}}
- {name: settings, configMap: {name: settings}}
- {name: password, secret: {secretName: password, defaultMode: 0440}}
- {name: about, downwardAPI: {items: [{path: labels, fieldRef: {fieldPath: metadata.labels}}]}}
- name: all
  projected:
    sources:
    - configMap: {name: settings, items: [{key: colour, path: deep/colour}]}
    - secret: {name: password}
END
    ready shop
}

shop_started_in_order() {
    assert_eq $'sidecar\ninit\napp\n/fast/hooked' "$(within shop app 'cat /work/order; ls /fast/hooked')"
}

shop_shares_its_network_and_ipc() {
    local address look='readlink /proc/self/ns/ipc; hostname; cat /dev/shm/note'
    address=$(field pod/shop .status.podIP)
    assert_eq from-init "$(curl --silent --max-time 20 "$address")"
    assert_eq "from-init $address shop" \
        "$(within shop app 'echo $(wget -qO- 127.0.0.1) $ADDRESS $(hostname); echo shared >/dev/shm/note')"
    assert_eq "$(within shop app "$look")" "$(within shop web "$look")"
    assert_contains "$(within shop web 'cat /etc/hosts')" "$address"$'\tshop'
    assert_contains "$(within shop web 'cat /etc/resolv.conf')" 'search default.svc.cluster.local'
    assert_lacks "$(within shop app ps)" nginx
}

shop_has_its_users() {
    local seen
    seen=$(within shop app 'id -u; id -G; grep -E "^(CapBnd|NoNewPrivs|Seccomp):" /proc/self/status
        touch /work/mine; stat -L -c "%u:%g %a" /work/mine /password/word; touch /tmp/x 2>&1 || true')
    assert_eq '1000 1001 2000 3000 CapBnd: 0000000000000000 NoNewPrivs: 1 Seccomp: 2 1000:2000 644 0:2000 440 touch: /tmp/x: Read-only file system' \
        "$(xargs <<<"$seen")"
}

shop_has_its_empty_directories() {
    local on_host
    assert_eq tmpfs "$(within shop app 'stat -f -c %T /fast')"
    refused 'No space left' within shop app 'dd if=/dev/zero of=/fast/big bs=1M count=5'
    refused 'Read-only' within shop web 'touch /usr/share/nginx/html/x'
    on_host=$TCX_RIG_STATE/kubelet/pods/$(field pod/shop .metadata.uid)/volumes/kubernetes.io~empty-dir
    assert_eq "$on_host/work" "$(find "$on_host" -name work)"
    is_runc || assert_eq '' "$(find "$on_host"/{work,fast} -type f)"
}

shop_follows_its_settings() {
    local look='echo $(ls /settings) $(for f in /settings/colour /password/word /all/deep/colour /all/word /etc/colour /about/labels
        do cat $f; echo; done)'
    assert_eq 'colour only-red red secret-red red secret-red red app="shop"' "$(within shop app "$look")"
    assert_eq default "$(within shop app 'cat /var/run/secrets/kubernetes.io/serviceaccount/namespace')"
    settings blue
    kubectl label pod shop tier=one >/dev/null
    # A subPath never follows.
    slowly prints 'colour only-blue blue secret-blue blue secret-blue red app="shop" tier="one"' within shop app "$look"
    refused 'Read-only' within shop app 'touch /settings/x'
}

shop_answers_kubectl() {
    assert_eq $'err\nout shop' "$(kubectl logs shop --container app | sort)"
    assert_eq PIPED "$(kubectl exec --stdin shop --container app -- tr a-z A-Z <<<piped)"
    exits 7 within shop app 'exit 7'

    head -c 1000000 /dev/urandom >sent
    kubectl cp --container app sent shop:/work/file
    kubectl cp --container sidecar shop:work/file back
    cmp sent back

    # This server listens on the pod's loopback alone.
    kubectl port-forward shop 18080:8080 &>forward.log &
    eventually grep -q Forwarding forward.log
    assert_eq from-init "$(curl --silent --max-time 20 127.0.0.1:18080 || cat forward.log)"
    kill $!
}

has_statistics() {
    kubectl get --raw /api/v1/nodes/rig/proxy/stats/summary | jq --exit-status '.pods[] | select(.podRef.name == "shop") |
        .memory.workingSetBytes > 0 and
        ([.containers[] | select(.cpu.usageCoreNanoSeconds > 0 and .memory.workingSetBytes > 0).name] | sort)
        == ["app", "sidecar", "web"]' >/dev/null
}

shop_has_statistics() { slowly has_statistics; }

shop_restarts_one_container() {
    local sandbox
    sandbox=$(sandbox_id shop)
    within shop web 'touch /before; nginx -s quit' &>/dev/null || true
    await pod/shop "$(status_of web).restartCount" 1
    ready shop
    assert_eq "$sandbox 0" "$(sandbox_id shop) $(field pod/shop "$(status_of app).restartCount")"
    assert_eq from-init "$(within shop web 'test ! -e /before && wget -qO- 127.0.0.1')"
    assert_contains "$(kubectl logs --previous shop --container web)" 'gracefully shutting down'
}

full_containers_share_pids_and_end_gracefully() {
    pod ending <<END
shareProcessNamespace: true
terminationGracePeriodSeconds: 15
containers:
- name: polite
  image: busybox
  command: [sh, -c, 'trap "cat /hook >/dev/termination-log; exit 3" TERM; while :; do sleep 601 & wait; done']
  lifecycle: {preStop: {exec: {command: [sh, -c, 'printf "after the hook" >/hook']}}}
- name: deaf
  image: busybox
  command: [sh, -c, 'trap "" TERM; while :; do sleep 602; done']
END
    ready ending
    assert_contains "$(within ending deaf ps)" 'sleep 601'
    # An orphan is reaped, and PID 1 is no container's.
    assert_lacks "$(within ending deaf '(true &); sleep 2; ps -o stat')" Z
    assert_lacks "$(within ending deaf 'cat /proc/1/cmdline | tr "\0" " "')" trap

    # The finalizer keeps the last status in view.
    kubectl patch pod ending --patch '{"metadata": {"finalizers": ["tcx.test/keep"]}}' >/dev/null
    trap 'kubectl patch pod ending --patch "{\"metadata\": {\"finalizers\": null}}"' EXIT
    kubectl delete pod ending --wait=false
    await pod/ending .status.phase Failed
    assert_eq '3 after the hook' "$(field pod/ending "$(status_of polite).state.terminated['exitCode', 'message']")"
    assert_eq 137 "$(field pod/ending "$(status_of deaf).state.terminated.exitCode")"
}

full_failures_are_retried_and_probes_are_heeded() {
    pod shaky <<END
terminationGracePeriodSeconds: 2
initContainers:
- name: init
  image: busybox
  command: [sh, -c, 'test -e /work/tried || { touch /work/tried; exit 1; }']
  volumeMounts: [{name: work, mountPath: /work}]
containers:
- name: app
  image: busybox
  command: [sh, -c, '$IDLE']
  livenessProbe: {exec: {command: [sh, -c, '! cat /ill']}, periodSeconds: 2, timeoutSeconds: 20, failureThreshold: 1}
  readinessProbe: {exec: {command: [sh, -c, 'test ! -e /slow || sleep 600']}, periodSeconds: 2, timeoutSeconds: 5}
volumes: [{name: work, emptyDir: {}}]
END
    ready shaky
    assert_eq 1 "$(field pod/shaky '.status.initContainerStatuses[0].restartCount')"
    within shaky app 'touch /slow'
    await pod/shaky "$(status_of app).ready" false
    within shaky app 'echo a symptom >/ill'
    await pod/shaky "$(status_of app).restartCount" 1
    ready shaky
    await_described shaky 'a symptom'
}

full_a_pod_runs_to_its_end() {
    pod batch <<END
restartPolicy: Never
initContainers: [{name: sidecar, image: busybox, restartPolicy: Always, command: [sh, -c, '$IDLE']}]
containers:
- {name: count, image: busybox, command: [seq, '20000']}
- {name: wrong, image: busybox, command: [sh, -c, 'echo why; exit 9'], terminationMessagePolicy: FallbackToLogsOnError}
- {name: absent, image: busybox, command: [no-such-program]}
END
    await pod/batch .status.phase Failed
    cmp <(seq 20000) <(kubectl logs batch --container count)
    assert_eq '9 why' "$(field pod/batch "$(status_of wrong).state.terminated['exitCode', 'message']")"
    assert_contains "$(field pod/batch "$(status_of absent).state.terminated.message")" no-such-program
}

full_a_pod_reaches_a_service_and_the_api_server() {
    pod web <<<'containers: [{name: web, image: nginx}]'
    pod client <<<"containers: [{name: client, image: busybox, command: [sh, -c, '$IDLE']}]"
    kubectl expose pod web --port 80
    ready web client
    slowly prints 'Welcome to nginx' within client client "wget -T 5 -qO- $(field service/web .spec.clusterIP)"
    refused '400 Bad Request' within client client 'wget -T 20 -O- http://$KUBERNETES_SERVICE_HOST:443'
}

full_a_running_pod_gains_a_debugger_and_is_resized() {
    local limit='{"spec": {"containers": [{"name": "app", "resources": {"limits": {"memory": "MIB"}, "requests": {"memory": "MIB"}}}]}}'
    pod live <<END
shareProcessNamespace: true
containers: [{name: app, image: busybox, command: [sh, -c, '$IDLE'], resources: {limits: {memory: 128Mi}}}]
END
    ready live
    kubectl debug live --image busybox --container debugger --profile baseline -- ps
    await_log live debugger 'sleep 600'
    kubectl patch pod live --subresource resize --patch "${limit//MIB/100Mi}"
    slowly prints $((100 << 20)) within live app 'cat /sys/fs/cgroup/memory.max'
    ! is_runc || return 0
    kubectl patch pod live --subresource resize --patch "${limit//MIB/1Gi}"
    slowly prints 'cannot grow' field pod/live '.status.conditions[*].message'
    assert_eq "$((100 << 20)) 0" "$(within live app 'cat /sys/fs/cgroup/memory.max') $(field pod/live "$(status_of app).restartCount")"
}

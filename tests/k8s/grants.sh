# shellcheck shell=bash
# `tcx grant -f`, and the pods that it grants.

# shop IMAGE: a Deployment of a sealed web server, with a public sidecar that reaches it on the loopback.
shop() {
    cat <<END
apiVersion: v1
kind: ConfigMap
metadata: {name: shop}
data: {greeting: hello}
---
apiVersion: v1
kind: Service
metadata: {name: shop}
spec:
  selector: {app: shop}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  selector:
    matchLabels: &labels {app: shop}
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: web
        image: $REGISTRY/$1
        args: [sh, -c, 'echo \$(greeting) from \$IMAGE as \`id -u\` >/www/index.html; exec httpd -f -p 8080 -h /www']
        envFrom: [{configMapRef: {name: shop}}]
        env: [{name: POD, valueFrom: {fieldRef: {fieldPath: metadata.name}}}]
        securityContext: {runAsNonRoot: true}
        resources: {limits: {memory: 32Mi}}
        volumeMounts: [{name: www, mountPath: /www}]
        readinessProbe: {httpGet: {port: 8080}, periodSeconds: 3, timeoutSeconds: 10}
        livenessProbe: {tcpSocket: {port: 8080}, initialDelaySeconds: 60, timeoutSeconds: 10}
      - name: watcher
        image: $REGISTRY/busybox # It is not sealed.
        command: [sleep, '3600']
        resources: {limits: {memory: 32Mi}}
        volumeMounts: [{name: shop, mountPath: /etc/shop}]
        readinessProbe:
          exec: {command: [sh, -c, 'wget -qO- 127.0.0.1:8080 | grep -f /etc/shop/greeting']}
          periodSeconds: 5
          timeoutSeconds: 30
      volumes:
      - {name: www, emptyDir: {}}
      - {name: shop, configMap: {name: shop}}
END
}

# granted_id FILE: the grant that the output of `tcx grant -f` names.
granted_id() { sed -nE 's/.*io\.tcx\.grant"?: "?([0-9a-f]{64}).*/\1/p' "$1"; }

grant_state() { tcx grant ls --json | jq --raw-output --arg id "$1" '.[] | select(.id == $id) | .state'; }

# tags REPOSITORY
tags() { curl --silent --noproxy '*' "http://$REGISTRY/v2/$1/tags/list" | jq --raw-output '.tags[]?'; }

serves() { slowly prints "$1" curl --silent --noproxy '*' --max-time 10 "$(field service/shop .spec.clusterIP)"; }

shop_pods() { kubectl get pods --selector app=shop --output name | cut -d/ -f2; }

has_two_pods() { (($(shop_pods | wc -l) == 2)); }

test_a_deployment_serves_rolls_over_and_is_attested() {
    local old new name
    sealed shop-1 'USER 1000'
    sealed shop-2 'USER 1001'
    shop shop-1 | tcx grant -f - >old.yaml
    old=$(granted_id old.yaml)
    apply <old.yaml
    rolled_out deployment/shop
    serves 'hello from shop-1 as 1000'
    tcx attest --grant "$old" >attested
    for name in $(shop_pods); do
        assert_contains "$(<attested)" "$name"
    done

    shop shop-2 | tcx grant -f - >new.yaml
    new=$(granted_id new.yaml)
    [[ $new != "$old" ]] || fail "another image has the same grant"
    apply <new.yaml
    rolled_out deployment/shop
    slowly has_two_pods
    serves 'hello from shop-2 as 1001'
    assert_eq 'active active' "$(grant_state "$old") $(grant_state "$new")"
    for name in $(shop_pods); do
        tcx attest "default/$name" --grant "$new"
    done
    exits 1 tcx attest "default/$name" --grant "$old"
}

test_the_same_yaml_gives_the_same_grant_however_it_is_saved() {
    local id
    sealed same 'USER 1000'
    shop same >shop.yaml
    tcx grant -f shop.yaml --repository "$REGISTRY/copies" --expires 30d >granted.yaml
    id=$(granted_id granted.yaml)
    assert_contains "$(<granted.yaml)" "$REGISTRY/same@sha256:"
    assert_contains "$(<granted.yaml)" "$REGISTRY/copies:$(tags copies)@sha256:"
    kubectl apply --dry-run=server --validate=strict --filename granted.yaml

    { printf '\xef\xbb\xbf# A comment.\n---\n---\n' && cat shop.yaml && echo ---; } | sed 's/$/\r/' >windows.yaml
    tcx grant -f windows.yaml >windows.out
    assert_eq "$id" "$(granted_id windows.out)"
    tcx grant -f granted.yaml | cmp - granted.yaml
    refused 'put -f before it' tcx grant shop.yaml

    mkdir chart
    kubectl create --dry-run=client --filename shop.yaml --output json >chart/all.json
    echo 'not: [yaml' >chart/NOTES.txt
    tcx grant revoke "$id"
    tcx grant -f chart --expires 30d >chart.out 2>said
    assert_eq "$id" "$(granted_id chart.out)"
    assert_contains "$(<said)" 'reinstates it'
    assert_eq 3 "$(kubectl apply --dry-run=server --filename chart.out | wc -l)"

    tcx grant show "${id:0:12}" >shown
    for part in 'It expires at' "from $REGISTRY/same" '/etc/shop/greeting is pinned' 'set POD to any name' wget; do
        assert_contains "$(<shown)" "$part"
    done
    tcx grant -f shop.yaml --logs nobody --max-binds 3 >quiet.yaml
    id=$(granted_id quiet.yaml)
    assert_contains "$(tcx grant ls | grep "^${id:0:12}" | tr -s ' ')" 'nobody 0/3 never pod: web, watcher'
}

test_refused_yaml_pushes_and_grants_nothing() {
    local before grant=(tcx grant -f shop.yaml --repository "$REGISTRY/untouched")
    sealed fine 'USER 1000'
    before=$(tcx grant ls --quiet)
    shop absent | sed 's|emptyDir: {}|hostPath: {path: /srv}|' >shop.yaml
    exits 1 "${grant[@]}" >out 2>said
    assert_eq '' "$(<out)"
    assert_contains "$(<said)" "shop.yaml:28: cannot read $REGISTRY/absent"
    assert_contains "$(grep '^shop.yaml:47: ' said)" '--allow volume/www'

    shop fine >shop.yaml
    tcx --home stranger enrol "$(tcx-deploy token owner pod-stranger)"
    refused "shop.yaml:28: $REGISTRY/fine was sealed by owner tenant" "${grant[@]}" --home stranger
    refused 'would have expired already' "${grant[@]}" --expires 2001-01-01
    refused 'volume/www matches nothing' "${grant[@]}" --allow volume/www
    shop fine | sed "s/hello/$(printf '%0100000d' 0 | tr 0 a)/; s/greeting: \(.*\)}/a: \&a \1, b: *a, c: *a}/" >shop.yaml
    refused 'shop.yaml:13: deployment/shop: the grant has' "${grant[@]}"
    assert_eq "$before" "$(tcx grant ls --quiet)"
    assert_eq '' "$(tags untouched)"
}

full_a_job_with_every_kind_of_volume_runs_as_granted() {
    local found
    sealed job 'USER 1000:1001'
    mkdir hosts
    echo shared >hosts/file
    kubectl create secret generic outside --from-literal key=outside
    tcx grant -f - --logs host --allow secret/outside,volume/hosts,message/job <<END | apply
apiVersion: v1
kind: Secret
metadata: {name: inside}
stringData: {key: inside}
---
apiVersion: batch/v1
kind: Job
metadata: {name: job}
spec:
  completionMode: Indexed
  completions: 1
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        fsGroup: 2000
        supplementalGroups: [3000]
        sysctls: [{name: net.ipv4.tcp_syncookies, value: '0'}]
      initContainers:
      - {name: sidecar, image: $REGISTRY/job, args: [sleep, '3600'], restartPolicy: Always}
      containers:
      - name: job
        image: $REGISTRY/job
        workingDir: /all
        command: [sh, -c]
        args:
        - >-
          echo \$(JOB_COMPLETION_INDEX) \$(BOTH) \$MEMORY \`id -u\` \`id -G\` \`stat -Lc %a:%g key\`
          \`cat key\` \`cat /outside\` \`cat name\` \`cat /hosts/file\` | tee /work/copy /dev/termination-log
        envFrom: [{prefix: X_, secretRef: {name: outside}}]
        env:
        - {name: IN, valueFrom: {secretKeyRef: {name: inside, key: key}}}
        - {name: BOTH, value: \$(IN)+\$(X_key)}
        - {name: MEMORY, valueFrom: {resourceFieldRef: {resource: limits.memory, divisor: 1Mi}}}
        resources: {limits: {memory: 32Mi}}
        securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
        volumeMounts:
        - {name: all, mountPath: /all/}
        - {name: outside, mountPath: /outside, subPath: key}
        - {name: work, mountPath: /work, subPathExpr: \$(IN)}
        - {name: hosts, mountPath: /hosts, readOnly: true}
      volumes:
      - {name: work, emptyDir: {medium: Memory, sizeLimit: 8Mi}}
      - {name: outside, secret: {secretName: outside}}
      - {name: hosts, hostPath: {path: $PWD/hosts}}
      - name: all
        projected:
          defaultMode: 0400
          sources:
          - secret: {name: inside}
          - downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.namespace}}]}
END
    slowly prints True field job/job '.status.conditions[*].status'
    found=$(kubectl logs job/job --container job)
    assert_eq '0 inside+outside 32 1000 1001 2000 3000 440:2000 inside outside default shared' "$found"
    assert_eq "$found" "$(field pods '.items[0].status.containerStatuses[0].state.terminated.message')"
    await job/job .status.succeeded 1
}

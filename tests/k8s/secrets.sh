# shellcheck shell=bash
# shellcheck disable=SC2016 # The kubelet and the container's shell expand what is in single quotes.
# Secrets that the cluster never sees, and the applications' socket in a pod.

secretive_pod() {
    cat <<'END'
apiVersion: v1
kind: Secret
metadata: {name: db}
stringData: {password: secret-of-the-database, key: secret-of-the-first-key}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {mode: prod}
---
apiVersion: v1
kind: Pod
metadata:
  name: shop
  annotations: {io.tcx.name: shop, io.tcx.attestation: 'true', io.tcx.key: tls}
spec:
  volumes:
  - {name: db, secret: {secretName: db, defaultMode: 0400}}
  - {name: both, projected: {sources: [{configMap: {name: settings}}, {secret: {name: db, items: [{key: key, path: tls/key}]}}]}}
  containers:
  - name: shop
    image: IMAGE
    command: [sh, -c, 'echo "$0" >/tmp/argument; exec sleep 600', '$(URL)']
    env:
    - {name: PASSWORD, valueFrom: {secretKeyRef: {name: db, key: password}}}
    - {name: URL, value: 'db://$(PASSWORD)'}
    volumeMounts:
    - {name: db, mountPath: /db}
    - {name: db, mountPath: /etc/password, subPath: password}
    - {name: both, mountPath: /both}
END
}

full_a_pods_secrets_move_to_the_deploy_service() {
    local api=(tcx exec default/shop -- curl --silent --fail-with-body --unix-socket /run/tcx/api.sock)
    image_of curl /usr/bin/curl
    sealed secretive 'COPY --from=curl / /'
    secretive_pod | sed "s|IMAGE|$REGISTRY/secretive|" | tcx grant -f - --import-secrets >granted.yaml
    apply <granted.yaml
    ready shop
    assert_lacks "$(kubectl get pods,secrets --output yaml)" secret-of-the
    assert_eq 'secret-of-the-database db://secret-of-the-database secret-of-the-database secret-of-the-database prod secret-of-the-first-key' \
        "$(tcx exec default/shop -- sh -c 'echo $PASSWORD; for file in /tmp/argument /db/password /etc/password /both/mode /both/tls/key; do cat $file; echo; done' | xargs)"
    printf %s secret-of-the-second-key | tcx secret set db/key
    "${api[@]}" tcx/v1/attest --data-binary a | tcx verify --evidence - --report-data 61
    "${api[@]}" tcx/v1/keys/tls | openssl pkey -pubin -pubcheck -noout
    slowly prints secret-of-the-second-keysecret-of-the-second-key tcx exec default/shop -- cat /db/key /both/tls/key
    tcx grant -f granted.yaml --import-secrets | cmp - granted.yaml
}

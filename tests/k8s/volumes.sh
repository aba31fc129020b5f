# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# Claims as encrypted volumes: the recipes of docs/volumes.md under Kubernetes.
source "$TCX_CHECKOUT/tests/vm/lib/faults.sh"
source "$TCX_CHECKOUT/tests/vm/lib/volumes.sh"

# storage CLAIM: the directory ./CLAIM, for the claim of that name.
storage() {
    mkdir "$1"
    apply <<END
apiVersion: v1
kind: PersistentVolume
metadata: {name: $1}
spec: {capacity: {storage: 1Gi}, accessModes: [ReadWriteOnce], hostPath: {path: $PWD/$1}, claimRef: {namespace: default, name: $1}}
END
}

is_gone() { ! kubectl get "$1" &>/dev/null; }

full_each_replica_has_a_volume_that_follows_its_pod() {
    local replica
    sealed replica
    storage data-web-0
    storage data-web-1
    tcx grant -f - --logs host <<END | apply
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: web}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: web}}
  volumeClaimTemplates:
  - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 128Mi}}}}
  template:
    metadata: {labels: {app: web}}
    spec:
      securityContext: {runAsUser: 33, runAsGroup: 33, fsGroup: 9}
      initContainers:
      - {name: note, image: $REGISTRY/replica, command: [sh, -c, 'echo secret-of-the-volume >>/in/runs'], volumeMounts: [{name: data, mountPath: /in}]}
      containers:
      - name: web
        image: $REGISTRY/replica
        command: [sh, -c, 'touch /data/x 2>&1; echo "run \`wc -l </data/runs\` of group \`stat -c %g /data/runs\`"; $IDLE']
        volumeMounts: [{name: data, mountPath: /data, readOnly: true}]
END
    for replica in web-0 web-1; do
        await_log "$replica" web 'run 1 of group 9'
    done
    assert_contains "$(kubectl logs web-0 --container web)" Read-only
    exits 1 grep -rq secret-of-the data-web-*
    kubectl delete pod web-0
    await_log web-0 web 'run 2 '

    kubectl scale statefulset web --replicas 1
    slowly is_gone pod/web-1
    assert_eq closed "$(volume data-web-1 state)"
    snapshot data-web-0 data-web-1
    kubectl scale statefulset web --replicas 2
    left_as_it_was data-web-1 await_described web-1 'its key does not open these files'
}

# psql ARG...: from outside the cluster, to the pod's present address.
psql() {
    docker run --rm --interactive --network host --env PGCONNECT_TIMEOUT=3 debian-programs \
        psql --host "$(field pod/db-0 .status.podIP)" --username postgres --quiet --tuples-only --no-align --set ON_ERROR_STOP=1 "$@"
}

has_lines() { (($(wc -l <"$1") >= $2)); }

# seconds: 2400
full_postgresql_keeps_every_acknowledged_commit_over_20_kills() {
    local kill qemu writer began
    [[ -v TCX_RIG_PROGRAMS_ROOT ]] || fail "this rig has no PostgreSQL: start it with TCX_RIG_PROGRAMS=1"
    import_root "$TCX_RIG_PROGRAMS_ROOT" debian-programs
    cp "$TCX_CHECKOUT"/examples/postgresql/* .
    sed -i 's/^FROM .*/FROM debian-programs/; /apt-get/d' Dockerfile
    sealed postgresql "$(<Dockerfile)" "RUN echo 'host all all all trust' >/initial/pg_hba.conf"
    storage data-db-0
    sed "s|registry.example|$REGISTRY|" statefulset.yaml | tcx grant -f - --allow rollback/data --logs host >granted.yaml
    apply <granted.yaml
    trap 'kubectl logs --tail 20 db-0' EXIT
    slowly psql --command 'CREATE TABLE commits (id int PRIMARY KEY, filler text)' </dev/null

    began=$SECONDS
    for ((kill = 1; kill <= 20; kill++)); do
        slowly psql --command SELECT </dev/null
        qemu=$(pgrep --full -- '^qemu-system.* -name tcx-[0-9a-f]{64}')
        seq -f "INSERT INTO commits SELECT %.0f, string_agg(md5(n::text), '') FROM generate_series(1, 200) n RETURNING id;" \
            $((kill * 100000)) $((kill * 100000 + 99999)) >statements
        : >"acknowledged.$kill"
        psql --dbname 'tcp_user_timeout=3000 keepalives_idle=1 keepalives_interval=1' <statements >"acknowledged.$kill" &
        writer=$!
        eventually has_lines "acknowledged.$kill" $((10 + kill * 7))
        kill_outright "$qemu"
        # It was still writing.
        exits 2 wait "$writer"
    done
    slowly psql --command SELECT </dev/null
    psql --command 'SELECT id FROM commits WHERE length(filler) = 6400' </dev/null | sort >kept
    assert_eq '' "$(sort acknowledged.* | comm -23 - kept)"
    assert_eq 20 "$(tcx-deploy audit | grep -c 'volume=data-db-0 .*rollback=accepted-by-grant')"
    echo "measured: $(cat acknowledged.* | wc -l) acknowledged commits kept; $(((SECONDS - began) / 20)) s from one kill to the next"

    # After a clean close, even this grant takes no older copy.
    snapshot data-db-0 older
    kubectl scale statefulset db --replicas 0
    slowly is_gone pod/db-0
    trap - EXIT
    assert_eq closed "$(volume data-db-0 state)"
    snapshot older data-db-0
    kubectl scale statefulset db --replicas 1
    left_as_it_was data-db-0 await_described db-0 'an older copy'
}

# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# `docker exec`, health checks and `docker pause`.

# start_pair DOCKER-RUN-ARG...: the containers "runc" and "tcx", each under that runtime.
start_pair() {
    docker run -d --name runc --hostname same "$@"
    docker run -d --name tcx --hostname same --runtime tcx "$@"
}

# exec_as_under_runc EXPECTED OPTION... -- CMD...: its output and status. Standard input is the file "input".
exec_as_under_runc() {
    local wanted=$1 options=() runtime
    shift
    while [[ $1 != -- ]]; do
        options+=("$1")
        shift
    done
    for runtime in runc tcx; do
        docker exec "${options[@]}" "$runtime" "${@:2}" <input >"$runtime.out" 2>"$runtime.err" || echo "status $?" >>"$runtime.out"
    done
    assert_contains "$(cat runc.out runc.err)" "$wanted"
    cmp runc.out tcx.out || fail "under runc: $(head -c 500 runc.out); under tcx: $(head -c 500 tcx.out tcx.err)"
    cmp runc.err tcx.err
}

has_health() { [[ $(docker inspect --format '{{.State.Health.Status}}' "$1") == "$2" ]]; }

test_exec_is_as_under_runc() {
    local show='id; pwd; env | sort; grep -E "^(Cap|NoNew|Seccomp:)" /proc/self/status; cat /proc/1/comm'
    start_pair --user 33:100 --workdir /tmp --env A=first busybox sleep 600
    head -c 3000000 /dev/urandom | base64 >input
    exec_as_under_runc "status 7" -- sh -c 'echo out; echo err >&2; exit 7'
    exec_as_under_runc "uid=33" -- sh -c "$show"
    exec_as_under_runc "A=second" --user root --env A=second --workdir / -- sh -c "$show"
    exec_as_under_runc "$(tail -n 1 input)" --interactive -- cat
    exec_as_under_runc /dev/pts/0 --tty -- sh -c 'tty; echo $TERM'
    exec_as_under_runc "status 137" -- sh -c 'kill -KILL $$'
    # It ends, although its child holds its output.
    exec_as_under_runc parent -- sh -c 'sleep 500 & echo parent'
    exits 126 docker exec tcx /etc/passwd
    assert_contains "$(! docker exec tcx absent 2>&1)" "executable file not found"
    assert_contains "$(! docker exec --privileged tcx true 2>&1)" "leave out --privileged"

    local number clients=()
    for number in {1..8}; do
        timeout 120 docker exec tcx sh -c "touch started$number; sleep 600" &
        clients+=($!)
        eventually docker exec tcx test -e "started$number"
    done
    docker kill tcx
    for number in "${clients[@]}"; do exits 137 wait "$number"; done
}

test_pause_stops_the_container_until_it_is_resumed() {
    local before
    docker run -d --name app --runtime tcx busybox sh -c 'while :; do echo tick; sleep 0.05; done'
    eventually logged app tick
    docker pause app
    assert_eq paused "$(docker inspect --format '{{.State.Status}}' app)"
    # What was on its way arrives.
    sleep 3
    before=$(docker logs app | wc -l)
    sleep 2
    assert_eq "$before" "$(docker logs app | wc -l)"
    docker unpause app
    eventually has_more_lines_than "$before"
    docker pause app
    docker kill app
    assert_eq 137 "$(docker wait app)"
}

has_more_lines_than() { (($(docker logs app | wc -l) > $1)); }

test_the_host_runs_a_granted_health_check_and_reads_none_of_it() {
    local check='echo "$WORD"; test ! -e /sick'
    sealed checked "HEALTHCHECK --interval=1s --timeout=60s --retries=1 CMD $check"
    tcx grant "$REGISTRY/checked" --env WORD=hidden --exec "$check" --exec '["touch", "/sick"]' -- sleep 600
    docker run -d --name app --runtime tcx "$REGISTRY/checked"
    eventually has_health app healthy
    assert_contains "$(! docker exec app cat /etc/passwd 2>&1)" "does not allow this command (exec)"
    assert_contains "$(! docker exec --env A=b app touch /sick 2>&1)" "leave out -e"
    docker exec app touch /sick
    eventually has_health app unhealthy
    assert_lacks "$(docker inspect app)" hidden
}

# shellcheck shell=bash
# Channels and wrapped ports, between hosts and between owners.

# start NAME ANNOTATIONS IMAGE CMD...: the annotations are between spaces, and without `io.tcx.`.
start() {
    local options=() annotations annotation
    read -ra annotations <<<"$2"
    for annotation in "${annotations[@]}"; do
        options+=(--annotation "io.tcx.$annotation")
    done
    docker run -d --name "$1" --runtime tcx --network shop "${options[@]}" "${@:3}" >/dev/null
}

has_network() { docker network inspect shop &>/dev/null || docker network create shop >/dev/null; }

has_names() { [[ $(tcx names --json | jq -r '.[].name' | xargs) == "$1" ]]; }

test_redis_talks_between_hosts_in_secret_until_one_is_revoked() {
    local capture began
    # A revocation cannot be undone, so that host is this case's own.
    enrol_host doomed 7445 doomed "$TENANT_ADDRESS"
    echo '[remote]' >>"$TCX_RIG_STATE/doomed.toml"
    start_host doomed
    trap 'docker rm --force redis &>/dev/null; tcx host rm doomed || true; stop_daemons' EXIT
    has_network
    LD_LIBRARY_PATH=$TCX_RIG_REDIS/usr/lib/x86_64-linux-gnu image_of redis "$TCX_RIG_REDIS"/usr/bin/redis-{server,cli}
    await_daemon doomed tcx host add doomed
    await_root_vm doomed
    start redis 'host=doomed name=redis wrap=6379=web' redis redis-server --save ''
    start web 'name=web wrap-out=6379=redis' redis sleep 600
    as_owner outsider start outsider 'name=web wrap-out=6379=tenant/redis' redis sleep 600
    eventually logged redis 'Ready to accept'

    # This is the network between the containers. Their hosts see less still.
    python3 "$TCX_CHECKOUT/tests/remote/capture.py" >wire &
    capture=$!
    eventually grep -q listening wire
    assert_eq OK "$(docker exec web redis-cli -h redis set secret-key secret-value)"
    assert_eq secret-value "$(docker exec web redis-cli -h redis get secret-key)"
    exits 1 docker exec outsider redis-cli -h redis get secret-key
    has_failed redis 'outsider/web on host is not among'
    assert_eq '' "$(printf 'keys plain-*\r\n' | socat -t 20 - "tcp:$(address_of redis):6379" 2>/dev/null)"
    has_failed redis 'plain traffic was dropped'
    kill "$capture"
    grep -q 'keys plain-' wire
    exits 1 grep -q secret- wire

    docker exec web redis-cli -h redis subscribe topic >news 2>&1 &
    eventually grep -q topic news
    assert_contains "$(tcx channels web)" 'out 6379   tenant/redis on doomed'
    tcx-deploy host revoke doomed
    began=$SECONDS
    eventually grep -q 'Connection reset' news
    echo "measured: the channel ended $((SECONDS - began)) s after its peer's host was revoked"
    has_failed web 'the Root VM of host doomed is not on the list'
    exits 1 docker exec web redis-cli -h redis ping
}

full_the_examples_in_rust_go_and_python_greet_each_other() {
    local python listener caller
    declare -A greet=([Rust]=greet [Go]=greet-go [Python]='python3 /greet.py')
    has_network
    python=$(python3 -c 'import os; print(os.path.dirname(os.__file__))')
    mkdir -p "greeters$python/lib-dynload"
    cp -r "$python"/{*.py,json,re,encodings,collections,importlib,__pycache__} "greeters$python"
    cp "$TCX_CHECKOUT/examples/channels/greet.py" greeters
    image_of greeters "$(command -v greet)" "$(command -v greet-go)" /usr/bin/python3
    await_root_vm second
    start server 'host=second name=rust,go,python channels=true' --user 1000 greeters sh -c \
        'greet listen rust friend/* & greet-go listen go friend/client & python3 /greet.py listen python friend/* & wait'
    as_owner friend start client 'name=client channels=true' greeters sleep 600
    eventually has_names 'go python rust'

    for caller in Rust:Go Go:Python Python:Rust; do
        listener=${caller#*:} caller=${caller%:*}
        docker exec client sh -c "${greet[$caller]} dial tenant/${listener,} $caller" >answer
        grep -Ex "$listener heard $caller from friend, says spiffe://[0-9a-f]{64}/vm/[0-9a-f]{64}/owner/tenant" answer
        refused 'nobody listens under the name friend/go' docker exec client sh -c "${greet[$caller]} dial go a"
    done
    refused 'tenant/go on second is not among' docker exec server greet dial rust a
    refused 'this workload is not called go' docker exec client greet-go listen go
    assert_eq channels.sock "$(docker exec client ls -A /run/tcx)"

    docker exec server killall greet
    eventually has_names 'go python'
    kill -KILL "$(qemu_pid "$(docker inspect --format '{{.Id}}' server)")"
    eventually has_names ''
}

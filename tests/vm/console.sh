# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# The owner's private console. `shares.sh` and `compare.sh` have `tcx cp` and `tcx top`.

# app OPTION... -- CMD...: starts the granted container "app", and sets $grant.
app() {
    docker image inspect "$REGISTRY/console" &>/dev/null || sealed console
    grant=$(tcx grant "$REGISTRY/console" "$@" 2>/dev/null)
    docker run -d --name app --runtime tcx --annotation "io.tcx.grant=$grant" "$REGISTRY/console" >/dev/null
}

# inside [OPTION...] LINE: runs it in "app", as its owner.
inside() { tcx exec --grant "$grant" "${@:1:$#-1}" app -- sh -c "${*: -1}"; }

runs() { [[ $(tcx top --grant "$grant" app) == *"$1"* ]]; }

await_done() { inside 'for n in $(seq 600); do [ ! -e /done ] || exit 0; sleep 0.2; done; exit 1'; }

# local_port REMOTE: from the file "forwards".
local_port() { sed -nE "s/^Forwarding from 127.0.0.1:([0-9]+) -> $1$/\1/p" forwards; }

test_logs_and_exec() {
    local job
    app --env A=granted -- sh -c 'echo out; echo err >&2; until [ -e /done ]; do sleep 0.2; done; echo last'
    # As from another machine: over the network alone.
    export TCX_HOST_SOCKET=/nowhere
    tcx logs --follow app >followed 2>notes &
    job=$!
    eventually grep -q err notes
    assert_contains "$(<notes)" "your grant ${grant::12}"
    tcx logs --grant "$grant" app >out 2>err
    assert_eq "out err" "$(<out) $(<err)"

    B=mine exits 7 inside -u www-data -e B -e C=c=d -w /tmp 'echo "$(id -u) $PWD $A $B $C"; echo e >&2; exit 7' >out 2>err
    assert_eq "33 /tmp granted mine c=d e" "$(<out) $(<err)"
    # More than a stream's window, each way.
    head -c 600000 /dev/urandom >sent
    inside -i cat <sent >echoed
    cmp sent echoed
    refused "nothing was sent" tcx exec --grant 000000000000 app touch /done
    refused "nothing was sent" tcx logs --grant 000000000000 app
    refused 'no container "other"' tcx exec --container other app touch /done
    refused "not a terminal" tcx exec -it app sh
    refused "there is no file absent" tcx logs absent

    inside '(sleep 2; touch /done) >/dev/null 2>&1 &'
    wait "$job"
    assert_eq $'out\nlast' "$(<followed)"
}

test_port_forward_and_attest_of_a_grant() {
    local job port clients=() number
    app -- sh -c 'httpd -p 127.0.0.1:80 -h /bin; nc -ll -p 81 -e sh -c "printf +; wc -c"'
    tcx port-forward app :80 :81 :82 >forwards 2>notes &
    job=$!
    eventually grep -q -- '-> 82' forwards
    port=$(local_port 80)
    assert_eq "127.0.0.1:$port" "$(ss -Hltn "sport = $port" | awk '{ print $4 }')"
    refused "reset by peer" curl --silent --show-error "http://127.0.0.1:$(local_port 82)/"
    eventually grep -q 'tcx: port 82: ' notes
    eventually curl --silent --fail --output /dev/null --head "http://127.0.0.1:$port/busybox"
    for number in 1 2 3; do
        curl --silent --fail --output "long-$number" "http://127.0.0.1:$port/busybox" &
        clients+=($!)
    done
    for number in 1 2 3; do
        wait "${clients[number - 1]}"
        cmp /usr/bin/busybox "long-$number"
    done
    # The answer comes only after a half-close.
    assert_eq +5 "$(printf hello | socat -t 60 - "TCP:127.0.0.1:$(local_port 81)")"
    refused "cannot listen on port $port" tcx port-forward app "$port:80"
    refused "nothing was sent" tcx port-forward --grant 000000000000 app :80

    tcx attest --json --grant "${grant::12}" >report
    assert_eq "1 true $grant" "$(jq -r '[length, .[0].ok, .[0].grant] | join(" ")' report)"
    exits 1 tcx attest --grant "$grant" --image "$grant" >failed
    assert_contains "$(<failed)" "0 verified, 1 NOT verified"

    # A connection that is cut off is reset, and does not seem to have ended.
    python3 -c 'import socket, sys
client = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
print(client.recv(1).decode(), flush=True)
try:
    client.recv(1)
except ConnectionResetError:
    print("reset")' "$(local_port 81)" >outcome &
    eventually grep -q + outcome
    kill_outright "$(qemu_pid "$(docker inspect --format '{{.Id}}' app)")"
    wait $!
    assert_eq $'+\nreset' "$(<outcome)"
    docker rm --force app >/dev/null
    refused "found no running pod or container" tcx attest --grant "$grant"
    curl --silent "http://127.0.0.1:$port/" || true
    exits 1 wait "$job"
    assert_contains "$(<notes)" "the VM is gone"
}

test_a_chatty_container_that_nobody_may_read_does_not_block() {
    # Each stream gets more than every buffer on the way holds.
    app --logs nobody -- sh -c 'for n in 1 2; do dd if=/dev/zero bs=1M count=8 >&$n; done && touch /done; sleep 600'
    await_done
    refused "lets nobody read the output" tcx logs app
    assert_eq "" "$(docker logs app 2>&1)"
}

full_a_terminal_is_raw_follows_its_size_and_is_put_back() {
    app -- sleep 600
    cat >session <<'END'
tty >name; stty rows 33 cols 111; stty -g >before
tcx exec -it app -- sh -c 'trap "echo interrupted $TERM; exit 4" INT
    for size in "33 111" "40 120"; do until [ "$(stty size 2>&1)" = "$size" ]; do sleep 0.1; done; echo "is $size"; done
    while :; do sleep 0.1; done'
echo "status $?"; stty -g >after
END
    # shellcheck disable=SC2094 # What is typed waits for what is shown.
    {
        eventually grep -qs 'is 33 111' shown
        stty --file "$(<name)" rows 40 cols 120
        eventually grep -q 'is 40 120' shown
        printf '\003'
    } | socat -t 60 - SYSTEM:'sh session',pty,setsid,ctty,shut-none >shown
    assert_contains "$(<shown)" "interrupted xterm"
    assert_contains "$(<shown)" "status 4"
    cmp before after
}

full_an_exec_ends_with_its_reader_or_a_signal_and_not_with_its_input() {
    app -- sleep 600
    assert_eq y "$(inside 'exec yes' | head -n 1)"

    tcx exec app sleep 777 &
    eventually runs 'sleep 777'
    kill $!
    exits 143 wait $!
    assert_eq "sleep 600" "$(tcx top app | grep -oE '(yes|sleep [0-9]+)$')"

    mkfifo silent
    exits 3 timeout 60 tcx exec -i app sh -c 'exit 3' <>silent
    exits 137 inside 'kill -KILL $$'
    refused "executable file not found" tcx exec app absent
}

full_logs_say_what_the_vm_no_longer_keeps() {
    local skipped
    app -- sh -c 'seq 100000 >/lines; cat /lines; sleep 600'
    eventually has_sealed_log_of 100000
    tcx logs --grant "$grant" app >out 2>err
    skipped=$(sed -nE "s/^tcx: skipped ([0-9]+) bytes .* the host's log has them.*/\1/p" err)
    assert_eq 1 "$(wc -w <<<"$skipped")"
    cmp out <(seq 100000 | tail -c "+$((skipped + 1))")
}

has_sealed_log_of() { docker logs app | tcx logs --running - | cmp --silent - <(seq "$1"); }

full_more_forwarded_connections_than_one_connection_carries() {
    app -- nc -ll -p 81 -e cat
    tcx port-forward app :81 >forwards &
    eventually grep -q 81 forwards
    eventually runs 'nc -ll'
    python3 -c 'import socket, sys
clients = []
for number in range(70):
    clients.append(socket.create_connection(("127.0.0.1", int(sys.argv[1])), 60))
    clients[-1].send(bytes([number]))
    assert clients[-1].recv(1) == bytes([number])' "$(local_port 81)"
    kill $!
}

full_the_console_of_a_container_in_local_mode_is_its_hosts() {
    docker run -d --name app --runtime tcx busybox sh -c 'echo spoken; sleep 600'
    eventually logged app spoken
    assert_eq spoken "$(tcx --home nobody logs app)"
    assert_eq 0 "$(tcx --home nobody exec app id -u)"
    TCX_HOST_SOCKET=/nowhere refused "no host has a VM" tcx exec app true
}

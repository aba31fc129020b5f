# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# containerd's own client, with no Docker between it and the shim.

BUSYBOX=$REGISTRY/busybox:latest
export CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=1

# pull IMAGE: and removes whatever containers are left when the case ends.
pull() {
    trap remove_containers EXIT
    ctr image pull --plain-http "$1" &>/dev/null
}

remove_containers() {
    ctr task ls --quiet | xargs --no-run-if-empty ctr task rm --force
    ctr container ls --quiet | xargs --no-run-if-empty ctr container rm
}

ctr_run() { ctr run --runtime io.containerd.tcx.v2 "$@"; }

task_is() { [[ $(ctr task ls | awk -v name="$1" '$1 == name { print $3 }') == "$2" ]]; }

# on_a_terminal CMD...: of 30 rows and 100 columns.
on_a_terminal() { python3 -B "$VM_TESTS/fixtures/terminal.py" 30 100 "$@"; }

test_run_is_as_under_runc() {
    local script='read -r line; echo "$line"; id; pwd; env | sort; grep -E "^(Cap|NoNew)" /proc/self/status
        touch /run/file; echo err >&2; exit 7'
    pull "$BUSYBOX"
    exits 7 ctr run --rm --env A=b --cwd /tmp "$BUSYBOX" app sh -c "$script" <<<in >wanted
    exits 7 ctr_run --rm --env A=b --cwd /tmp "$BUSYBOX" app sh -c "$script" <<<in >found 2>err
    assert_contains "$(<wanted)" $'in\nuid=0'
    diff -u wanted found
    assert_eq err "$(<err)"
}

test_a_task_is_entered_paused_and_signalled_and_logs_to_a_file() {
    pull "$BUSYBOX"
    ctr_run --detach --log-uri "file://$PWD/new/log" "$BUSYBOX" app sh -c \
        'trap "echo got HUP >&2" HUP; trap "exit 3" TERM; uname -r; while :; do sleep 0.1; done'
    eventually grep -q -- -tcx new/log

    exits 5 ctr task exec --exec-id one --user 33 app sh -c 'read -r line; echo "$line $(id -u)"; exit 5' <<<in >out
    assert_eq "in 33" "$(<out)"
    assert_contains "$(on_a_terminal ctr task exec --tty --exec-id two app tty)" /dev/pts/0
    ctr task exec --exec-id three --log-uri "file://$PWD/exec.log" app echo logged
    assert_eq logged "$(<exec.log)"

    ctr task metrics --format json app >usage
    jq --exit-status '.pids.current >= 1 and (.memory.usage | .usage? // .) > 0' usage || fail "the metrics are $(<usage)"
    assert_contains "$(ctr task metrics app)" memory.usage

    ctr task pause app
    task_is app PAUSED
    ctr task resume app
    task_is app RUNNING
    ctr task kill --signal HUP app
    eventually grep -q "got HUP" new/log
    ctr task kill app
    eventually task_is app STOPPED
    assert_contains "$(ctr task rm app 2>&1)" "exit code 3"
}

test_a_logger_has_all_of_the_output_when_the_task_ends() {
    cat >./logger <<'END'
#!/bin/sh
cd "$2" || exit
echo "$CONTAINER_NAMESPACE $CONTAINER_ID $1" >called
exec 5>&-
cat <&4 >err &
cat <&3 >partial
wait
sleep 1
mv partial out
END
    chmod +x logger
    pull "$BUSYBOX"
    refused "cannot run the logger $PWD/absent" ctr_run --rm --log-uri "binary://$PWD/absent" "$BUSYBOX" app true
    ctr_run --rm --log-uri "binary://$PWD/logger?into=$PWD" "$BUSYBOX" app sh -c 'seq 100000; echo err >&2'
    assert_eq "default app into" "$(<called)"
    seq 100000 | cmp - out
    assert_eq err "$(<err)"
}

test_a_sealed_image_runs_as_granted() {
    local grant
    sealed by-ctr
    pull "$REGISTRY/by-ctr:latest"
    # ctr asks for these two unless it is told otherwise.
    grant=$(tcx grant "$REGISTRY/by-ctr" --stdin --no-new-privileges --logs host -- sh -c 'echo "$IMAGE $(head -n 1)"; exit 4')
    exits 4 ctr_run --rm --annotation "io.tcx.grant=$grant" "$REGISTRY/by-ctr:latest" app <<<in >out
    assert_eq "by-ctr in" "$(<out)"
}

full_a_terminal() {
    pull "$BUSYBOX"
    # ctr sends the size once the task has started.
    on_a_terminal ctr run --runtime io.containerd.tcx.v2 --rm --tty "$BUSYBOX" app sh -c \
        'tty; until [ "$(stty size 2>&1)" = "30 100" ]; do sleep 0.1; done; echo sized' >out
    assert_contains "$(<out)" /dev/pts/0
    assert_contains "$(<out)" sized
}

full_null_io_discards_output_and_gives_no_input() {
    pull "$BUSYBOX"
    exits 6 ctr_run --rm --null-io "$BUSYBOX" app sh -c '[ -z "$(cat)" ] && seq 300000 && seq 9 >&2 && exit 6' <<<in &>out
    assert_eq "" "$(<out)"
}

full_a_granted_task_keeps_its_output_from_the_log_file() {
    local image=$REGISTRY/by-ctr-hidden:latest
    sealed by-ctr-hidden
    pull "$image"
    tcx grant "$image" --env WORD=concealed --exec '["touch", "/done"]' -- \
        sh -c 'echo "$WORD"; until [ -e /done ]; do sleep 0.1; done; sleep 2'
    refused "(stdin)" ctr_run --rm --allow-new-privs "$image" app
    refused "(args)" ctr_run --rm --allow-new-privs --null-io "$image" app cat /etc/passwd
    ctr_run --detach --allow-new-privs --log-uri "file://$PWD/log" "$image" app
    refused "does not allow this command" ctr task exec --exec-id one --log-uri file:///dev/null app cat /etc/passwd
    refused "does not allow stdin" ctr task exec --exec-id two app touch /done
    ctr task exec --exec-id three --log-uri file:///dev/null app touch /done
    eventually task_is app STOPPED
    assert_lacks "$(<log)" concealed
    assert_eq concealed "$(tcx logs log)"
}

# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# Output is neither lost nor stuck.

ALTERNATE='n=0; while [ $((n += 1)) -le 5000 ]; do echo $n; echo e$n >&2; done'

has_alternated() {
    seq 5000 | cmp - out
    seq --format e%g 5000 | cmp - err
}

test_a_process_that_exits_at_once() {
    local number shim before
    exits 3 docker run --name brief --runtime tcx busybox sh -c 'printf out; printf err >&2; exit 3' >out 2>err
    assert_eq "out err" "$(<out) $(<err)"
    assert_eq out "$(docker logs brief 2>/dev/null)"

    shim=$(shim_pid "$(docker run -d --name app --runtime tcx busybox sleep 600)")
    before=$(open_files "$shim")
    for number in {1..15}; do
        assert_eq "$number" "$(docker exec app printf "$number")"
    done
    # More than the pipes and the stream's window hold.
    assert_eq 2000000 "$(docker exec app head -c 2000000 /dev/zero | wc -c)"
    # Its streams may have been connecting when the files were counted.
    eventually has_at_most_files "$shim" $((before + 3))
}

has_at_most_files() { (($(open_files "$1") <= $2)); }

test_alternating_stdout_and_stderr() {
    docker run -d --name app --runtime tcx busybox sh -c "$ALTERNATE; until [ -e /done ]; do sleep 0.1; done"
    docker exec app sh -c "$ALTERNATE" >out 2>err
    has_alternated
    docker exec --detach app touch /done
    assert_eq 0 "$(docker wait app)"
    docker logs app >out 2>err
    has_alternated

    # Sealed, the two share one stream.
    sealed alternating
    tcx grant "$REGISTRY/alternating" -- sh -c "$ALTERNATE"
    run "$REGISTRY/alternating" >log
    tcx logs log >out 2>err
    has_alternated
}

# Passes its input on, and stalls before each 64 MiB: the first time, for longer than any deadline of a call.
read_slowly() {
    local pause=70 part
    for ((part = 0; part < 16; part++)); do
        sleep "$pause"
        pause=1
        dd bs=1M count=64 iflag=fullblock status=none
    done
    cat
}

# 1 GiB in which no MiB is like another. The host can run it too.
GIBIBYTE='n=0; while [ $((n += 1)) -le 1024 ]; do printf "%08d" $n; cat block; done'

# One case, so that the two waits overlap.
full_a_gigabyte_to_a_slow_reader_and_an_exec_that_sits_idle() {
    local shim idle peak
    docker run -d --name idle --runtime tcx busybox sleep 900
    # Longer than a connection's keep-alive interval and its timeout together.
    { echo before && sleep 250 && echo after; } | docker exec --interactive idle sh -c 'cat; exit 5' >echoed &
    idle=$!

    head -c $((1024 * 1024 - 8)) /dev/urandom >block
    shim=$(shim_pid "$(docker run -d --name app --runtime tcx busybox sleep 900)")
    docker exec --interactive app sh -c 'cat >block' <block
    docker exec app sh -c "$GIBIBYTE" | read_slowly | sha256sum >received
    assert_eq "$(sh -c "$GIBIBYTE" | sha256sum)" "$(<received)"
    peak=$(memory_kib "$shim" VmHWM)
    echo "measured: the shim's peak was $peak KiB, its code included"
    assert_at_most 32768 "$peak" "the shim's peak memory in KiB"

    exits 5 wait "$idle"
    assert_eq $'before\nafter' "$(<echoed)"
}

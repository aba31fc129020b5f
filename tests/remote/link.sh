# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# The link to the host breaks, or the owner never returns.

has_part() { [[ -n $(find "$LAYERS" -name '*.*' -size +20M) ]]; }

full_an_upload_resumes_after_thirty_seconds() {
    local before
    head -c 40M /dev/urandom >large
    docker build --quiet --tag large --file - . <<<$'FROM busybox\nCOPY large /' &>/dev/null
    tc qdisc add dev host root tbf rate 32mbit burst 128k latency 200ms
    before=$(sent)
    run large sha256sum /large >out &
    eventually has_part
    cut_link 30
    wait $!
    assert_eq "$(sha256sum <large | cut -c 1-64)" "$(cut -c 1-64 out)"
    echo "measured: $((($(sent) - before) >> 20)) MiB were sent for a file of 40"
    assert_at_most $((55 << 20)) $(($(sent) - before)) "what was sent"
}

full_nothing_is_lost_in_thirty_seconds_without_a_link() {
    { seq 100 && eventually test -e cut && seq 101 300000; } |
        docker run --interactive --name app --runtime tcx --publish 127.0.0.1:8080:80 busybox sh -c 'httpd -h /etc
        for n in $(seq 45); do echo $n >&2; sleep 1; done & cat; wait; until [ -e /done ]; do sleep 0.2; done; exit 7' >out 2>err &
    eventually grep -qx 100 out
    { sleep 1 && touch cut; } &
    cut_link 30
    eventually grep -qx 300000 out
    eventually curl --silent --fail --max-time 5 --output /dev/null 127.0.0.1:8080/hostname
    docker exec app touch /done
    assert_eq 7 "$(docker wait app)"
    wait
    cmp out <(seq 300000)
    cmp err <(seq 45)
}

full_a_vm_outlives_its_host_service_and_its_lease_while_its_owner_is_there() {
    docker run -d --name app --runtime tcx busybox sleep 600
    terms 'lease = 20'
    sleep 45
    docker exec app true

    ip link set host nomaster
    eventually has_count "$TCX_HOST_STATE/vms" 0
    ip link set host master hosts
    assert_eq 255 "$(docker wait app)"
    assert_contains "$(docker logs app 2>&1)" 'silent for its lease of 20 s'
    refused 'did not stop cleanly' docker start app
}

full_a_container_that_was_killed_out_of_reach_starts_again() {
    docker run -d --name app --runtime tcx --annotation io.tcx.disposable=true busybox sleep 600
    ip link set host nomaster
    docker kill app || true
    assert_eq 137 "$(docker wait app)"
    refused 'cannot use host host' run busybox true
    has_count "$TCX_HOST_STATE/vms" 1
    ip link set host master hosts
    docker start app
    docker exec app true
    has_count "$TCX_HOST_STATE/vms" 1
}

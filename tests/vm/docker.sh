# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# Ordinary images under `docker run --runtime tcx`: local mode.

test_streams_status_and_kernel() {
    exits 7 run busybox sh -c 'echo out; echo err >&2; exit 7' >out 2>err
    assert_eq out "$(<out)"
    assert_eq err "$(<err)"
    assert_contains "$(run busybox uname -r)" -tcx
    assert_lacks "$(uname -r)" -tcx
}

test_fifty_megabytes_each_way() {
    head -c 50000000 /dev/urandom >sent
    run -i --log-driver none busybox cat <sent >received
    cmp sent received
}

test_a_terminal() {
    assert_eq $'/dev/pts/0\r\nxterm\r' "$(run -t busybox sh -c 'tty; echo $TERM >&2')"
}

test_a_command_that_cannot_run_has_dockers_status() {
    exits 127 run busybox absent 2>err
    assert_contains "$(<err)" absent
    exits 126 run busybox /etc/passwd
}

test_signals_stop_and_events() {
    local began
    began=$(date +%s)
    docker run -d --name app --runtime tcx busybox sh -c \
        'trap "echo got HUP" HUP; trap "exit 3" TERM; echo ready; while :; do sleep 0.1; done'
    eventually logged app ready
    assert_eq running "$(docker inspect --format '{{.State.Status}}' app)"
    assert_lacks "$(<"/proc/$(docker inspect --format '{{.State.Pid}}' app)/comm")" qemu
    docker kill --signal HUP app
    eventually logged app "got HUP"
    docker stop --time 60 app
    assert_eq 3 "$(docker wait app)"
    assert_contains "$(docker events --since "$began" --until $(($(date +%s) + 1)) --filter container=app)" "exitCode=3"

    docker start app
    docker kill app
    assert_eq 137 "$(docker wait app)"
}

test_the_default_bridge() {
    docker run -d --name peer nginx
    docker run -d --name web --runtime tcx --publish 127.0.0.1:8080:80 nginx
    eventually curl --fail --silent --max-time 5 --output page http://127.0.0.1:8080/
    assert_contains "$(<page)" nginx
    address() { docker inspect --format '{{.NetworkSettings.IPAddress}}' "$1"; }
    docker run --rm busybox wget -qO- "http://$(address web)/" | cmp - page
    run busybox wget -qO- "http://$(address peer)/" | cmp - page
}

test_annotations_size_the_vm() {
    local kata=io.katacontainers.config.hypervisor processors kib
    { read -r processors && read -r _ kib _; } < <(run --annotation "$kata.default_vcpus=2" \
        --annotation "$kata.default_memory=256" busybox sh -c 'nproc; head -n 1 /proc/meminfo')
    assert_eq 2 "$processors"
    ((kib > 180000 && kib <= 262144)) || fail "the guest has $kib KiB"
}

full_a_vm_holds_its_containers_limits_and_outlives_its_hunger() {
    local eat='dd if=/dev/zero of=/dev/shm/a bs=1M count=290 && echo held; rm /dev/shm/a; nproc; ulimit -l; tail /dev/zero; echo $?'
    assert_eq $'held\n2\nunlimited\n137' "$(run --memory 300m --cpus 2 --shm-size 1g --ulimit memlock=-1 busybox sh -c "$eat")"
    assert_eq 137 "$(run busybox sh -c 'tail /dev/zero; echo $?')"
}

test_a_grant_fixes_tmpfs_shm_size_and_ulimits() {
    local options=(--tmpfs '/a:size=1m,exec' --shm-size 128m --ulimit nofile=100:200)
    local wanted=$'256\n32768\n100'
    sealed tuned
    tcx grant "$REGISTRY/tuned" --logs host "${options[@]}" -- sh -c 'stat -f -c %b /a /dev/shm; ulimit -n'
    assert_eq "$wanted" "$(run "$REGISTRY/tuned")"
    assert_eq "$wanted" "$(run "${options[@]}" "$REGISTRY/tuned")"
    refused "(tmpfs)" run --tmpfs /etc "$REGISTRY/tuned"
    refused "(ulimits)" run --ulimit nofile=3 "$REGISTRY/tuned"
}

test_an_unconfined_root_container_reaches_no_device() {
    gcc -static -O1 -Wall -Werror -o probe "$VM_TESTS/fixtures/probe.c"
    docker build --quiet --tag probe --file - . <<<$'FROM busybox\nCOPY probe /'
    run --security-opt seccomp=unconfined probe /probe >found
    diff -u - found <<'END'
root: yes
null by mknod: open
inet socket: open
vsock socket: refused
vsock socket with high bits: refused
io_uring: refused
configfs: refused
keys: refused
a tun interface: refused
block devices: 0
other character devices: 0
inherited descriptors: 0
END
    docker run -d --name app --runtime tcx --security-opt seccomp=unconfined probe sleep 600
    docker exec app /probe | diff -u found -
    assert_contains "$(run --cap-add NET_ADMIN probe /probe)" 'a tun interface: open'
}

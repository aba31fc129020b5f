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

test_options_reach_the_container_as_under_runc() {
    local options=(--env 'A=b c' --user 33:100 --group-add 7 --workdir /new/place --hostname chosen --cap-drop chown
        --read-only --volume /scratch --add-host other:192.0.2.9 --dns 192.0.2.8)
    local script='env | sort; id; pwd; hostname; umask; grep -E "^(Cap|NoNew)" /proc/self/status; grep other /etc/hosts
        grep nameserver /etc/resolv.conf; touch /tmp/file; ls /dev; echo $$ >/dev/stdout; cat /dev/stdin'
    docker run --rm "${options[@]}" busybox sh -c "$script" &>expected
    run "${options[@]}" busybox sh -c "$script" &>found
    assert_contains "$(<expected)" "Read-only file system"
    # The two streams have no order between them, and /dev/core depends on the runtime and the kernel.
    diff -u <(grep -vx core expected | sort) <(grep -vx core found | sort)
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

test_tmpfs_shm_size_and_ulimits_are_as_under_runc() {
    local options=(--read-only --tmpfs /a:size=1m --tmpfs '/a/b:exec,size=2m,mode=700,uid=5,gid=6' --shm-size 128m
        --mount 'type=tmpfs,target=/tmp,tmpfs-size=3m,readonly' --ulimit nofile=100:200 --ulimit core=0)
    local show='for d in /a /a/b /tmp /dev/shm; do stat -c "%n %a %u:%g" $d; stat -f -c "%T %b" $d
        cp /bin/true $d && $d/true; echo $?; done 2>&1; ulimit -Sn; ulimit -Hn; ulimit -Hc'
    docker run --rm "${options[@]}" busybox sh -c "$show" >wanted
    assert_contains "$(cat wanted)" "/a/b 700 5:6"
    run "${options[@]}" busybox sh -c "$show" | diff -u wanted -

    assert_eq unlimited "$(run --ulimit memlock=-1 busybox sh -c 'ulimit -l')"
    refused "a tmpfs cannot be at" run --tmpfs /sys busybox true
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

test_what_cannot_work_is_refused_with_the_reason() {
    refused "host's network namespace" run --network host busybox true
    refused "--privileged is not supported" run --privileged busybox true
    refused "bind mounts" run --volume "$PWD:/here" busybox true
    refused "io.tcx.nothing is unknown" run --annotation io.tcx.nothing=1 busybox true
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
block devices: 0
other character devices: 0
inherited descriptors: 0
END
    docker run -d --name app --runtime tcx --security-opt seccomp=unconfined probe sleep 600
    docker exec app /probe | diff -u found -
}

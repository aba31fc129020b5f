# shellcheck shell=bash
# Every case ends with the check that nothing is left.

test_the_check_sees_a_running_vm() {
    local id part
    id=$(docker run -d --runtime tcx busybox sleep 600)
    for part in qemu-system vhost-device containerd-shim veth /merged "vms/$id"; do
        assert_contains "$(leftovers)" "$part"
    done
    ! is_simulated || assert_contains "$(leftovers)" security-processor
}

full_four_at_once() {
    local number starts=()
    for number in 1 2 3 4; do
        run busybox echo "$number" >"out$number" &
        starts+=($!)
    done
    for number in "${starts[@]}"; do
        wait "$number"
    done
    assert_eq "1 2 3 4" "$(cat out? | xargs)"
}

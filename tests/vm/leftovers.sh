# shellcheck shell=bash
# Every case ends with the check that nothing is left. These end badly on purpose.

start_sleeper() { docker run -d --name app --runtime tcx busybox sleep 600; }

nothing_is_left() { [[ -z $(leftovers) ]]; }

root_vms() { grep -c "VM root-vm is attested" "$TCX_RIG_STATE/log/host.log"; }

has_more_root_vms_than() { (($(root_vms) > $1)); }

test_the_check_sees_a_running_vm() {
    local id part
    id=$(start_sleeper)
    for part in qemu-system vhost-device containerd-shim veth /merged "vms/$id"; do
        assert_contains "$(leftovers)" "$part"
    done
    ! is_simulated || assert_contains "$(leftovers)" security-processor
}

test_a_killed_qemu() {
    local id
    id=$(start_sleeper)
    pkill -KILL --full -- "-name tcx-$id"
    assert_eq 255 "$(docker wait app)"
    assert_contains "$(docker logs app 2>&1)" "the VM ended"
    eventually nothing_is_left
}

test_a_killed_shim() {
    local id
    id=$(start_sleeper)
    pkill -KILL --full -- "-id $id .*serve"
    assert_eq 137 "$(docker wait app)"
    eventually nothing_is_left
}

test_a_shim_that_is_killed_while_its_vm_boots() {
    local id
    id=$(docker create --name app --runtime tcx busybox sleep 600)
    docker start app &
    eventually pgrep --full -- "-name tcx-$id"
    pkill -KILL --full -- "-id $id .*serve"
    exits 1 wait $!
    eventually nothing_is_left
}

test_a_container_outlives_its_root_vm() {
    local before
    start_sleeper
    before=$(root_vms)
    pkill -KILL --full -- "-name tcx-root-vm"
    eventually has_more_root_vms_than "$before"
    tcx attest app --owner rig.host
    assert_eq again "$(run busybox echo again)"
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

# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# The warm pool, and the phases of starts.
source "$TCX_CHECKOUT/tests/vm/lib/faults.sh"

# The QEMUs of VMs that were booted for the pool.
pooled() { qemu_pid '\.pool' || true; }

none_pooled() { [[ -z $(pooled) ]]; }

# niceness PID: of its threads.
niceness() { ps -L -o ni= -p "$1" | sort -u | xargs; }

has_niceness() { [[ $(niceness "$(pooled)" 2>/dev/null) == "$1" ]]; }

pool_is_stopped_by() { [[ $(tcx-host pool) == *"$1"* ]]; }

test_a_start_takes_a_clean_vm_from_the_pool_and_is_checked_as_ever() {
    local id qemu
    trap 'docker ps --all --quiet | xargs -r docker rm --force; configure_host' EXIT
    configure_host '[[pool]]' 'vms = 1'
    eventually has_niceness 19
    sealed warm
    tcx grant "$REGISTRY/warm" -- sh -c 'echo kept >>/file; exec sleep 600'
    eventually pool_has 1
    qemu=$(pooled)
    eventually has_niceness "$(niceness "$(daemon_pid host)")"
    assert_eq 0 "$(tcx ps --json | jq length)"

    id=$(docker run -d --runtime tcx --memory 256m "$REGISTRY/warm")
    tcx attest "$id"
    assert_eq 512 "$(tcx-host starts --json | jq 'last.memory_mib')"
    assert_eq 'warm 1 0' "$(last_start) $(tcx-host pool --json | jq -r '"\(.warm) \(.cold)"')"
    # Nothing is left of its rehearsal: a sealed layer has four devices, and so has the writable disk.
    assert_eq "$((256 << 20)) 9 eth0 lo" "$(tcx exec "$id" -- sh -c \
        'cat /sys/fs/cgroup/memory.max; cat /sys/block/dm-*/dm/name | grep -vc ^layer[1-9]; ls /sys/class/net' | xargs)"

    # It outlasts the Host Service, which takes the pool with it even if it is killed.
    eventually pool_has 1
    qemu=$(pooled | grep -vx "$qemu")
    kill_outright "$(daemon_pid host)"
    revive host
    has_ended "$qemu"
    docker stop --time 0 "$id"
    eventually pool_has 1
    docker start "$id"
    assert_eq 'kept kept' "$(tcx exec "$id" -- cat /file | xargs)"
    assert_eq warm "$(last_start)"

    eventually pool_has 1
    refused not-granted run "$REGISTRY/warm" id
    run --cpus 2 busybox true
    assert_eq 'prepare acquire launch boot attest image attach bind writable create engine network start' \
        "$(tcx-host starts --json | jq -r 'last | select(.warm | not) | .phases[].name' | xargs)"
}

full_the_pool_gives_way_to_other_sizes_and_to_an_upgrade() {
    local id qemu
    trap 'docker ps --all --quiet | xargs -r docker rm --force; configure_host' EXIT
    configure_host 'max_vms = 1' '[[pool]]' 'vms = 1'
    eventually pool_has 1
    id=$(docker run -d --runtime tcx --cpus 2 busybox sleep 600)
    none_pooled
    eventually pool_is_stopped_by max_vms
    docker rm --force "$id"

    eventually pool_has 1
    qemu=$(pooled)
    own_guest_file agent/firmware.fd
    run busybox true
    assert_eq cold "$(last_start)"
    eventually has_ended "$qemu"

    # A VM that is taken ends with its shim.
    eventually pool_has 1
    qemu=$(pooled)
    id=$(docker run -d --runtime tcx busybox sleep 600)
    assert_eq warm "$(last_start)"
    kill_outright "$(shim_pid "$id")"
    eventually has_ended "$qemu"
}

full_a_revocation_empties_the_pool() {
    local qemu
    only_simulated "it needs a second chip"
    own_domain pool 7561
    enrol_host pool 7562
    printf '%s\n' '[[pool]]' 'vms = 1' >>"$TCX_RIG_STATE/pool.toml"
    export TCX_HOST_CONFIG=$TCX_RIG_STATE/pool.toml
    use_host pool
    eventually pool_has 1
    qemu=$(pooled)
    tcx-deploy accept --floor Milan:snp=0
    eventually has_ended "$qemu"

    eventually pool_has 1
    tcx-deploy host revoke pool
    eventually none_pooled
    eventually pool_is_stopped_by "no longer accepts"
    refused revoked run busybox true
}

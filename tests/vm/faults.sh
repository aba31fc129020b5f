# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# What docs/faults.md says: processes that are killed, guests that hang or flood, and certificates
# that run out.

# Its last number goes to stderr, so that lines lost at the end show too.
COUNT='n=0; stop() { echo $n >&2; exit 7; }; trap stop TERM; while :; do echo $((n += 1)); sleep 0.2; done'
GRANTED=$REGISTRY/counter
SERVICES=(root-vm deploy host containerd dockerd)

have_image() {
    docker inspect "$GRANTED" &>/dev/null && return
    sealed counter
    tcx grant "$GRANTED" --logs host -- sh -c "$COUNT"
}

# create_counter NAME granted|local: prints the id of a container that numbers its lines.
create_counter() {
    if [[ $2 == granted ]]; then
        docker create --name "$1" --runtime tcx "$GRANTED"
    else
        docker create --name "$1" --runtime tcx busybox sh -c "$COUNT"
    fi
}

# start_counter NAME granted|local
start_counter() {
    create_counter "$@"
    docker start "$1" >/dev/null
    goes_on "$1"
}

lines() { docker logs "$1" 2>/dev/null | wc -l; }

has_more_lines_than() { (($(lines "$1") > $2)); }

has_status() { [[ $(docker inspect --format '{{.State.Status}}' "$1") == "$2" ]]; }

# goes_on NAME...
goes_on() {
    local name
    for name; do
        eventually has_more_lines_than "$name" $(($(lines "$name") + 1))
        has_status "$name" running || fail "$name is not running: $(docker logs --tail 3 "$name" 2>&1)"
    done
}

# ends_whole NAME...: it takes its stop signal, and each of its lines was logged once.
ends_whole() {
    local name
    for name; do
        docker stop --time 120 "$name"
        assert_eq 7 "$(docker wait "$name")"
        docker logs "$name" >logged 2>last
        seq "$(<last)" | diff - logged
    done
}

has_left_nothing() { [[ $(leftovers) != *"$1"* ]]; }

# strike VICTIM [CONTAINER-ID]: kills it, and leaves it dead.
strike() {
    echo "killing $1"
    case $1 in
    shim) kill_outright "$(shim_pid "$2")" ;;
    qemu) kill_outright "$(qemu_pid "$2")" ;;
    root-vm) kill_outright "$(root_vm_pid)" ;;
    dockerd)
        # What dockerd has read and not yet logged dies with it, under any runtime.
        pkill -STOP --full '^[^ ]*containerd-shim-tcx-v2 .*serve$' || true
        sleep 1
        kill_outright "$(daemon_pid dockerd)"
        pkill -CONT --full '^[^ ]*containerd-shim-tcx-v2 .*serve$' || true
        ;;
    *) kill_outright "$(daemon_pid "$1")" ;;
    esac
}

recover() {
    local name
    for name in "${RIG_DAEMONS[@]}"; do
        revive "$name"
    done
    eventually dockerd_has_containerd
}

dockerd_has_containerd() { [[ $(docker version) == *containerd:* ]]; }

# begin_start: starts the granted container "new" in the background, and sets `id` and `starting`.
begin_start() {
    id=$(create_counter new granted)
    docker start new >/dev/null 2>said &
    starting=$!
}

# Returns with the new VM's QEMU stopped, seconds of work before its guest could be attested.
hold_a_start_at_its_boot() {
    begin_start
    eventually qemu_pid "$id"
    kill -STOP "$(qemu_pid "$id")"
}

release_the_boot() { pkill -CONT --full -- "-name tcx-$id" || true; }

# Whatever became of the start, the container runs or is known not to, and can be removed.
settle_start() {
    if wait "$starting" && has_status new running; then
        eventually counts_or_has_exited new
    fi
    echo "the start said: $(<said)"
    eventually docker rm --force new
    eventually has_left_nothing "$id"
}

counts_or_has_exited() { has_more_lines_than "$1" 0 || has_status "$1" exited; }

# Each is killed under two running containers, and while a third one's VM boots.
full_containers_outlive_each_service() {
    local victim id starting
    have_image
    live_restore true
    start_counter granted granted
    start_counter local local
    for victim in "${SERVICES[@]}"; do
        hold_a_start_at_its_boot
        strike "$victim"
        release_the_boot
        case $victim in
        root-vm) wait "$starting" || fail "the start did not wait for the next Root VM: $(<said)" ;;
        deploy)
            exits 1 wait "$starting"
            assert_contains "$(<said)" "cannot reach the Deploy Service"
            goes_on granted local
            ;;
        host)
            exits 1 wait "$starting"
            refused "cannot reach the Host Service" run "$GRANTED"
            ;;
        *) exits 1 wait "$starting" ;;
        esac
        # Output piles up meanwhile.
        sleep 1
        recover
        goes_on granted local
        settle_start
        start_counter next granted
        docker rm --force next
    done
    tcx attest granted
    assert_eq inside "$(docker exec local echo inside)"
    ends_whole granted local
}

test_a_container_ends_with_its_shim_or_its_qemu() {
    local victim id starting
    have_image
    for victim in shim qemu; do
        hold_a_start_at_its_boot
        strike "$victim" "$id"
        exits 1 wait "$starting"
        [[ $victim == shim ]] || assert_contains "$(<said)" "QEMU was killed by signal 9"
        eventually has_left_nothing "$id"
        docker rm new
    done

    id=$(start_counter app granted)
    strike shim "$id"
    assert_eq 137 "$(docker wait app)"
    eventually has_left_nothing "$id"

    id=$(start_counter other granted)
    strike qemu "$id"
    assert_eq 255 "$(docker wait other)"
    assert_contains "$(docker logs other 2>&1)" "the VM ended: QEMU was killed"
    eventually has_left_nothing "$id"
    start_counter next granted
}

full_what_ends_while_the_host_service_is_away_is_settled_when_it_returns() {
    local no_qemu no_shim
    no_qemu=$(start_counter no-qemu local)
    no_shim=$(start_counter no-shim local)
    start_counter finished local
    strike host
    strike qemu "$no_qemu"
    strike shim "$no_shim"
    assert_eq 137 "$(docker wait no-shim)"
    docker kill finished
    assert_eq 137 "$(docker wait finished)"
    recover
    assert_eq 255 "$(docker wait no-qemu)"
    eventually has_left_nothing /
}

# has_reached STAGE: by the record of the VM `id`.
has_reached() {
    local -A signs=([attested]='"ready": true' [joined]='"tap_namespace": [0-9]')
    grep -qs "${signs[$1]}" "$TCX_HOST_STATE/vms/$id/vm.json"
}

# Around the bind, and between containerd's Create and the end of its Start. Such a start may succeed.
full_each_is_killed_late_in_a_start() {
    local victim stage id starting
    have_image
    live_restore true
    for victim in shim qemu "${SERVICES[@]}"; do
        for stage in attested joined; do
            # Neither has a part in a start after the bind.
            [[ $stage-$victim != joined-@(root-vm|deploy) ]] || continue
            begin_start
            eventually has_reached "$stage"
            kill -STOP "$(qemu_pid "$id")"
            strike "$victim" "$id"
            release_the_boot
            recover
            settle_start
        done
    done
    start_counter next granted
    ends_whole next
}

full_a_guest_may_accept_a_connection_of_a_host_service_that_has_died() {
    local id
    id=$(start_counter late local)
    kill -STOP "$(qemu_pid "$id")"
    exits 124 timeout 2 tcx attest late --owner rig.host
    kill_outright "$(daemon_pid host)"
    kill -CONT "$(qemu_pid "$id")"
    revive host
    assert_eq answers "$(timeout 60 docker exec late echo answers)"
    docker kill late
}

full_a_guest_that_hangs_holds_up_only_itself() {
    local id
    id=$(start_counter hung local)
    kill -STOP "$(qemu_pid "$id")"
    # It gives up, and the guest answers its connection afterwards.
    exits 124 timeout 2 tcx attest hung --owner rig.host
    docker exec hung true &
    docker pause hung &
    start_counter other local
    assert_contains "$(tcx ps --quiet)" "${id::12}"
    docker kill other

    # It was only slow.
    kill -CONT "$(qemu_pid "$id")"
    wait $!
    docker unpause hung
    goes_on hung

    kill -STOP "$(qemu_pid "$id")"
    docker exec hung true &
    docker stop --time 1 hung
    assert_eq 137 "$(docker wait hung)"
    ! wait $! || fail "a process ran in a VM that was stopped"
    eventually has_left_nothing "$id"
}

full_a_root_vm_that_hangs_is_replaced() {
    local hung
    hung=$(root_vm_pid)
    kill -STOP "$hung"
    assert_eq started "$(run busybox echo started)"
    has_ended "$hung"
}

full_a_flood_of_output_is_held_back_in_the_guest() {
    local id shim host before
    mkfifo unread
    exec 3<>unread
    id=$(docker create --name app --runtime tcx --log-driver none busybox sh -c \
        'yes & while :; do printf x >&2; done')
    host=$(daemon_pid host)
    before=$(memory_kib "$host" RssAnon)
    docker start --attach app >unread 2>&1 3<&- &
    head -c 5000000 <&3 >/dev/null
    shim=$(shim_pid "$id")
    # Now nobody reads.
    sleep 8
    assert_eq answers "$(docker exec app echo answers)"
    echo "measured: under a flood the shim has $(memory_kib "$shim" RssAnon) KiB"
    assert_at_most 16384 "$(memory_kib "$shim" RssAnon)" "the shim's memory in KiB"
    assert_at_most $((before + 16384)) "$(memory_kib "$host" RssAnon)" "the Host Service's memory in KiB"
    exec 3<&-
    docker kill app
    assert_eq 137 "$(docker wait app)"
}

LIFETIME=12

# On a very busy machine a certificate this short can lapse for a moment, so these try again.
owners_are_served() {
    eventually tcx attest granted
    eventually docker exec local true
}

has_begun_an_exec() {
    local exec
    exec=$(docker inspect --format '{{range .ExecIDs}}{{.}}{{end}}' "$1")
    [[ $(curl --silent --unix-socket /run/docker.sock "http://docker/exec/$exec/json" | jq .Pid) -gt 0 ]]
}

start_briefly_certified() {
    docker rm --force "$1" &>/dev/null
    create_counter "$1" "$1" && docker start "$1"
}

# Only its own Host Service can clear a VM away.
end_brief_domain() {
    revive brief-deploy
    revive brief
    docker rm --force granted local
    stop_daemons
}

full_containers_outlast_renewal_expiry_and_revocation() {
    local GRANTED=$REGISTRY/brief grant waiting
    refused "choose from 10s" tcx-deploy serve --certificate-lifetime 1s
    TCX_DEPLOY_CERTIFICATE_LIFETIME=${LIFETIME}s own_domain brief 7471
    enrol_host brief 7472
    use_host brief
    trap end_brief_domain EXIT
    export TCX_HOST_SOCKET=$TCX_RIG_STATE/brief/run/host.sock
    sealed brief
    grant=$(tcx grant "$GRANTED" --logs host -- sh -c "$COUNT")
    eventually start_briefly_certified granted
    eventually start_briefly_certified local

    # After each of these pauses, every certificate from before it has expired.
    sleep $((LIFETIME + 1))
    owners_are_served
    kill_outright "$(root_vm_pid brief)"
    sleep $((LIFETIME + 1))
    owners_are_served

    kill_outright "$(daemon_pid brief-deploy)"
    sleep $((LIFETIME + 1))
    goes_on granted local
    refused "cannot reach the Deploy Service" tcx attest granted
    docker exec local echo waited >late &
    waiting=$!
    eventually has_begun_an_exec local
    # The shims must connect anew, and the one that is an owner cannot yet.
    kill_outright "$(daemon_pid brief)"
    revive brief
    goes_on granted
    sleep 2
    has_status local running || fail "an expired certificate ended the container: $(docker logs --tail 1 local 2>&1)"
    assert_eq "" "$(<late)"

    revive brief-deploy
    owners_are_served
    wait "$waiting"
    assert_eq waited "$(<late)"

    tcx grant renew "$grant" --expires 2s
    sleep 3
    goes_on granted
    tcx grant revoke "$grant"
    tcx-deploy host revoke brief
    exits 1 tcx attest granted
    goes_on granted local
    ends_whole granted local
}

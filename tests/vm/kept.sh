# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# A container's files between a stop and a start, and what the host can do to them.
source "$TCX_CHECKOUT/tests/vm/lib/faults.sh"

COUNT='echo >>/runs; echo "run $(wc -l </runs)"'

disk_of() { echo "$TCX_RIG_STATE/docker/containers/$(docker inspect --format '{{.Id}}' "$1")/tcx-disk"; }

# put_back COPY: in place of the disk of "app".
put_back() { cp --sparse=always "$1" "$(disk_of app)"; }

test_only_the_latest_disk_opens_and_it_is_encrypted() {
    local disk store
    sealed keeper
    tcx grant "$REGISTRY/keeper" --logs host -- sh -c "seq -f 'plain text %g' 1000 >/text; $COUNT"
    assert_eq "run 1" "$(docker run --name app --runtime tcx --annotation io.tcx.disk-mib=64 "$REGISTRY/keeper")"
    disk=$(disk_of app) store=$((66 << 20))
    exits 1 grep -q "plain text" "$disk"
    cp "$disk" first
    assert_eq "run 2" "$(docker start --attach app)"
    cp "$disk" second

    put_back first
    refused "an older copy of the container's disk" docker start app
    # The refusal has cost nothing.
    put_back second
    assert_eq "run 3" "$(docker start --attach app)"

    # Older blocks, with the latest tags.
    dd if=second of="$disk" bs="$store" count=1 conv=notrunc
    refused "in part an older copy" docker start app
    rm "$disk"
    assert_eq "run 1" "$(docker start --attach app)"
    cp "$disk" first
    assert_eq "run 2" "$(docker start --attach app)"
    # Older blocks with their own tags, and the latest closing block.
    dd if=first of="$disk" bs=$(($(stat -c %s first) - 4096)) count=1 conv=notrunc
    refused "the tags of the container's disk" docker start app

    docker rm app
    [[ ! -e $disk ]] || fail "the disk outlived its container"
}

test_a_crash_is_refused_unless_the_container_is_disposable() {
    local name
    for name in app spare; do
        docker run -d --name "$name" --runtime tcx --annotation "io.tcx.disposable=$([[ $name == app ]] && echo false || echo true)" \
            busybox sh -c "$COUNT; sync; echo ready; sleep 600"
        eventually logged "$name" ready
        kill_outright "$(qemu_pid "$(docker inspect --format '{{.Id}}' "$name")")"
        assert_eq 255 "$(docker wait "$name")"
    done
    refused "did not stop cleanly" docker start app
    refused "or delete $(disk_of app)" docker start app
    docker start spare
    assert_eq 1 "$(docker exec spare sh -c 'until [ -s /runs ]; do :; done; wc -l </runs')"
}

full_a_failed_start_and_an_outage_lose_nothing() {
    trap heal_rig EXIT
    mkdir shared
    docker run -d --name app --runtime tcx --volume "$PWD/shared:/shared" busybox sh -c "$COUNT; sleep 600"
    eventually logged app "run 1"
    kill_outright "$(daemon_pid deploy)"
    docker kill app
    refused "[unavailable]" docker start app
    revive deploy

    # Refused in the guest, after it has opened the disk: a file cannot be mounted on a directory.
    rmdir shared && touch shared
    refused "cannot create the container" docker start app
    rm shared && mkdir shared
    eventually docker start app
    eventually logged app "run 2"
}

# on_small_disk DOCKER-CREATE-ARG...: makes "app", with its disk on 64 MiB of the host's.
on_small_disk() {
    local directory
    docker create --name app --runtime tcx --log-driver none --annotation io.tcx.disk-mib=256 "$@"
    directory=$(dirname "$(disk_of app)")
    # By a link, as Docker unmounts what is in that directory at each stop.
    mkdir small
    mount -t tmpfs -o size=64m small small
    trap 'umount --lazy small' EXIT
    mv "$directory" small/directory
    ln -s "$PWD/small/directory" "$directory"
}

test_a_full_host_gives_enospc_and_keeps_the_files() {
    on_small_disk busybox sh -c '[ -e /small ] && exec cat /small; seq 100000 >/small
        dd if=/dev/zero of=/big bs=1M count=100; sync'
    docker start --attach app 2>err
    assert_contains "$(<err)" "No space left on device"
    assert_lacks "$(<err)" tcx:
    docker start --attach app | cmp - <(seq 100000)
}

test_a_write_that_the_host_fails_is_an_error_and_the_disk_is_not_kept() {
    on_small_disk busybox sleep 600
    docker start app
    # The shim cannot warn the guest, as when the host fills between two looks.
    docker exec app sh -c 'until dd if=/dev/zero of=/file bs=4096 count=9 conv=fsync 2>&1 | grep Input/output; do
        mv /file /file$((i += 1)); sleep 0.2; done' &>out &
    local shim
    shim=$(shim_pid "$(docker inspect --format '{{.Id}}' app)")
    eventually docker exec app test -e /file1
    kill -STOP "$shim"
    head -c 64M /dev/zero >"$(disk_of app).other" || true
    sleep 5
    kill -CONT "$shim"
    eventually grep -q "Input/output error" out
    rm "$(disk_of app).other"
    docker kill app
    refused "did not stop cleanly" docker start app
}

# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# The recipes of docs/volumes.md under Docker, and what a host can do to a volume's files.
source "$TCX_CHECKOUT/tests/vm/lib/faults.sh"
source "$TCX_CHECKOUT/tests/vm/lib/volumes.sh"

COUNT='echo plain text >>/data/runs; echo "run $(wc -l </data/runs)"'

# as_local_owner: in local mode the host is the owner.
as_local_owner() { export TCX_HOME=$TCX_HOST_STATE/identity OWNER=rig.host; }

# with VOLUME:PATH DOCKER-RUN-ARG...
with() { docker run --runtime tcx --annotation "io.tcx.volume=$1" "${@:2}"; }

test_a_volume_outlasts_its_containers_and_only_its_latest_copy_opens() {
    local files
    sealed tally
    tcx volume create counts --size 64M
    tcx grant "$REGISTRY/tally" --volume counts:/data --user 33 --logs host -- sh -c "$COUNT"
    assert_eq "run 1" "$(run "$REGISTRY/tally")"
    files=$(files_of counts)
    exits 1 grep -rq "plain text" "$files"
    snapshot "$files" first
    assert_eq "run 2" "$(run "$REGISTRY/tally")"
    snapshot first "$files"
    left_as_it_was "$files" refused "an older copy" run "$REGISTRY/tally"
    assert_eq closed "$(volume counts state)"

    tcx volume accept-rollback counts
    assert_eq "run 2" "$(run "$REGISTRY/tally")"
    assert_contains "$(tcx-deploy audit)" rollback=accepted-by-owner
    tcx volume rm counts
    [[ ! -e $files ]] || fail "the files outlived their volume"
}

full_changed_blank_and_foreign_files_are_refused_and_left_as_they_were() {
    local files name block
    as_local_owner
    for name in own other; do
        tcx volume create "$name" --size 64M
        with "$name:/data" --rm busybox sh -c "$COUNT"
    done
    files=$(files_of own)
    snapshot "$files" older
    with own:/data --rm busybox sh -c "$COUNT"
    snapshot "$files" latest
    is_refused() {
        left_as_it_was "$files" refused "$1" with own:/data --rm busybox true
        snapshot latest "$files"
    }

    # In ext4's superblock, and in that of its journal.
    for block in 1 266; do
        flip_bit "$files/tcx-volume.data" $((block * 4096 + 2000))
        is_refused "its data was changed"
    done
    flip_bit "$files/tcx-volume.tags" 5000000
    is_refused "an older copy, or were changed"
    cp older/tcx-volume.data "$files"
    is_refused "its data was changed, or is an older copy"
    cp older/tcx-volume.tags "$files"
    is_refused "an older copy, or were changed"
    snapshot "$(files_of other)" "$files"
    is_refused "its key does not open these files"
    zero "$files"/*
    is_refused "blank or overwritten"
    mv "$files" moved
    refused "bring the volume's files here" with own:/data --rm busybox true
    mv moved "$files"
    assert_eq "run 3" "$(with own:/data --rm busybox sh -c "$COUNT")"

    # Not even an owner who accepts any copy has blank tags formatted.
    tcx volume accept-rollback own
    dd if=/dev/zero of="$files/tcx-volume.tags" bs=4096 seek=1 count=1 conv=notrunc
    is_refused "its tags are blank"
    zero "$files/tcx-volume.data"
    is_refused "blank or overwritten"
    tcx volume rm own other
}

full_an_older_copy_is_refused_while_it_is_mounted() {
    local files fill='yes $0 | dd of=/data/file bs=1M count=12 iflag=fullblock conv=notrunc'
    as_local_owner
    tcx volume create live --size 64M
    with live:/data --rm busybox sh -c "$fill" old
    files=$(files_of live)
    snapshot "$files" older
    with live:/data --rm busybox sh -c "$fill" new
    with live:/data:ro --detach --name app busybox sleep 600
    assert_eq new "$(docker exec app head -n 1 /data/file)"
    refused "Read-only" docker exec app touch /data/other
    snapshot older "$files"
    # The guest has read neither these blocks nor their tags yet.
    refused "Input/output error" docker exec app dd if=/data/file bs=1M skip=11
    docker kill app
    eventually logged app "was not closed cleanly"
    tcx volume rm live
}

full_a_volume_has_one_writer_and_survives_a_killed_vm() {
    local id
    as_local_owner
    tcx volume create shared --size 64M
    id=$(with shared:/data --detach busybox sh -c "$COUNT; sync; echo ready; while :; do dd if=/dev/zero of=/data/busy bs=1M count=1 2>/dev/null; sync; done")
    eventually logged "$id" ready
    refused "a VM has volume shared open" with shared:/data:accept-rollback --rm busybox true
    refused "stop its container" tcx volume rm shared
    kill_outright "$(qemu_pid "$id")"
    left_as_it_was "$(files_of shared)" refused "tcx volume accept-rollback shared" with shared:/data --rm busybox true
    assert_eq crashed "$(volume shared state)"
    assert_eq "run 2" "$(with shared:/data:accept-rollback --rm busybox sh -c "$COUNT; cat /data/busy >/dev/null")"
    assert_contains "$(tcx-deploy audit)" rollback=accepted-by-grant
    assert_eq closed "$(volume shared state)"
    tcx volume rm shared
}

full_a_volume_is_imported_grown_filled_and_exported() {
    local fill='dd if=/dev/zero of=/data/large bs=1M count=60'
    as_local_owner
    mkdir -p in/directory out
    seq 200000 >in/directory/file
    ln -s directory/file in/link
    chown -R 70:71 in
    chmod 750 in
    tcx volume create moved --size 64M
    tar -C in -cf in.tar .
    head -c 9000 in.tar | refused "failed to" tcx volume import moved
    tcx volume import moved <in.tar
    refused "not empty" tcx volume import moved in.tar
    refused "No space left" with moved:/data --rm busybox sh -c "$fill"
    tcx volume resize moved --size 300M
    with moved:/data --rm busybox sh -c "$fill && rm /data/large"
    refused "cannot shrink" tcx volume resize moved --size 200M
    tcx volume export moved moved.tar
    tar -C out -xf moved.tar
    diff -r --no-dereference in out
    assert_eq '70:71:750 70:71:644' "$(stat -c %u:%g:%a out out/directory/file | xargs)"
    tcx volume rm moved
}

full_a_container_stops_although_its_volume_cannot_be_reported_closed() {
    as_local_owner
    tcx volume create stranded --size 64M
    with stranded:/data --detach --name app busybox sleep 600
    kill_outright "$(daemon_pid deploy)"
    docker kill app || true
    timeout 120 docker wait app
    revive deploy
    assert_contains "$(docker logs app 2>&1)" "not closed cleanly"
    eventually tcx volume rm stranded
}

# The guest sends its one-off grant with the order, so this is the longest write that it makes in the clear.
full_a_long_grant_reaches_the_deploy_service() {
    as_local_owner
    tcx volume create wordy --size 64M
    jq -n '{defaultAction: "SCMP_ACT_ALLOW", syscalls: [range(400) | {names: ["personality"],
        action: "SCMP_ACT_ERRNO", args: [{index: 0, value: (. + 1000), op: "SCMP_CMP_EQ"}]}]}' >profile
    assert_eq "run 1" "$(with wordy:/data --rm --security-opt seccomp=profile busybox sh -c "$COUNT")"
}

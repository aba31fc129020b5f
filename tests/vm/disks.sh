# shellcheck shell=bash
# shellcheck disable=SC2016 # The container's shell expands what is in single quotes.
# A host that changes a disk causes an error, and never wrong bytes.

# layer_file IMAGE INDEX: Docker's copy of a sealed layer's disk.
layer_file() {
    local digest
    digest=$(sealed_tool layer "$(manifest_file "$1")" "$2")
    echo "$TCX_RIG_STATE"/docker/overlay2/*/diff/.tcx/layers/"$digest"
}

manifest_file() { echo "$(docker inspect --format '{{.GraphDriver.Data.UpperDir}}' "$1")/.tcx/manifest"; }

sealed_tool() { python3 -B "$VM_TESTS/fixtures/sealed.py" "$@"; }

test_a_changed_layer_gives_an_io_error() {
    local image=$REGISTRY/tampered name layer errors length sum index=0
    # A layer for each change, and one that is left alone. Each changed block is the file's.
    for name in flipped swapped whole; do
        head -c 1M /dev/urandom >"$name"
    done
    # A changed tag spoils the 64 KiB of tags around it, so keep it far from the superblock's.
    head -c 16M /dev/urandom >forged
    sealed tampered 'COPY flipped /' 'COPY swapped /' 'COPY forged /' 'COPY whole /'
    tcx grant "$image" --logs host -- sh -c \
        'for name in flipped swapped forged whole; do
            dd if=/$name of=/read bs=4096 2>/error
            echo "$name $(grep -c "Input/output error" /error) $(wc -c </read) $(sha256sum </read)"
        done'

    flip_bit "$(layer_file "$image" 1)" $((100 * 4096 + 7))
    layer=$(layer_file "$image" 2)
    cp "$layer" original
    dd if=original of="$layer" bs=4096 skip=100 seek=101 count=1 conv=notrunc
    dd if=original of="$layer" bs=4096 skip=101 seek=100 count=1 conv=notrunc
    sealed_tool forge "$(manifest_file "$image")" 3 "$TCX_HOME/identity.json" "$(layer_file "$image" 3)" 3000

    run "$image" >found
    while read -r name errors length sum; do
        index=$((index + 1))
        assert_eq "$(head -c "$length" "$name" | sha256sum)" "$sum"
        if [[ $name == whole ]]; then
            assert_eq "0 1048576" "$errors $length"
        else
            assert_eq "$name 1" "$name $errors"
            ((length < $(stat -c %s "$name"))) || fail "$length bytes of $name were read"
        fi
    done <found
    assert_eq 4 "$index"
}

test_reordered_or_missing_layers_are_refused() {
    local image=$REGISTRY/ordered lower upper
    echo "lower $RANDOM$RANDOM" >lower
    echo "upper $RANDOM$RANDOM" >upper
    sealed ordered 'COPY lower /file' 'COPY upper /file'
    tcx grant "$image" --logs host -- cat /file
    lower=$(layer_file "$image" 1) upper=$(layer_file "$image" 2)

    mv "$lower" held
    refused_without_keys "layer 2 of 3" "$image"
    mv "$upper" "$lower"
    mv held "$upper"
    refused "the layers were reordered" run "$image"
}

test_an_old_block_of_the_writable_disk_gives_an_io_error() {
    local disk
    mkfifo orders
    exec 3<>orders
    docker run -i --name app --runtime tcx --annotation io.tcx.disk-mib=64 busybox sh <orders &>found &
    order() {
        echo "$2; echo; echo $1 done" >&3
        eventually grep -q "$1 done" found
    }
    # Past the guest's page cache, which would otherwise answer the last read.
    local write='dd of=/file bs=4096 iflag=fullblock count=1 oflag=direct conv=notrunc'
    order first "yes old | $write; sync"
    disk=$(echo "$TCX_RIG_STATE"/docker/containers/*/tcx-disk)
    cp --sparse=always "$disk" old.img
    order second "yes new | $write; sync; dd if=/file bs=4096 iflag=direct | head -c 3"
    assert_contains "$(<found)" new

    dd if=old.img of="$disk" bs=1M conv=notrunc
    order third "cat /file"
    assert_contains "$(sed '1,/second done/d' found)" "Input/output error"
    assert_lacks "$(<found)" old
    echo exit >&3
    wait
}

test_a_full_writable_disk_gives_enospc() {
    run --annotation io.tcx.disk-mib=64 busybox sh -c \
        'dd if=/dev/zero of=/big bs=1M count=100; sync; rm /big; sync; echo again >/small; sync; cat /small' >out 2>err
    assert_contains "$(<err)" "No space left on device"
    assert_lacks "$(<err)" "Input/output error"
    assert_eq again "$(<out)"
}

# Each of the three could fill the bounce buffers by itself.
full_disks_network_and_streams_all_go_on_at_once() {
    local id writers=() number
    id=$(docker run -d --runtime tcx --cpus 2 busybox sh -c 'head -c 30000000 /dev/zero >/dev/shm/file; exec httpd -f -h /dev/shm')
    eventually curl --silent --fail --head "$(address_of "$id")/file"
    for number in 1 2 3 4 5 6 7 8; do
        curl --silent --fail --max-time 300 --output "network$number" "$(address_of "$id")/file" &
        writers+=($!)
    done
    docker exec "$id" sh -c 'for n in 1 2 3 4; do dd if=/dev/zero of=/file$n bs=1M count=16 conv=fsync & done; wait' &
    writers+=($!)
    assert_eq 30000000 "$(docker exec "$id" head -c 30000000 /dev/zero | wc -c)"
    wait "${writers[@]}"
    assert_eq 240000000 "$(cat network? | wc -c)"
    assert_eq $((64 << 20)) "$(docker exec "$id" sh -c 'cat /file? | wc -c')"
}

full_a_memory_limit_is_whole_beside_many_layers_and_a_volume() {
    local number lines=()
    for number in 1 2 3 4 5 6 7 8; do lines+=("RUN touch /$number"); done
    sealed layered "${lines[@]}"
    tcx volume create layered --size 1G
    tcx grant "$REGISTRY/layered" --logs host --volume layered:/data -- \
        sh -c 'cat /sys/fs/cgroup/memory.max; dd if=/dev/zero of=/dev/null bs=248M count=1'
    assert_eq $((256 << 20)) "$(run --memory 256m "$REGISTRY/layered" || echo killed)"
    tcx volume rm layered
}

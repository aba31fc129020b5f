# shellcheck shell=bash
# `tcx image seal` with a real registry and a real Docker. The rest is in crates/image/tests.
# shellcheck source=tests/vm/fixtures/images.sh
source "$VM_TESTS/fixtures/images.sh"

# Prints the id of the sealed image that Docker has under this name, from Docker's own copy.
id_in_docker() {
    local container
    container=$(docker create "$1")
    docker cp "$container:/.tcx/manifest" - | tar -xO | python3 -c '
import base64, hashlib, json, sys
print(hashlib.sha256(base64.urlsafe_b64decode(json.load(sys.stdin)["payload"] + "==")).hexdigest())'
    docker rm "$container" >/dev/null
}

test_every_source_and_destination_gives_the_same_image() {
    local id source destination
    publish_image anywhere secret "the text to hide"
    docker save --output saved.tar "$REGISTRY/anywhere"
    id=$(tcx image seal oci:layout-anywhere oci:sealed)

    for source in {,docker-daemon:}"$REGISTRY/anywhere" docker-archive:saved.tar; do
        for destination in "docker://$REGISTRY/anywhere:sealed" docker-daemon:anywhere:sealed \
            docker-archive:sealed.tar:anywhere:loaded oci:sealed; do
            assert_eq "$id" "$(tcx image seal "$source" "$destination")"
        done
    done

    # Each way into Docker starts without the layers.
    assert_eq "$id" "$(id_in_docker anywhere:sealed)"
    docker rmi anywhere:sealed >/dev/null
    docker load --quiet --input sealed.tar >/dev/null
    assert_eq "$id" "$(id_in_docker anywhere:loaded)"
    docker rmi anywhere:loaded >/dev/null
    docker pull --quiet "$REGISTRY/anywhere:sealed" >/dev/null
    assert_eq "$id" "$(id_in_docker "$REGISTRY/anywhere:sealed")"

    skopeo copy --quiet oci:sealed dir:copied
    assert_eq "" "$(grep -rl "the text to hide" sealed sealed.tar copied)"
}

test_a_layer_that_is_already_there_is_not_sent_again() {
    local destination
    make_layout one secret one
    make_layout two secret two
    for destination in "$REGISTRY/release" docker-daemon:release; do
        assert_contains "$(tcx image seal oci:one "$destination:1" 2>&1)" "2 written, 0 already there"
        assert_contains "$(tcx image seal oci:two "$destination:2" 2>&1)" "1 written, 1 already there"
        assert_contains "$(tcx image seal oci:two "$destination:3" 2>&1)" "0 written, 2 already there"
    done
    assert_eq "$(tcx image seal oci:two oci:sealed)" "$(id_in_docker release:2)"
}

test_an_image_on_a_public_base_is_granted_from_docker_and_runs() {
    assert_contains "$(tcx image seal --public-base docker-daemon:busybox "$REGISTRY/nginx" \
        docker-daemon:half-public 2>&1)" "1 encrypted, 1 public"
    tcx grant docker-daemon:half-public --logs host -- cat /etc/nginx/nginx.conf >/dev/null
    assert_eq "$(docker run --rm nginx cat /etc/nginx/nginx.conf)" "$(docker run --rm --runtime tcx half-public)"
}

test_mistakes_name_their_cure() {
    refused "No such image" tcx image seal docker-daemon:absent oci:out
    refused "has no image busybox:absent; check the name" tcx image seal "$REGISTRY/busybox:absent" oci:out
    refused "set DOCKER_HOST" env DOCKER_HOST="unix://$PWD/absent" tcx image seal docker-daemon:busybox oci:out
    refused "install erofs-utils" env TCX_MKFS_EROFS="$PWD/absent" tcx image seal "$REGISTRY/busybox" oci:out
    refused "too old" env TCX_MKFS_EROFS=true tcx image seal "$REGISTRY/busybox" oci:out
    refused "tcx image seal" tcx grant docker-daemon:busybox
    assert_eq "" "$(ls -A)"
}

test_the_progress_bar_is_only_for_terminals() {
    python3 -c 'import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) != 0)' \
        env TERM=xterm tcx image seal "$REGISTRY/nginx" oci:out </dev/null >terminal
    assert_contains "$(<terminal)" "Sealing "
    tcx image seal "$REGISTRY/nginx" oci:out >id 2>log
    assert_eq "1 2" "$(grep -cxE '[0-9a-f]{64}' id) $(wc -l <log)"
}

# make_big_image NAME TEXT: 2 GiB in Docker, as one file of 1 GiB and 20,000 that begin with TEXT.
make_big_image() {
    mkdir files
    head -c 1G /dev/urandom >files/large
    python3 -c '
import os, sys
for number in range(20_000):
    os.makedirs(f"files/{number // 200}", exist_ok=True)
    with open(f"files/{number // 200}/{number}", "wb") as file:
        file.write(sys.argv[1].encode() + os.urandom(54_000))' "$2"
    tar --create --remove-files files | docker import - "$1" >/dev/null
}

full_two_gigabytes_take_little_memory_and_leave_no_plaintext() {
    local text="plaintext-$RANDOM-$RANDOM" sealer peak
    make_big_image big "$text"
    mkdir scratch
    export TMPDIR=$PWD/scratch

    # Killed once mkfs.erofs is at work, when the most plaintext is about.
    tcx image seal docker-daemon:big oci:killed &
    sealer=$!
    until pgrep --parent "$sealer" --full -- --tar=f >child; do
        kill -0 "$sealer" || fail "the seal ended before mkfs.erofs began"
        sleep 0.05
    done
    kill -KILL "$sealer"
    wait "$sealer" || true
    timeout 10 tail --pid "$(<child)" --follow /dev/null || fail "mkfs.erofs outlived the seal"
    assert_eq "child scratch" "$(find . -mindepth 1 -printf '%P\n' | sort | xargs)"

    # The sum of the two peaks is at least the peak of the sum.
    printf '#!/bin/sh\nexec /usr/bin/time --append --output %s/mkfs.kib --format %%M mkfs.erofs "$@"\n' "$PWD" >mkfs
    chmod +x mkfs
    TCX_MKFS_EROFS=$PWD/mkfs /usr/bin/time --output tcx.kib --format %M \
        tcx image seal docker-daemon:big "$REGISTRY/big" >/dev/null
    peak=$(($(<tcx.kib) + $(sort -n mkfs.kib | tail -n 1)))
    echo "measured: sealing 2 GiB took at most $((peak / 1024)) MiB"
    ((peak * 1024 < 200000000)) || fail "sealing took $peak KiB"
    assert_eq "" "$(ls -A scratch)"
    assert_eq "" "$(grep -rlF "$text" . "$TCX_RIG_STATE/registry")"
    docker rmi big >/dev/null
}

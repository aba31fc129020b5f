# shellcheck shell=bash
# What differs between the rigs of tests/variants.
# shellcheck source=tests/vm/files.sh
source "$VM_TESTS/files.sh"

test_the_rig_is_the_one_that_was_asked_for() {
    local driver=overlay2
    [[ ${TCX_RIG_IMAGE_STORE:-} != containerd ]] || driver=overlayfs
    assert_eq "$driver" "$(docker info --format '{{.Driver}}')"
    # Of ctr, and of the daemon.
    assert_eq 2 "$(ctr version | grep -cE "Version: +v?${TCX_RIG_CONTAINERD:-1}\.")"
}

cached_layers() { find "$TCX_HOST_STATE" -name disk -printf '%p %T@\n' | sort; }

full_the_layers_of_an_image_are_converted_once() {
    echo own >file
    docker build --quiet --tag layered --file - . <<<$'FROM busybox\nCOPY file /\nRUN rm /bin/vi'
    cached_layers >before
    assert_eq own "$(run layered sh -c 'test ! -e /bin/vi && cat /file')"
    cached_layers >first
    run layered true
    cached_layers >second
    # busybox's may have been there. With the containerd store, one more is each container's own.
    (($(comm -12 first second | comm -13 before - | wc -l) >= 2)) || fail "the layers were not kept: $(cat first second)"
    (($(comm -13 first second | wc -l) <= 1)) || fail "layers were converted again: $(cat first second)"
    (($(wc -l <second) <= $(wc -l <first))) || fail "the cache grows: $(cat first second)"
}

# containerd gives such a parent the mode and owner that it has below, and overlay2 does not. A sealed
# layer is the same whatever lies below it.
full_files_are_as_under_runc_but_for_a_parent_that_a_layer_omits() {
    publish_image stored files
    same_as_runc plain stored list /t
    assert_contains "$(<expected)" security.capability=
    run_sealed stored list /t | diff -u <(sed 's|^/t/reimplied .*|/t/reimplied 40755 0:0|' expected) -
}

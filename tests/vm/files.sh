# shellcheck shell=bash
# An image's files, user and volumes are the same under tcx, plain and sealed, as under runc.
# shellcheck source=tests/vm/fixtures/images.sh
source "$VM_TESTS/fixtures/images.sh"

# run_runc, run_plain and run_sealed NAME CMD...: three ways to run $REGISTRY/NAME.
run_runc() {
    docker run --rm "$REGISTRY/$1" "${@:2}"
}

run_plain() {
    docker run --rm --runtime tcx "$REGISTRY/$1" "${@:2}"
}

run_sealed() {
    seal_and_grant "$@"
    docker run --rm --runtime tcx "$REGISTRY/$1:sealed"
}

seal_and_grant() {
    tcx image seal "$REGISTRY/$1" "$REGISTRY/$1:sealed" >/dev/null
    tcx grant "$REGISTRY/$1:sealed" --logs host -- "${@:2}" >/dev/null
    docker pull --quiet "$REGISTRY/$1:sealed" >/dev/null
}

# same_as_runc "WAY..." NAME CMD...: compares the outputs, and leaves runc's in the file "expected".
same_as_runc() {
    local way
    run_runc "${@:2}" >expected
    for way in $1; do
        "run_$way" "${@:2}" >"$way"
        diff -u expected "$way" || fail "$2 differs between runc and tcx ($way)"
    done
}

test_every_kind_of_file() {
    publish_image files files
    same_as_runc "plain sealed" files list /t

    # The comparison is worth only as much as runc's listing holds.
    local feature
    for feature in security.capability= system.posix_acl_access= user.binary= links=3 '/t/setuid 106755' \
        '/t/fifo 10620' 'not-utf-8-\xff\xfe' size=2097152 /t/repeated /t/opaque/new /t/merged/old; do
        assert_contains "$(<expected)" "$feature"
    done
    assert_eq "" "$(grep -E '^/t/(removed|opaque/old|opaque/sub|to-file/)' expected)"
}

full_a_hundred_layers() {
    publish_image deep deep
    assert_eq 100 "$(docker inspect --format '{{len .RootFS.Layers}}' "$REGISTRY/deep")"
    same_as_runc "plain sealed" deep list /t
    assert_contains "$(<expected)" /t/99
}

# users_match_runc WAY: USER as a name, a number, and either with a group.
users_match_runc() {
    local user ids name
    for user in app=1200:1300 4321=4321:0 app:other=1200:1500 1200:77=1200:77; do
        ids=${user#*=} user=${user%=*}
        name=user-$1-${user/:/-}
        publish_image "$name" user "$user"
        # shellcheck disable=SC2016 # The container's shell expands these.
        same_as_runc "$1" "$name" sh -c 'echo "$(id -u):$(id -g)"; id; echo "$HOME"'
        assert_eq "$ids" "$(head -n 1 expected)"
    done
}

test_user_of_a_sealed_image() {
    users_match_runc sealed
}

full_user_of_a_plain_image() {
    users_match_runc plain
}

test_volumes_are_private_to_the_guest() {
    local script='stat -c "%n %a %u:%g" /data /absent; cat /data/seed
        echo written >/data/note; echo written >/absent/note; cat /data/note /absent/note'
    publish_image volume volume
    seal_and_grant volume sh -c "$script"

    docker run --name volume-runc "$REGISTRY/volume" sh -c "$script" >expected
    docker run --name volume-plain --runtime tcx "$REGISTRY/volume" sh -c "$script" >plain
    docker run --name volume-sealed --runtime tcx "$REGISTRY/volume:sealed" >sealed
    diff -u expected plain
    diff -u expected sealed
    assert_eq 2 "$(notes_on_host volume-runc)"
    assert_eq 0 "$(notes_on_host volume-plain)"
    assert_eq 0 "$(notes_on_host volume-sealed)"
    docker rm --volumes volume-{runc,plain,sealed} >/dev/null
}

# notes_on_host CONTAINER: counts the files called "note" in its volumes and its writable layer.
notes_on_host() {
    local places
    mapfile -t places < <(docker inspect "$1" | jq -r '.[0] | .GraphDriver.Data.UpperDir, .Mounts[].Source')
    find "${places[@]}" -name note | wc -l
}

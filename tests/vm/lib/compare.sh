# shellcheck shell=bash
# Running one case under runc and under tcx, and comparing what it prints.

COMPARISON=$TCX_CHECKOUT/docs/comparison.md

# compare PART...: the first line of a case. It runs the rest in each mode that the case's row of the
# table has. Under runc it must print each PART, and under tcx exactly the same as under runc.
compare() {
    [[ ! -v MODE ]] || return 0
    local name=${FUNCNAME[1]} modes=(runc local) mode part
    grep -qF "| \`${name#test_}\` |" "$COMPARISON" || fail "docs/comparison.md has no row for $name"
    ! grep -qF "| \`${name#test_}\` | Yes |" "$COMPARISON" || modes+=(granted)
    [[ -z $TCX_RIG_REMOTE ]] || modes=(runc remote)
    comparison_image
    for mode in "${modes[@]}"; do
        echo "-- $mode"
        mkdir "$mode"
        MODE=$mode env --chdir="$mode" "$VM_TESTS/lib/case" compare "$name" >"$mode.out"
        [[ $mode != runc ]] || for part; do assert_contains "$(<runc.out)" "$part"; done
        diff -u runc.out "$mode.out"
    done
    exit 0
}

# Makes busybox with fixtures/extra.c, as "extra" and sealed as $REGISTRY/extra, once for the rig.
comparison_image() {
    ! docker image inspect "$REGISTRY/extra" &>/dev/null || return 0
    gcc -static -O1 -Wall -Werror -o extra "$VM_TESTS/fixtures/extra.c"
    docker build --quiet --tag extra --file - . <<<$'FROM busybox\nCOPY extra /bin/' &>/dev/null
    tcx image seal docker-daemon:extra "$REGISTRY/extra" &>/dev/null
    docker pull --quiet "$REGISTRY/extra" >/dev/null
}

# grant OPTION...: what the grants of this case's later containers allow.
GRANTED=()
grant() { GRANTED=("$@"); }

# container DOCKER-ARG... -- CMD...: such as `container run --rm -- true`, in the case's mode.
container() {
    local arguments=() id
    while [[ $1 != -- ]]; do
        arguments+=("$1")
        shift
    done
    case $MODE in
    runc) docker "${arguments[@]}" extra "${@:2}" ;;
    local | remote) docker "${arguments[@]}" --runtime tcx extra "${@:2}" ;;
    granted)
        id=$(tcx grant "$REGISTRY/extra" --logs host "${GRANTED[@]}" "$@" 2>grant.err) || fail "$(<grant.err)"
        docker "${arguments[@]}" --runtime tcx --annotation "io.tcx.grant=$id" "$REGISTRY/extra"
        ;;
    esac
}

# app DOCKER-RUN-ARG... -- CMD...: starts the container "app".
app() {
    trap clear_containers EXIT
    container run --detach --name app "$@" >/dev/null
}

clear_containers() {
    docker ps --all --quiet | xargs --no-run-if-empty docker rm --force --volumes >/dev/null
    docker network prune --force >/dev/null
    docker volume prune --all --force >/dev/null
}

# status CMD...: runs it, and prints its status.
status() { "$@" && echo "status 0" || echo "status $?"; }

# state FIELD: of "app".
state() { docker inspect --format "{{.State.$1}}" app; }

has_state() { [[ $(state "$1") == "$2" ]]; }

# inside LINE: runs it in "app", with its errors and its status.
inside() { status docker exec app sh -c "exec 2>&1; $1"; }

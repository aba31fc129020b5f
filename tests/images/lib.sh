# shellcheck shell=bash
# What the checks of built images share: the images, and the count of results.

BUILT=${CARGO_TARGET_DIR:-$TCX_CHECKOUT/target}/x86_64-unknown-linux-gnu/debug
passed=0 failed=0

# built NAME: prints the path of an executable of the development build.
built() {
    [[ -x $BUILT/$1 ]] || die "$BUILT/$1 is missing: run cargo build --workspace --bins"
    echo "$BUILT/$1"
}

# guests PLATFORM [RELEASE]: prints the release's guests, or else those of the development build.
guests() {
    local suffix='' agent root_vm
    if [[ -n ${2:-} ]]; then
        [[ -d $2/$1 ]] || die "$2 has no $1/: name a directory that guest-image/release wrote"
        realpath "$2/$1"
        return
    fi
    [[ $1 != sim ]] || suffix=-sim
    agent=$(built "tcx-agent$suffix")
    root_vm=$(built "tcx-root-vm$suffix")
    "$TCX_CHECKOUT/guest-image/build" --platform "$1" --agent "$agent" --root-vm "$root_vm"
}

# same NAME EXPECTED FOUND
same() {
    if [[ -n $2 && $2 == "$3" ]]; then
        passed=$((passed + 1))
        echo "ok      $1"
    else
        failed=$((failed + 1))
        echo "FAILED  $1: expected '$2', but found '$3'"
    fi
}

finish() {
    echo "$passed passed, $failed failed"
    ((failed == 0))
}

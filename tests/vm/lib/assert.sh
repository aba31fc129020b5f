# shellcheck shell=bash
# Assertions for cases.

fail() {
    local frame
    echo "$*" >&2
    for ((frame = 1; frame < ${#FUNCNAME[@]} - 1; frame++)); do
        echo "  at ${BASH_SOURCE[frame]##*/}:${BASH_LINENO[frame - 1]}" >&2
    done
    exit 1
}

# assert_eq EXPECTED FOUND
assert_eq() { [[ $1 == "$2" ]] || fail "expected '$1', and found '$2'"; }

# assert_contains TEXT PART
assert_contains() { [[ $1 == *"$2"* ]] || fail "expected '$2' in: $1"; }

# assert_lacks TEXT PART
assert_lacks() { [[ $1 != *"$2"* ]] || fail "did not expect '$2' in: $1"; }

# exits STATUS CMD...
exits() {
    local status=0
    "${@:2}" || status=$?
    ((status == $1)) || fail "expected status $1, and got $status, from: ${*:2}"
}

# refused PART CMD...: it fails, and its standard error holds PART.
refused() {
    local said
    ! said=$("${@:2}" 2>&1 >/dev/null) || fail "expected a refusal with '$1' from: ${*:2}"
    assert_contains "$said" "$1"
}

# eventually CMD...: it succeeds within a minute.
eventually() {
    local deadline=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < deadline)) || fail "this never succeeded: $*"
        sleep 0.1
    done
}

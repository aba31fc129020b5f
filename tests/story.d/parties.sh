# shellcheck shell=bash
# The customer is root on the rig. Each other party is a user in a mount namespace that shows only its own files.

declare -A party_ids=([vendor]=2001 [ci]=2002 [client]=2003) party_pids
CUSTOMER=$TCX_RIG_STATE/customer TUTORIAL=$TCX_CHECKOUT/docs/tutorial.md
steps_run=0

make_parties() {
    local party homes=$TCX_RIG_STATE/parties
    mkdir -p "$CUSTOMER" /home/own
    for party in "${!party_ids[@]}"; do
        install -d -m 700 -o "${party_ids[$party]}" "$homes/$party" "$homes/$party/tmp"
        # shellcheck disable=SC2016 # For the inner shell.
        unshare --mount sh -ec 'mount --bind "$1" /home/own; mount -t tmpfs none "$TCX_RIG_STATE"; exec sleep infinity' \
            sh "$homes/$party" &
        party_pids[$party]=$!
        eventually grep -qx sleep "/proc/$!/comm"
    done
    mount -t tmpfs none "$homes"
    chgrp "${party_ids[ci]}" /run/docker.sock
}

# as_party PARTY: sets `enter` to the words that run a command as it, with the variables of its file `.env`.
as_party() {
    enter=(env --chdir="$CUSTOMER" "TCX_HOME=$CUSTOMER/no-identity")
    [[ $1 != customer ]] || return 0
    # shellcheck disable=SC2016 # For the inner shell.
    enter=(nsenter --mount="/proc/${party_pids[$1]}/ns/mnt"
        setpriv --reuid "${party_ids[$1]}" --regid "${party_ids[$1]}" --clear-groups
        env -i --chdir=/home/own HOME=/home/own TMPDIR=/home/own/tmp "PATH=$PATH"
        bash -ec 'set -a; [ ! -e .env ] || . ./.env; exec "$@"' bash)
}

# as PARTY CMD...
as() {
    local enter
    as_party "$1"
    "${enter[@]}" "${@:2}"
}

# daemon_as PARTY NAME CMD...
daemon_as() {
    local enter
    as_party "$1"
    start_daemon "$2" "${enter[@]}" "${@:3}"
}

# give PARTY FILE: from stdin.
give() { as "$1" dd of="$2" status=none; }

# send FROM TO FILE...
send() { as "$1" tar --create "${@:3}" | as "$2" tar --extract --no-same-owner; }

# follow HEADING [NUMBER]: runs that section's block of the tutorial, by default its first, as the party that it names.
follow() {
    local block
    block=$(awk -v heading="## $1" -v wanted="${2:-1}" '
        /^## / { is_in = $0 == heading }
        /^```$/ { is_on = 0 }
        is_in && /^```sh / && ++count == wanted { print $2; is_on = 1; next }
        is_on' "$TUTORIAL")
    [[ -n $block ]] || fail "the tutorial has no block ${2:-1} under '$1'"
    as "${block%%$'\n'*}" bash -euo pipefail -c "${block#*$'\n'}" </dev/null
    steps_run=$((steps_run + 1))
}

assert_all_followed() { assert_eq "$(grep -c '^```.' "$TUTORIAL")" "$steps_run"; }

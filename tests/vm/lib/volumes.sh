# shellcheck shell=bash
# What cases do to persistent volumes' files.

# volume NAME FIELD
volume() { tcx volume ls --json | jq --raw-output --arg name "$1" ".[] | select(.name == \$name).$2"; }

# files_of NAME: the Host Service's directory for it.
files_of() { echo "$TCX_HOST_STATE/owners/${OWNER:-tenant}/volumes/$(volume "$1" id)"; }

# snapshot FROM TO: both files, in place.
snapshot() {
    local file
    mkdir -p "$2"
    for file in tcx-volume.{tags,data}; do
        dd if="$1/$file" of="$2/$file" bs=1M conv=notrunc status=none
    done
}

# zero FILE...
zero() { shred --iterations 0 --zero --exact "$@"; }

# left_as_it_was DIRECTORY CMD...
left_as_it_was() {
    local before
    before=$(cksum "$1"/tcx-volume.*)
    "${@:2}"
    assert_eq "$before" "$(cksum "$1"/tcx-volume.*)"
}

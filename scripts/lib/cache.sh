# shellcheck shell=bash
# The build cache: $TCX_CACHE/KIND/KEY is a finished directory, named by a hash of its inputs.

# content_key FILE...: a short hash of the files' contents, whatever their paths and times.
content_key() {
    sha256sum -- "$@" | sed 's/^\\//' | cut -c1-64 | text_key
}

# text_key: a short hash of stdin.
text_key() { sha256sum | cut -c1-20; }

# cached KIND KEY WHAT BUILDER ARG...: prints the entry's path. If it is missing, first runs
# `BUILDER DIR ARG...` to fill it. Builds of one kind take turns, so they may share a work tree.
cached() {
    local kind=$TCX_CACHE/$1 entry=$TCX_CACHE/$1/$2
    if [[ ! -d $entry ]]; then
        mkdir -p "$kind"
        (
            flock --nonblock 9 || { say "waiting for another build of $3" && flock 9; }
            [[ -d $entry ]] || publish "$entry" "${@:3}" 9>&-
        ) 9>"$kind/.lock"
    elif [[ -w $entry ]]; then
        touch "$entry"
    fi
    echo "$entry"
}

publish() {
    local entry=$1 what=$2 builder=$3 staging=${1%/*}/.staging log=${1%/*}/.log status
    shift 3
    say "building $what"
    remove_tree "$staging"
    mkdir -m 755 "$staging"
    # Not `builder || …`, which would switch off errexit inside the builder.
    set +e
    (
        set -e
        umask 022
        "$builder" "$staging" "$@"
    ) </dev/null >"$log" 2>&1
    status=$?
    set -e
    if ((status != 0)); then
        tail -n 30 "$log" | cut -c1-300 >&2
        die "could not build $what: the whole log is $log"
    fi
    touch "$staging"
    mv -T "$staging" "$entry"
}

# prune KIND KEEP: removes the entries that are neither among the KEEP last used, nor used within
# the hour, nor held.
prune() {
    local kind=$TCX_CACHE/$1 entry
    (
        flock --nonblock 9 || exit 0
        find "$kind" -mindepth 1 -maxdepth 1 -type d ! -name '.*' -printf '%T@ %p\n' |
            sort -rn | tail -n "+$(($2 + 1))" | cut -d' ' -f2- |
            while read -r entry; do
                [[ -n $(find "$entry" -maxdepth 0 -mmin +60) ]] || continue
                remove_tree "$kind/.pruned"
                flock --nonblock "$entry" mv -T "$entry" "$kind/.pruned" || continue
                remove_tree "$kind/.pruned"
            done
    ) 9>"$kind/.lock"
}

# hold ENTRY: keeps `prune` away from ENTRY until this shell ends.
hold() {
    local fd
    exec {fd}<"$1"
    flock --shared "$fd"
    holds+=("$fd")
}

# close_holds: for a subshell that must not pass them on.
close_holds() {
    local fd
    for fd in "${holds[@]}"; do
        exec {fd}<&-
    done
}

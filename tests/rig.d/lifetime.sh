# shellcheck shell=bash
# A rig's life, seen from outside. Its directory, $RIG, is locked for as long as it lives. Its
# mounts and processes are all in its namespaces, and so end with its PID 1.

RIGS=$TCX_CACHE/rigs
STOP_SECONDS=3

create_rig() {
    mkdir -p "$RIGS"
    trap 'exit 129' HUP
    trap 'exit 130' INT
    trap 'exit 143' TERM
    trap end_rig EXIT
    {
        flock --shared 9
        RIG=$(mktemp -d "$RIGS/XXXXXXXX")
        hold "$RIG"
    } 9<"$RIGS"
    export RIG
    mkdir "$RIG"/{bin,root,state,upper,work}
}

# A rig that was killed outright could not clear up after itself.
remove_abandoned_rigs() {
    local rig
    [[ -d $RIGS ]] || return 0
    {
        flock 9
        for rig in "$RIGS"/*; do
            if (flock --nonblock 8 8<"$rig") 2>/dev/null; then remove_rig "$rig" || true; fi
        done
    } 9<"$RIGS"
}

run_rig() {
    create_cgroups "$RIG"
    # In the background, so that a signal is handled at once; `env` undoes what that implies.
    (
        close_holds
        exec env --default-signal=INT,QUIT setpriv --pdeathsig KILL \
            unshare --mount --pid --net --uts --ipc --fork --kill-child \
            "$TCX_CHECKOUT/tests/rig.d/enter" "$@"
    ) <&0 &
    wait $!
}

end_rig() {
    local status=$? deadline=$((SECONDS + STOP_SECONDS)) namespaces
    trap '' HUP INT TERM
    for namespaces in $(jobs -pr); do
        # Let an interrupted command clear up its own files first.
        pkill -TERM --parent "$namespaces" || true
        while ((SECONDS < deadline)) && kill -0 "$namespaces"; do
            sleep 0.05
        done
        [[ -z $(jobs -pr) ]] || kill -KILL "$namespaces" || true
        wait "$namespaces" || true
    done 2>/dev/null
    [[ ! -v RIG ]] || remove_rig "$RIG" || ((status != 0)) || status=1
    exit "$status"
}

remove_rig() { remove_cgroups "$1" && remove_tree "$1"; }
